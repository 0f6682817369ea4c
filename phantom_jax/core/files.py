"""Atomic file writes, so that a crash never leaves a partial file."""

import contextlib
import csv
import errno
import itertools
import json
import os
import re
import shutil
import uuid
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from phantom_jax.core.errors import DiskFullError, UserError

# Text that a spreadsheet would evaluate as a formula, after any apostrophes. Numbers are exempt.
_FORMULA = re.compile(r"'*(?![+-]?\d+(\.\d+)?\Z)[=+\-@\t\r]")
# How `write_csv` writes a byte of a file name that is not valid UTF-8.
_ESCAPED_BYTE = re.compile(r"\\u(dc[89a-f][0-9a-f])")
_PARTIAL_PATTERN = ".*.partial"  # Matches the temporary directories of `atomic_write`.
_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def to_absolute_path(path: str | os.PathLike[str]) -> Path:
    """Returns the absolute path with `~` and `..` expanded, without resolving symbolic links."""
    return Path(os.path.normpath(Path(path).expanduser().absolute()))


@contextlib.contextmanager
def translate_disk_full(path: Path | None = None) -> Iterator[None]:
    """Converts an `OSError` for lack of space into a `DiskFullError`.

    Args:
        path: The file or directory being written, since a failed `write` names none. Defaults to
            the error's own file name.
    """
    try:
        yield
    except OSError as error:
        if error.errno not in _DISK_FULL_ERRNOS:
            raise
        parts = Path(path or error.filename or "a file").parts
        destination = Path(*(part for part in parts if not fnmatch(part, _PARTIAL_PATTERN)))
        raise DiskFullError(destination, os.strerror(error.errno)) from error


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yields a temporary path for a file or new directory, and renames it to `path` on success."""
    staging_directory = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    with translate_disk_full(path):
        staging_directory.mkdir(parents=True, exist_ok=True)
        try:
            yield staging_directory / path.name
            _replace_path(staging_directory / path.name, path)
        finally:
            shutil.rmtree(staging_directory)


def _replace_path(source: Path, destination: Path) -> None:
    """Renames `source` over `destination`, within the restrictions of Windows."""
    if source.is_dir() and destination.is_dir():
        destination.rmdir()  # Windows cannot rename over a directory, even an empty one.
    try:
        source.replace(destination)
    except PermissionError as error:
        raise UserError(
            f"Could not replace {destination}: {error.strerror}. Close any program that has it "
            "open, check its permissions, and repeat the command."
        ) from error


def remove_partial_writes(directory: Path) -> None:
    """Removes the staging directories that a killed `atomic_write` left in `directory`."""
    for staging_directory in directory.glob(_PARTIAL_PATTERN):
        shutil.rmtree(staging_directory)


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    """Writes indented JSON atomically. NaN and infinity raise `ValueError`."""
    with atomic_write(path) as temporary:
        temporary.write_text(json.dumps(content, indent=2, allow_nan=False) + "\n")


def write_csv(path: Path, columns: Mapping[str, Iterable[Any]]) -> None:
    """Writes columns as UTF-8 CSV atomically. Formula-like text gets a leading apostrophe."""
    with (
        atomic_write(path) as temporary,
        temporary.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(columns)
        writer.writerows(map(_escape_cell, row) for row in zip(*columns.values(), strict=True))
        file.flush()
        os.fsync(file.fileno())


def load_or_compute(path: Path, compute: Callable[[], Mapping[str, Any]]) -> Mapping[str, Any]:
    """Loads named arrays from the cache file `path`, or calls `compute` and caches its result."""
    import numpy as np  # Imported lazily so that --help is fast.

    with (
        contextlib.suppress(OSError, EOFError, ValueError, zipfile.BadZipFile),
        np.load(path) as archive,
    ):
        os.utime(path)  # Cache eviction is by modification time.
        return dict(archive)
    arrays = compute()
    with atomic_write(path) as temporary:
        np.savez(temporary, **arrays)
    return arrays


def find_unused_path(path: Path) -> Path:
    """Returns `path`, or if it exists, the first unused path with a suffix -2, -3, and so on."""
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    return next(name for name in itertools.chain([path], numbered) if not name.exists())


def _escape_cell(value: Any) -> Any:
    if isinstance(value, str):
        return "'" + value if _FORMULA.match(value) else value
    return "" if value != value else value  # NaN is an empty cell.


def unescape_cell(cell: str) -> str:
    """Returns the original text of a `cell` that `write_csv` escaped."""
    if "\\udc" in cell and os.sep == "/":  # On Windows, a backslash separates directories.
        cell = _ESCAPED_BYTE.sub(lambda match: chr(int(match[1], 16)), cell)
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell
