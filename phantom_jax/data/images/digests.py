"""Content digests of image files, cached in SQLite for as long as a file is unchanged."""

import contextlib
import hashlib
import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path

from phantom_jax.core.cache import get_cache_directory
from phantom_jax.data.images.image_files import split_box
from phantom_jax.data.images.preprocessing import parallel_map

DIGEST_LENGTH = 24
_QUERY_BATCH_SIZE = 500
_MAX_CACHED_DIGESTS = 5_000_000
_CREATE_TABLE = "CREATE TABLE IF NOT EXISTS files (stamp TEXT UNIQUE, digest TEXT)"


def compute_digests(paths: Sequence[str]) -> list[str]:
    """Hashes the bytes of each file, together with its `#xywh=` box if the path has one.

    Returns:
        For each path, `DIGEST_LENGTH` hexadecimal digits, or "" if the file is unreadable.
    """
    files_and_boxes = [split_box(path) for path in paths]
    stat_keys = {file: _get_stat_key(file) for file, _ in files_and_boxes}
    cached = _load_digests(list(stat_keys.values()))
    new_files = [file for file, key in stat_keys.items() if key and key not in cached]
    results = zip(new_files, parallel_map(_hash_file, new_files), strict=True)
    computed = {stat_keys[file]: digest for file, digest in results if digest}
    _store_digests(computed)
    cached |= computed
    return [_hash_box(cached.get(stat_keys[file], ""), box) for file, box in files_and_boxes]


def _get_stat_key(path: str) -> str:
    """Returns a key that changes with the file. Its ctime detects a copy that preserves mtime."""
    try:
        stat = Path(path).stat()
    except (OSError, ValueError):
        return ""
    name = ascii(path[-40:])  # Some file systems have no inode numbers.
    return f"{stat.st_size}:{stat.st_mtime_ns}:{stat.st_ctime_ns}:{stat.st_ino}:{name}"


def _hash_file(path: str) -> str:
    with contextlib.suppress(OSError):
        if Path(path).is_file():
            with Path(path).open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()[:DIGEST_LENGTH]
    return ""


def _hash_box(file_digest: str, box: tuple[float, ...]) -> str:
    if not (file_digest and box):
        return file_digest
    return hashlib.sha256(f"{file_digest}{box}".encode()).hexdigest()[:DIGEST_LENGTH]


def _load_digests(stat_keys: list[str]) -> dict[str, str]:
    digests: dict[str, str] = {}
    with _open_database() as database:
        for start in range(0, len(stat_keys), _QUERY_BATCH_SIZE):
            keys = stat_keys[start : start + _QUERY_BATCH_SIZE]
            query = f"SELECT stamp, digest FROM files WHERE stamp IN ({','.join('?' * len(keys))})"
            digests.update(database.execute(query, keys))
    return digests


def _store_digests(digests: dict[str, str]) -> None:
    with _open_database() as database:
        database.executemany("INSERT OR REPLACE INTO files VALUES (?, ?)", digests.items())
        delete_oldest = "DELETE FROM files WHERE rowid < (SELECT max(rowid) FROM files) - ?"
        database.execute(delete_oldest, [_MAX_CACHED_DIGESTS])


@contextlib.contextmanager
def _open_database() -> Iterator[sqlite3.Connection]:
    """Opens the digest cache in a transaction. A corrupt database is deleted and recreated."""
    path = get_cache_directory("digests") / "digests.sqlite"
    for _ in range(2):
        database = sqlite3.connect(path, timeout=600)
        try:
            database.execute(_CREATE_TABLE)
            break
        except sqlite3.DatabaseError:
            database.close()
            path.unlink(missing_ok=True)
    else:  # The disk is full. Digests are computed without being cached.
        database = sqlite3.connect(":memory:")
        database.execute(_CREATE_TABLE)
    try:
        with contextlib.closing(database), database:
            yield database
    except sqlite3.DatabaseError:
        path.unlink(missing_ok=True)
