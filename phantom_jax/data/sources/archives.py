"""Extracts the regular files of a zip or tar archive into one directory, within size limits."""

import contextlib
import functools
import lzma
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

from phantom_jax.core.errors import UserError

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")
_MAX_FILE_COUNT, _MAX_COMPRESSION_RATIO, _MIN_SIZE_LIMIT_BYTES = 2_000_000, 100, 2**28
_CORRUPTION_ERRORS = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError)
_SYMLINK_FILE_TYPE = 0o12


class _Member(NamedTuple):
    name: str
    size: int
    open: Callable[[], IO[bytes] | None]


def unpack_archive(archive: Path, output_directory: Path) -> None:
    """Validates every member's name and size, and only then extracts the members.

    Args:
        archive: A zip or tar file.
        output_directory: A directory that does not exist yet.

    Raises:
        UserError: The archive is corrupt or encrypted, or exceeds a limit.
    """
    output_directory.mkdir()
    try:
        with _open_members(archive) as members:
            for member, target in list(_validate_members(members, archive, output_directory)):
                target.parent.mkdir(parents=True, exist_ok=True)
                with member.open() as source, target.open("xb") as file:  # type: ignore[union-attr]
                    shutil.copyfileobj(source, file)
    except FileExistsError as error:
        raise UserError(
            f"{archive} contains two files named {Path(error.filename).name}. Remove one of them."
        ) from error
    except (*_CORRUPTION_ERRORS, RuntimeError) as error:  # Encrypted, or unsupported compression.
        reason = "it needs a password" if "password" in str(error) else str(error).split("\n")[0]
        raise UserError(
            f"{archive} cannot be unpacked: {reason.rstrip(':')}. Extract it with another program, "
            "and pass the directory."
        ) from error


@contextlib.contextmanager
def _open_members(archive: Path) -> Iterator[Iterator[_Member]]:
    """Yields the regular files, without directories and links."""
    if archive.suffix.lower() == ".zip":
        with zipfile.ZipFile(archive) as zip_file:
            yield (
                _Member(_decode_name(info), info.file_size, functools.partial(zip_file.open, info))
                for info in zip_file.infolist()
                if not info.is_dir() and info.external_attr >> 28 != _SYMLINK_FILE_TYPE
            )
    else:
        with tarfile.open(archive) as tar_file:
            yield (
                _Member(info.name, info.size, functools.partial(tar_file.extractfile, info))
                for info in tar_file
                if info.isfile()
            )


def _decode_name(info: zipfile.ZipInfo) -> str:
    """Decodes a member's name. macOS and Linux write UTF-8 without setting the UTF-8 flag."""
    with contextlib.suppress(UnicodeError):
        return info.filename.encode("cp437").decode()
    return info.filename


def _validate_members(
    members: Iterator[_Member], archive: Path, output_directory: Path
) -> Iterator[tuple[_Member, Path]]:
    """Yields each member with its target path, or raises `UserError` at the first violation."""
    max_size = max(_MAX_COMPRESSION_RATIO * archive.stat().st_size, _MIN_SIZE_LIMIT_BYTES)
    available_size, total_size = shutil.disk_usage(output_directory).free // 2, 0
    for count, member in enumerate(members, 1):
        total_size += member.size
        path = Path(member.name.replace("\\", "/"))
        violations = {
            f"has a file outside its root, {path}": path.is_absolute() or ".." in path.parts,
            f"has more than {_MAX_FILE_COUNT:,} files": count > _MAX_FILE_COUNT,
            f"would grow to over {_MAX_COMPRESSION_RATIO} times its size": total_size > max_size,
            "would take over half of the free disk space": total_size > available_size,
        }
        for reason in filter(violations.get, violations):
            raise UserError(
                f"{archive} {reason}. If you trust it, extract it and pass the directory."
            )
        if not member.name.endswith("\\"):
            yield member, output_directory / path
