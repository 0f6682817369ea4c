"""Reads the tensors of a `torch.save` file without PyTorch, and without running its code.

Such a file is a pickle that may name any function. Only those that rebuild tensors and
dictionaries are resolved; every other name becomes a stub with no side effects.
"""

import collections
import dataclasses
import io
import pickle
import tarfile
import zipfile
from pathlib import Path
from typing import IO, Any

import jax.numpy as jnp
import numpy as np

_STORAGE_TYPES = {
    "DoubleStorage": np.float64,
    "FloatStorage": np.float32,
    "HalfStorage": np.float16,
    "BFloat16Storage": jnp.bfloat16,
    "LongStorage": np.int64,
    "IntStorage": np.int32,
    "ShortStorage": np.int16,
    "CharStorage": np.int8,
    "ByteStorage": np.uint8,
    "BoolStorage": np.bool_,
}


@dataclasses.dataclass
class _Tensor:
    storage_key: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def to_array(self, storage: np.ndarray) -> np.ndarray:
        strides = [stride * storage.itemsize for stride in self.strides]
        offset = self.offset * storage.itemsize
        # This constructor rejects a view that extends beyond the buffer.
        return np.ndarray(self.shape, storage.dtype, storage.view(np.uint8), offset, strides)


class _Stub(dict):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _Parameter:
    """The tensor wrapper before PyTorch 0.4, which receives it as an argument or in its state."""

    def __init__(self, tensor: Any = None, *_: Any) -> None:
        self.tensor = tensor

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.tensor = state[0]


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="latin1")
        self.storage_types: dict[str, np.dtype] = {}
        self.tensors: dict[int, _Tensor] = {}

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in _STORAGE_TYPES:
            return name
        if module == "torch._utils" and name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
            return lambda *args: _Tensor(*args[:4])
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *_: tensor
        if name in ("Parameter", "Variable"):
            return _Parameter
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        return type("Stub", (_Stub,), {})

    def persistent_load(self, persistent_id: Any) -> Any:
        if not isinstance(persistent_id, tuple):
            return self.tensors[int(persistent_id)]
        _, storage_type, key, *_ = persistent_id
        self.storage_types[key] = np.dtype(_STORAGE_TYPES[storage_type])
        return key


def read_torch_file(path: Path) -> dict[str, np.ndarray]:
    """Returns the tensors of the file's `state_dict` or `model` entry, or else of its top level."""
    read = _read_tar if tarfile.is_tarfile(path) else _read_legacy
    content, storages = (_read_zip if zipfile.is_zipfile(path) else read)(path)
    entries = content.get("state_dict") or content.get("model") or content
    tensors = {name: x.tensor if isinstance(x, _Parameter) else x for name, x in entries.items()}
    return {
        name: tensor.to_array(storages[tensor.storage_key])
        for name, tensor in tensors.items()
        if isinstance(tensor, _Tensor)
    }


def _read_zip(path: Path) -> tuple[Any, dict[str, np.ndarray]]:
    """Reads the format since PyTorch 1.6: a pickle and one member for each storage."""
    with zipfile.ZipFile(path) as archive:
        root = archive.namelist()[0].partition("/")[0]
        unpickler = _Unpickler(io.BytesIO(archive.read(f"{root}/data.pkl")))
        content = unpickler.load()
        return content, {
            key: np.frombuffer(archive.read(f"{root}/data/{key}"), dtype)
            for key, dtype in unpickler.storage_types.items()
        }


def _read_tar(path: Path) -> tuple[Any, dict[str, np.ndarray]]:
    """Reads the first format, of torchvision's oldest weights: storages, tensors and a pickle."""
    with tarfile.open(path) as archive:
        storage_data, tensor_data, content = (
            io.BytesIO(archive.extractfile(name).read())  # type: ignore[union-attr]
            for name in ("storages", "tensors", "pickle")
        )

    def read_int64(file: IO[bytes], count: int) -> list[int]:
        return np.frombuffer(file.read(8 * count), "<i8", count).tolist()

    storages, unpickler = {}, _Unpickler(content)
    for _ in range(_Unpickler(storage_data).load()):
        key, _, storage_type = _Unpickler(storage_data).load()
        dtype, [count] = np.dtype(_STORAGE_TYPES[storage_type]), read_int64(storage_data, 1)
        storages[key] = np.frombuffer(storage_data.read(count * dtype.itemsize), dtype, count)
    for key, root, offset, count in _Unpickler(storage_data).load():
        storages[key] = storages[root][offset : offset + count]
    for _ in range(_Unpickler(tensor_data).load()):
        key, storage, _ = _Unpickler(tensor_data).load()
        rank = read_int64(tensor_data, 1)[0] & 0xFFFFFFFF
        shape, strides, [offset] = (read_int64(tensor_data, count) for count in (rank, rank, 1))
        unpickler.tensors[key] = _Tensor(storage, offset, tuple(shape), tuple(strides))
    return unpickler.load(), storages


def _read_legacy(path: Path) -> tuple[Any, dict[str, np.ndarray]]:
    """Reads the second format: three header pickles, the content, storage keys and storages."""
    with path.open("rb") as file:
        for _ in range(3):
            _Unpickler(file).load()
        unpickler = _Unpickler(file)
        content = unpickler.load()
        storages = {}
        for key in _Unpickler(file).load():
            dtype, count = unpickler.storage_types[key], int.from_bytes(file.read(8), "little")
            storages[key] = np.frombuffer(file.read(count * dtype.itemsize), dtype, count)
    return content, storages
