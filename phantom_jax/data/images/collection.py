"""Image collections, backed by an on-disk cache of decoded pixels.

Each call that decodes images appends to a new shard: a directory with a `pixels` file and a
`digests` index. An index entry is written only after its pixels are on disk, so a killed process
loses at most `_FLUSH_INTERVAL_SECONDS` of work.
"""

import contextlib
import dataclasses
import hashlib
import math
import os
import shutil
import threading
import time
import uuid
import weakref
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import UInt8

from phantom_jax.core.cache import evict_cache_entries, get_cache_directory
from phantom_jax.core.errors import UserError
from phantom_jax.core.files import translate_disk_full
from phantom_jax.core.logging import progress_bar
from phantom_jax.data.images.digests import DIGEST_LENGTH, compute_digests
from phantom_jax.data.images.image_files import UnreadableImageError
from phantom_jax.data.images.preprocessing import Preprocessing, parallel_map

_CACHE_VERSION = 2  # Increment when decoding or the shard format changes.
_FLUSH_INTERVAL_SECONDS = 30
_MAX_OPEN_SHARDS = 64
_READ_BATCH_SIZE = 64


class _Shard:
    """An open pixel file. It is not memory-mapped, so resident memory does not grow with it."""

    def __init__(self, directory: Path, image_byte_count: int) -> None:
        self._file = (directory / "pixels").open("rb")
        self._image_byte_count = image_byte_count
        self._lock = threading.Lock()  # Threads share the file offset.
        weakref.finalize(self, self._file.close)
        os.utime(directory)  # Cache eviction goes by modification time.

    def read_image(self, index: int) -> bytes:
        with self._lock:
            self._file.seek(index * self._image_byte_count)
            return self._file.read(self._image_byte_count)


CacheEntry = tuple[_Shard, int]  # A shard, and an image's index in it.


@dataclasses.dataclass(frozen=True)
class ImageCollection:
    """The preprocessed pixels of a list of files, without labels.

    Attributes:
        paths: File paths, shape `[n]`.
        digests: Content digests, shape `[n]`.
        cache_entries: The location of the cached pixels, by digest. An image without an entry,
            for lack of disk space, is decoded on every read.
        preprocessing: How the files are resized.
    """

    paths: np.ndarray
    digests: np.ndarray
    cache_entries: dict[str, CacheEntry]
    preprocessing: Preprocessing

    @staticmethod
    def from_paths(
        paths: Iterable[str | os.PathLike[str]], preprocessing: Preprocessing
    ) -> "ImageCollection":
        """Returns the images at `paths`, in order, and decodes those that are not cached yet.

        Raises:
            UserError: If a file is unreadable. `decode_images` returns per-file errors instead.
        """
        images, errors = decode_images([os.fspath(path) for path in paths], preprocessing)
        for path, error in zip(images.paths, errors, strict=True):
            if error:
                raise UserError(
                    f"Cannot read {path}: {error}. Replace it, or remove it from paths."
                )
        return images

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, indices: np.ndarray) -> Self:
        return dataclasses.replace(self, paths=self.paths[indices], digests=self.digests[indices])

    def __iter__(self) -> Iterator[np.ndarray]:
        for start in range(0, len(self), _READ_BATCH_SIZE):
            yield from self.read(slice(start, start + _READ_BATCH_SIZE))

    def concatenate(self, other: Self) -> Self:
        """Appends `other`, which must have the same preprocessing."""
        paths, digests = np.r_[self.paths, other.paths], np.r_[self.digests, other.digests]
        cache_entries = self.cache_entries | other.cache_entries
        return type(self)(paths, digests, cache_entries, self.preprocessing)

    def read(self, indices: np.ndarray | slice) -> UInt8[np.ndarray, "batch height width 3"]:
        """Returns the pixels of the images at `indices`."""
        digests = self.digests[indices].tolist()
        if not all(digest in self.cache_entries for digest in digests):
            return np.stack(list(parallel_map(self._decode, self.paths[indices].tolist())))
        entries = (self.cache_entries[digest] for digest in digests)
        buffer = bytearray().join(shard.read_image(index) for shard, index in entries)
        shape = (len(digests), *self.preprocessing.image_size, 3)
        return np.frombuffer(buffer, np.uint8).reshape(shape)

    def _decode(self, path: str) -> np.ndarray:
        try:
            return self.preprocessing.read(path)
        except UnreadableImageError as error:
            raise UserError(f"{path} can no longer be read: {error}. Restore the file.") from error


class DecodeResult(NamedTuple):
    """The images, and for each an error message or "". An unreadable image has an empty digest."""

    images: ImageCollection
    errors: np.ndarray


def decode_images(paths: Sequence[str], preprocessing: Preprocessing) -> DecodeResult:
    """Decodes the files whose content is not cached yet, under any path.

    Args:
        paths: `n` file paths, each with an optional `#xywh=` box.
        preprocessing: How to resize. Its `repr` is part of the cache key.

    Returns:
        `n` images, including the unreadable ones, and errors of shape `[n]`.
    """
    prefix = hashlib.sha256(ascii((_CACHE_VERSION, preprocessing)).encode()).hexdigest()[:16]
    digests = compute_digests(paths)
    entries = _find_cache_entries(prefix, preprocessing, set(digests))
    # A file that could not be hashed is keyed by its path, and decoding it gives the error message.
    keys = [digest or path for path, digest in zip(paths, digests, strict=True)]
    uncached = {key: path for path, key in zip(paths, keys, strict=True) if key not in entries}
    error_by_key = {}
    if uncached:
        evict_cache_entries("images")
        directory = get_cache_directory("images") / f"{prefix}-{uuid.uuid4().hex}"
        with translate_disk_full(directory.parent):
            error_by_key = _write_shard(uncached, preprocessing, directory)
        entries = _find_cache_entries(prefix, preprocessing, set(digests))
    errors = np.array([error_by_key.get(key, "") for key in keys], object)
    digests = np.where(errors == "", np.array(digests, object), "")
    images = ImageCollection(np.array(paths, object), digests, entries, preprocessing)
    return DecodeResult(images, errors)


def _find_cache_entries(
    prefix: str, preprocessing: Preprocessing, requested: set[str]
) -> dict[str, CacheEntry]:
    """Locates the `requested` digests. The complete images of a truncated shard are used too."""
    byte_count = 3 * math.prod(preprocessing.image_size)
    shard_sizes = []
    for directory in get_cache_directory("images").glob(f"{prefix}-*"):
        with contextlib.suppress(OSError):  # Another process may be evicting the shard.
            shard_sizes.append(((directory / "pixels").stat().st_size // byte_count, directory))
    entries: dict[str, CacheEntry] = {}
    open_count = 0
    for image_count, directory in sorted(shard_sizes, reverse=True):
        with contextlib.suppress(OSError):
            digests = (directory / "digests").read_text("ascii", "replace").split()[:image_count]
            indices = [
                i for i, key in enumerate(digests) if key in requested and key not in entries
            ]
            if indices and open_count < _MAX_OPEN_SHARDS:
                open_count += 1
                shard = _Shard(directory, byte_count)
                entries |= {digests[index]: (shard, index) for index in indices}
    return entries


def _write_shard(
    path_by_key: dict[str, str], preprocessing: Preprocessing, directory: Path
) -> dict[str, str]:
    """Decodes images into a new shard, and returns the error messages by key.

    Nothing is stored if the pixels would take half of the free disk space or more.
    """

    def decode_or_get_error(path: str) -> np.ndarray | str:
        try:
            return preprocessing.read(path)
        except UnreadableImageError as error:
            return str(error)

    def flush_shard() -> None:
        pixel_file.flush()
        os.fsync(pixel_file.fileno())
        print(*unindexed_digests, file=index_file, flush=True)
        unindexed_digests.clear()

    byte_count = len(path_by_key) * 3 * math.prod(preprocessing.image_size)
    has_disk_space = byte_count < shutil.disk_usage(directory.parent).free / 2
    errors = {}
    unindexed_digests: list[str] = []
    last_flush_time = time.monotonic()
    directory.mkdir()
    with (
        (directory / "pixels").open("wb") as pixel_file,
        (directory / "digests").open("w") as index_file,
        progress_bar("Decoding", len(path_by_key)) as update_progress,
    ):
        results = parallel_map(decode_or_get_error, list(path_by_key.values()))
        for key, result in zip(path_by_key, results, strict=True):
            update_progress()
            if isinstance(result, str):
                errors[key] = result
            elif has_disk_space and len(key) == DIGEST_LENGTH:
                pixel_file.write(result.data)
                unindexed_digests.append(key)
            if time.monotonic() > last_flush_time + _FLUSH_INTERVAL_SECONDS:
                flush_shard()
                last_flush_time = time.monotonic()
        flush_shard()
    if not (directory / "pixels").stat().st_size:
        shutil.rmtree(directory)
    return errors
