"""Matches the images listed in a table to the images of a dataset, by content digest."""

import collections
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from phantom_jax.core.logging import log_info
from phantom_jax.data.images.digests import DIGEST_LENGTH, compute_digests
from phantom_jax.data.images.image_files import append_box, split_box
from phantom_jax.data.sources.path_resolution import PathResolver, resolve_cell_path
from phantom_jax.data.sources.relocation import find_project_move

ImageKey = tuple[str, str]  # A recorded path and its content digest, which may be empty.

_DIGEST_PATTERN = re.compile(f"[0-9a-f]{{{DIGEST_LENGTH}}}")


def is_digest(cell: str) -> bool:
    """Returns whether `cell` is a content digest. A spreadsheet may have made one a number."""
    return bool(_DIGEST_PATTERN.fullmatch(cell))


def match_by_digest(keys: Iterable[ImageKey], digests: Mapping[str, str]) -> dict[ImageKey, str]:
    """Matches images one to one. Among identical files, the longest common path suffix wins.

    Args:
        keys: The recorded images.
        digests: The digest of each current image, by path.

    Returns:
        The current path for each key that has a match.

    >>> match_by_digest([("a/1", "x"), ("b/1", "x"), ("a/2", "y")], {"b/1": "x", "c/3": "y"})
    {('b/1', 'x'): 'b/1', ('a/2', 'y'): 'c/3'}
    """
    keys = [(path, digest) for path, digest in dict.fromkeys(keys) if digest]
    matches = {(path, digest): path for path, digest in keys if digests.get(path) == digest}
    available = digests.keys() - matches.values()
    available_digests = {digests[path] for path in available}
    pending = [key for key in keys if key not in matches and key[1] in available_digests]
    max_depth = max((len(Path(path).parts) for path, _ in pending), default=-1)
    for depth in range(max_depth, -1, -1):
        candidates = collections.defaultdict(list)
        for path in sorted(available, reverse=True):
            candidates[digests[path], _get_suffix(path, depth)].append(path)
        for key in pending:
            if key not in matches and (paths := candidates[key[1], _get_suffix(key[0], depth)]):
                matches[key] = paths.pop()
                available.remove(matches[key])
    return matches


def identify_images(
    cells: Sequence[str], table_path: Path, digests: Mapping[str, str]
) -> dict[str, ImageKey]:
    """Identifies the images of a table that has no digests.

    A file that exists is identified by its content, never by its name. Otherwise a relative path
    may be the complete suffix of one path in `digests`, and absolute paths may have moved together
    with the table. Any other cell gets an empty digest, and matches nothing.

    Args:
        cells: The cells of the `path` column.
        table_path: The table's file.
        digests: The digest of each current image, by path.

    Returns:
        The key of each cell.
    """
    paths = {cell: resolve_cell_path(cell, table_path.parent) for cell in cells}
    external = [path for path in paths.values() if path not in digests]
    external_digests = dict(zip(external, compute_digests(external), strict=True))
    keys = {cell: (x, digests.get(x, external_digests.get(x, ""))) for cell, x in paths.items()}
    missing = [cell for cell, path in paths.items() if external_digests.get(path) == ""]
    absolute = [cell for cell in missing if Path(cell).is_absolute()]
    resolved = {}
    if absolute:
        move = find_project_move([paths[cell] for cell in absolute], table_path.parent, digests)
        resolved = {cell: path for cell in absolute if (path := move(paths[cell])) in digests}
    if resolved:
        cell, path = next(iter(resolved.items()))
        log_info(f"{table_path} has moved with its images: reading {cell} as {path}, and so on.")
    if relative := set(missing) - set(absolute):
        resolved |= find_by_suffix(sorted(relative), table_path, digests, complete=True)
    return keys | {cell: (path, digests[path]) for cell, path in resolved.items()}


def find_by_suffix(
    cells: Sequence[str], table_path: Path, digests: Mapping[str, str], complete: bool
) -> dict[str, str]:
    """Maps cells to paths in `digests` with the same suffix: the whole cell if `complete`."""
    resolver = PathResolver(split_box(path)[0] for path in digests)
    matches = {}
    for cell in cells:
        name, box = split_box(cell)
        path = append_box(resolver.find(name, table_path.name, complete=complete) or "", box)
        if path in digests:
            matches[cell] = path
    return matches


def _get_suffix(path: str, depth: int) -> tuple[str, ...]:
    return tuple(path.split(os.sep)[-depth:]) if depth else ()  # noqa: PTH206
