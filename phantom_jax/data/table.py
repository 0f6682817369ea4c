"""The table of image metadata that every source reader produces."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

TRAIN, VALIDATION, TEST = "train", "validation", "test"
QUERY, GALLERY = "query", "gallery"  # The two parts of a re-identification test split.
TEST_SPLITS = (TEST, QUERY, GALLERY)


@dataclasses.dataclass(frozen=True)
class Table:
    """One row per image. Each column is an object array of strings, with "" for unknown values.

    Attributes:
        path: Absolute file path, with an optional crop box: `/a.jpg#xywh=0,0,64,48`.
        group: Rows with the same value, such as images of one product, stay in one split.
        digest: Content digest, set when the file is decoded.
        duplicate_group: A value shared with the image's near-duplicates, if it has any.
    """

    path: np.ndarray
    label: np.ndarray
    split: np.ndarray
    domain: np.ndarray
    camera: np.ndarray
    group: np.ndarray
    digest: np.ndarray
    duplicate_group: np.ndarray

    @classmethod
    def from_paths(cls, path: Sequence[str], **columns: Sequence[str]) -> Self:
        """Builds a table from `path` and `columns`, and fills the other columns with ""."""
        defaults = {field.name: [""] * len(path) for field in dataclasses.fields(cls)}
        columns = defaults | {"path": path} | columns
        return cls(**{name: np.array(values, dtype=object) for name, values in columns.items()})

    @classmethod
    def concatenate(cls, tables: Sequence[Self]) -> Self:
        names = [field.name for field in dataclasses.fields(cls)]
        return cls(*(np.concatenate([getattr(table, name) for table in tables]) for name in names))

    def __len__(self) -> int:
        return len(self.path)

    def __getitem__(self, indices: Any) -> Self:
        return type(self)(**{name: column[indices] for name, column in vars(self).items()})

    def replace(self, **columns: Any) -> Self:
        arrays = {name: np.array(values, dtype=object) for name, values in columns.items()}
        return dataclasses.replace(self, **arrays)


class ReadOptions(NamedTuple):
    """Options for reading a source.

    Attributes:
        layout: The value of `data.layout`.
        columns: The value of `data.columns`.
        require_domains: Whether the source must have domains, because one will be held out.
        is_reid: Whether its labels are identities instead of classes.
        require_labels: Whether it must have labels.
        ignored_tables: Table files in its directory that are not manifests, such as corrections.
    """

    layout: str = ""
    columns: str = ""
    require_domains: bool = False
    is_reid: bool = False
    require_labels: bool = True
    ignored_tables: tuple[str, ...] = ()


class SourceListing(NamedTuple):
    """The result of reading a source.

    Attributes:
        table: Its images.
        description: How the source was interpreted, for the summary.
        skipped: The reason for each excluded file, by path.
    """

    table: Table
    description: str = ""
    skipped: dict[str, str] = {}  # noqa: RUF012
