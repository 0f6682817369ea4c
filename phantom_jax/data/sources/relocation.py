"""Finds a run's images after a directory that contains them has been moved or renamed."""

import contextlib
import functools
import os
from collections.abc import Callable, Container, Iterator, Sequence
from pathlib import Path

from phantom_jax.data.images.digests import compute_digests
from phantom_jax.data.images.image_files import split_box

_SAMPLE_SIZE = 8


def infer_relocation(
    paths: Sequence[str], run_directory: Path, digests: Sequence[str] = ()
) -> Callable[[str], str]:
    """Infers how missing images have moved, from a sample of them.

    Args:
        paths: The `n` recorded image paths.
        run_directory: The search covers its ancestors, and the siblings of a renamed directory.
        digests: The `n` recorded content digests. Without them, only the ancestors are searched,
            and every sampled path must exist there.

    Returns:
        A function from a recorded path to its current path; the identity if no move is found.
    """
    stride = -(-len(paths) // _SAMPLE_SIZE)
    sample, expected_digests = paths[::stride], digests[::stride]
    if any(map(_file_exists, sample)):
        return str

    def count_matches(move: Callable[[str], str]) -> int:
        moved_paths = list(map(move, sample))
        if not digests:
            return all(map(_file_exists, moved_paths))
        if not any(map(_file_exists, moved_paths)):
            return 0
        return sum(map(str.__eq__, compute_digests(moved_paths), expected_digests))

    moves = [
        str,
        *_list_ancestor_moves(sample, run_directory),
        *(_list_sibling_moves(sample) if digests else ()),
    ]
    return max(moves, key=count_matches)


def find_project_move(
    paths: Sequence[str], directory: Path, images: Container[str]
) -> Callable[[str], str]:
    """Maps `paths` into `images`, if most of them moved together with a table in `directory`."""
    sample = paths[:: -(-len(paths) // _SAMPLE_SIZE)]
    for move in _list_ancestor_moves(sample, directory):
        if 2 * sum(move(path) in images for path in sample) > len(sample):
            return move
    return str


def _file_exists(path: str) -> bool:
    return os.path.exists(split_box(path)[0])  # noqa: PTH110  (False without permission too)


def _list_common_ancestors(paths: Sequence[str]) -> list[Path]:
    """Returns the directories that contain all of `paths`, from the root down."""
    common_directory = Path(os.path.commonpath([Path(path).parent for path in paths]))
    return [*reversed(common_directory.parents), common_directory]


def _list_ancestor_moves(paths: Sequence[str], directory: Path) -> Iterator[Callable[[str], str]]:
    for old in _list_common_ancestors(paths):
        for new in (directory, *directory.parents):
            yield functools.partial(_replace_prefix, old=old, new=new)


def _list_sibling_moves(paths: Sequence[str]) -> Iterator[Callable[[str], str]]:
    for old in _list_common_ancestors(paths):
        with contextlib.suppress(OSError):
            if not old.exists():
                yield from (
                    functools.partial(_replace_prefix, old=old, new=x) for x in old.parent.iterdir()
                )


def _replace_prefix(path: str, old: Path, new: Path) -> str:
    has_prefix = path and Path(path).is_relative_to(old)
    return str(new / Path(path).relative_to(old)) if has_prefix else path
