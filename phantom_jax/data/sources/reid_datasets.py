"""Reads the public re-identification data sets in their published layouts."""

import re
from collections.abc import Iterator
from pathlib import Path

from phantom_jax.core.errors import UserError, format_truncated_list
from phantom_jax.data.sources.scanning import find_dataset_root, scan_images
from phantom_jax.data.sources.table_readers import read_list_file
from phantom_jax.data.table import GALLERY, QUERY, TRAIN, VALIDATION, SourceListing, Table

# Identity and camera are in each file name: Market-1501 and CUHK03-NP, then VeRi-776.
_SPLIT_DIRECTORIES = (
    {"bounding_box_train": TRAIN, "query": QUERY, "bounding_box_test": GALLERY},
    {"image_train": TRAIN, "image_query": QUERY, "image_test": GALLERY},
)
_DISTRACTOR_DIRECTORY = "images"  # Market's optional 500,000.
_FILE_NAME = re.compile(r"(.+?)_c(\d+)(?![a-rt-z\d])", re.IGNORECASE)

# MSMT17's validation images are of training identities. Published results do not train on them.
_MSMT_LISTS = {"train": TRAIN, "val": VALIDATION, "query": QUERY, "gallery": GALLERY}
_MSMT_ROW = re.compile(r"(\S*/\d+_\d+_(\d+)_\S+)\s+(\d+)")

_ROOT_MARKERS = ("bounding_box_train", "image_train", "list_train.txt")

Row = tuple[str, str, str, str]  # Path, identity, camera and split.


def parse_reid_file_name(path: str) -> tuple[str, str] | None:
    """Parses the identity and camera from a name such as `0001_c1s1_001051_00.jpg`."""
    match = _FILE_NAME.match(Path(path).name)
    return (match[1], str(int(match[2]))) if match else None


def apply_file_name_metadata(table: Table) -> Table:
    """Sets identities and cameras from the file names, if all have them and labels agree."""
    names = [parse_reid_file_name(path) for path in table.path]
    pairs = zip(names, table.label, strict=True)
    if not all(name and label in ("", name[0]) for name, label in pairs):
        return table
    labels, cameras = zip(*names, strict=True)
    return table.replace(label=labels, camera=cameras)


def read_reid_dataset(root: Path) -> SourceListing | None:
    """Reads a public data set at most two levels below `root`, or returns None."""
    if not (directory := find_dataset_root(root, _ROOT_MARKERS)):
        return None
    rows = (
        _iterate_msmt_rows(directory)
        if (directory / "list_train.txt").exists()
        else _iterate_market_rows(directory)
    )
    paths, labels, cameras, splits = zip(*rows, strict=True)
    return SourceListing(
        Table.from_paths(paths, label=labels, camera=cameras, split=splits), "by file name"
    )


def _iterate_market_rows(root: Path) -> Iterator[Row]:
    directories = next(names for names in _SPLIT_DIRECTORIES if (root / next(iter(names))).is_dir())
    if missing := [name for name in directories if not (root / name).is_dir()]:
        raise UserError(
            f"{root} has no {format_truncated_list(missing)} directory. Extract it again."
        )
    if (root / _DISTRACTOR_DIRECTORY).is_dir():
        directories = directories | {_DISTRACTOR_DIRECTORY: GALLERY}
    for name, split in directories.items():
        for path in scan_images(root / name).get_image_paths():
            identity, camera = parse_reid_file_name(path) or ("", "")
            yield path, "0000" if name == _DISTRACTOR_DIRECTORY else identity, camera, split


def _iterate_msmt_rows(root: Path) -> Iterator[Row]:
    for name, split in _MSMT_LISTS.items():
        subset = "train" if split in (TRAIN, VALIDATION) else "test"
        directory = root / subset if (root / subset).is_dir() else root / f"mask_{subset}_v2"
        # Both subsets number their identities from 0.
        for row in read_list_file(root / f"list_{name}.txt", _MSMT_ROW):
            yield str(directory / row[1]), f"{subset}_{row[3]}", str(int(row[2])), split
