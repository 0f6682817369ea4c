"""Export to formats that run without phantom_jax. Each file is verified against the model."""

import contextlib
import functools
import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from jaxtyping import Array
from PIL import Image

from phantom_jax.core.errors import UserError
from phantom_jax.encoders.mode import PrecisionPolicy
from phantom_jax.encoders.pretrained import convert_from_timm, convert_to_timm
from phantom_jax.estimators.calibration import RawOutputs
from phantom_jax.estimators.typicality import compute_reliability
from phantom_jax.features import programs
from phantom_jax.inference.model import Classifier, Model
from phantom_jax.models.network import get_backbone_variables, merge_backbone_variables
from phantom_jax.ops.onnx_session import create_session
from phantom_jax.storage import schema

Outputs = dict[str, Any]

# Absolute for probabilities. For the fields of `Embeddings`, relative to the largest magnitude.
_TOLERANCE = 2e-3
# Among thousands of classes, rounding may move one across the threshold of a prediction set.
_MAX_MISMATCH_FRACTION = 1e-3
_MAX_PROGRAM_BYTES = 2 * 10**9  # Protocol buffers and FlatBuffers hold at most 2 GiB.


def write_stablehlo(model: Model, path: Path) -> None:
    """Writes a serialized `jax.export` program with a symbolic batch size."""
    forward = jax.jit(functools.partial(_compute_outputs, model))
    exporter = jax.export.export(forward, platforms=("cpu", "cuda", "tpu"))
    shape = (*jax.export.symbolic_shape("batch"), *model.preprocessing.image_size, 3)
    path.write_bytes(exporter(jax.ShapeDtypeStruct(shape, np.uint8)).serialize())
    program = jax.export.deserialize(bytearray(path.read_bytes()))

    def run_program(images: np.ndarray) -> Outputs:
        with _skip_compilation_cache():
            return program.call(images)

    _verify_export(model, run_program, path)


def write_onnx(model: Model, path: Path) -> None:
    """Writes an ONNX model, with the class names in its metadata."""
    import onnx

    from phantom_jax.ops.onnx_graph import to_onnx

    proto = to_onnx(functools.partial(_compute_outputs, model), model.preprocessing.image_size)
    onnx.helper.set_model_props(proto, {"classes": json.dumps(model.classes)})
    onnx.save(proto, path)
    session = create_session(path)
    names = [output.name for output in proto.graph.output]
    _verify_export(
        model, lambda x: dict(zip(names, session.run(names, {"images": x}), strict=True)), path
    )


def write_timm(model: Model, path: Path) -> None:
    """Writes the backbone's weights as safetensors, with timm's names and layouts.

    Each member of `a+b` after the first has its own file, whose name ends with its index.
    """
    encoder, backbone = model.architecture.encoder, get_backbone_variables(model.variables)
    members = zip(encoder.members, encoder.split_variables(backbone), strict=True)
    for index, (member, expected) in enumerate(list(members) or [(encoder, backbone)]):
        member_path = path.with_stem(f"{path.stem}{index or ''}")
        tensors = convert_to_timm(merge_backbone_variables({}, expected))
        member_path.write_bytes(safetensors.numpy.save(tensors, {"format": "pt"}))
        actual = convert_from_timm(member, safetensors.numpy.load_file(member_path))
        for collection, tree in actual.items():
            if not jax.tree.all(jax.tree.map(np.array_equal, tree, expected[collection])):
                raise _make_mismatch_error(member_path, "weights")


# The file name and the writer of each format.
FORMATS: dict[str, tuple[str, Callable[[Model, Path], None]]] = {
    "stablehlo": ("model.stablehlo", write_stablehlo),
    "onnx": ("model.onnx", write_onnx),
    "timm": ("backbone.safetensors", write_timm),
}


def find_reason_to_skip(model: Model, name: str) -> str:
    """Returns why `model` cannot be written in the format `name`, or "" if it can."""
    if not model.architecture.encoder.is_traceable:
        return "the encoder is an .onnx file, which is copied as it is"
    weight_bytes = sum(array.nbytes for array in jax.tree.leaves(model.variables))
    is_too_large = name != "timm" and weight_bytes > _MAX_PROGRAM_BYTES
    return "the weights exceed the format's limit of 2 GB" if is_too_large else ""


def _compute_outputs(model: Model, images: Array) -> Outputs:
    """The exported function: from uint8 RGB images `[n, height, width, 3]` to outputs by name."""
    architecture = model.architecture
    policy = PrecisionPolicy(portable=True)
    if architecture.frozen:
        backbone = architecture.encoder, architecture.last_stride, architecture.uses_stripes
        features = programs.compute_backbone_features(*backbone, policy, model.variables, images)
    else:
        features = programs.compute_network_features(architecture, policy, model.variables, images)
    state = model.variables, model.typicality, model.class_means
    outputs = programs.compute_head_outputs(
        architecture, isinstance(model, Classifier), policy, *state, features
    )
    if not isinstance(model, Classifier):
        exported = {key: outputs[field] for field, key in schema.EMBEDDINGS.items()}
        return exported | {"reliability": compute_reliability(outputs["atypicality"])}
    raw_outputs = RawOutputs(*(outputs[name] for name in RawOutputs._fields))
    return model.calibration.apply(raw_outputs) | {
        "prediction": outputs["logits"].argmax(1),
        "atypicality": outputs["atypicality"],
    }


@contextlib.contextmanager
def _skip_compilation_cache() -> Iterator[None]:
    """Stores no executable. One that holds the weights takes far longer to compress than to run."""
    name = "jax_persistent_cache_min_compile_time_secs"
    previous_value = getattr(jax.config, name)
    jax.config.update(name, math.inf)
    try:
        yield
    finally:
        jax.config.update(name, previous_value)


@functools.lru_cache(maxsize=1)  # Every format is compared with the same outputs.
def _compute_reference(model: Model) -> tuple[np.ndarray, Outputs]:
    """Returns noise images of several spatial frequencies, and the model's outputs for them."""
    model = model.to_float32()  # Exports always run in float32.
    rng = np.random.default_rng(0)
    noise = [rng.integers(0, 256, (side, side, 3), np.uint8) for side in (2, 4, 8, 32)]
    images = np.stack([model.preprocessing.transform(Image.fromarray(x)) for x in noise])
    embeddings = model.embed(images)
    outputs = schema.to_stored(embeddings, schema.EMBEDDINGS)
    outputs["reliability"] = embeddings.reliability
    if isinstance(model, Classifier):
        predictions = model.predict(images)
        outputs |= vars(predictions) | {"prediction": predictions.probabilities.argmax(1)}
    return images, outputs


def _verify_export(model: Model, run_export: Callable[[np.ndarray], Outputs], path: Path) -> None:
    """Compares every output of `run_export` with the model's, at two batch sizes."""
    images, expected_outputs = _compute_reference(model)
    first, rest = run_export(images[:1]), run_export(images[1:])
    for name in first:
        actual = np.concatenate([first[name], rest[name]])
        expected = expected_outputs[name]
        if actual.dtype.kind == "f":
            is_relative = name in schema.EMBEDDINGS.values()
            scale = np.nan_to_num(np.abs(expected).max()) if is_relative else 1
            matches = np.allclose(actual, expected, 0, _TOLERANCE * scale, equal_nan=True)
        else:
            matches = np.mean(actual != expected) < _MAX_MISMATCH_FRACTION
        if not matches:
            raise _make_mismatch_error(path, name)


def _make_mismatch_error(path: Path, name: str) -> UserError:
    return UserError(
        f"{path.name} differs from the model in its {name}, so nothing was exported. "
        "Omit this format from --formats."
    )
