"""Overwrite protection: a command replaces only its own earlier, unmodified outputs."""

import contextlib
import hashlib
import os
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from phantom_jax.core.cache import evict_cache_entries, get_cache_directory
from phantom_jax.core.errors import UserError
from phantom_jax.core.files import atomic_write, find_unused_path, to_absolute_path, write_csv

_KNOWN_SUFFIXES = {".xlsx", ".xls", ".ods", ".json", ".jsonl", ".tsv", ".parquet", ".html"}
_KNOWN_SUFFIXES |= {".csv", ".npz", ".npy", ".gz", ".zip", ".png", ".jpg"}
_RUN_FILE_NAMES = {
    *("splits.csv", "predictions.csv", "label_issues.csv", "to_verify.csv", "skipped.csv"),
    *("copies.csv", "corrections.csv", "decisions.csv", "out_of_fold.npz", "per_class.csv"),
}


def validate_output_path(output: str, suffix: str, *inputs: Path) -> Path:
    """Validates the value of `--output`.

    Args:
        output: The requested path.
        suffix: The suffix of the format that the command writes, such as ".csv".
        *inputs: The command's input paths, which must not be overwritten.

    Returns:
        The absolute output path.

    Raises:
        UserError: `output` has another format's suffix, belongs to a run, is an input, or exists
            and is not an unmodified earlier output.
    """
    path = to_absolute_path(output)
    if path.suffix.lower() in _KNOWN_SUFFIXES - {suffix}:
        raise UserError(
            f"This command writes a {suffix} file, not {path.suffix}. "
            f"Use --output={Path(output).with_suffix(suffix)}."
        )
    resolved = path.resolve()
    if resolved.name.lower() in _RUN_FILE_NAMES and (resolved.parent / "config.json").exists():
        raise UserError(f"{path} belongs to the run in that directory. Choose another --output.")
    if path.exists() and (not _is_unmodified_output(path) or any(map(path.samefile, inputs))):
        raise UserError(
            f"{path} exists and is not an unmodified earlier output, so it is kept. "
            "Remove it or choose another --output."
        )
    return path


def write_output_csv(path: Path, columns: Mapping[str, Iterable[Any]]) -> None:
    """Writes a CSV file that a later command may replace."""
    write_csv(path, columns)
    mark_replaceable(path)


def rewrite_csv(path: Path, columns: Mapping[str, Iterable[Any]]) -> None:
    """Calls `write_output_csv`, after backing up an existing file that the user has edited."""
    if path.exists() and not _is_unmodified_output(path):
        with atomic_write(find_unused_path(path.with_stem(f"{path.stem}-edited"))) as copy:
            shutil.copyfile(path, copy)
    write_output_csv(path, columns)


def mark_replaceable(path: Path) -> None:
    """Records a checksum of the output at `path`, so that a later edit can be detected.

    The checksum is stored in the microseconds of the modification time, and also in the cache, for
    file systems with coarser timestamps.
    """
    digest, file_stat = _compute_digest(path), path.stat()
    with contextlib.suppress(OSError):
        seconds_ns = file_stat.st_mtime_ns // 10**9 * 10**9
        os.utime(path, ns=(file_stat.st_atime_ns, seconds_ns + _to_nanoseconds(digest)))
    (get_cache_directory("outputs") / digest).touch()
    evict_cache_entries("outputs")


def _is_unmodified_output(path: Path) -> bool:
    if not path.is_file():
        return False
    digest, file_stat = _compute_digest(path), path.stat()
    is_marked = file_stat.st_mtime_ns % 10**9 == _to_nanoseconds(digest)
    return is_marked or not file_stat.st_size or (get_cache_directory("outputs") / digest).exists()


def _to_nanoseconds(digest: str) -> int:
    return 1000 * (1 + int(digest, 16) % 999_999)


def _compute_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
