"""Sweep definitions: named variants of a config, crossed with a grid of config values."""

import dataclasses
import itertools
import urllib.parse
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple


class Cell(NamedTuple):
    """One run of a sweep: a variant name and a value for each key of the grid."""

    variant: str
    parameters: dict[str, Any]

    @property
    def row(self) -> str:
        """The table row: the variant, preceded by the method if the grid includes `method`."""
        if "method" not in self.parameters:
            return self.variant
        method = self.parameters["method"]
        return method if self.variant == "base" else f"{method}, {self.variant}"

    @property
    def column(self) -> str:
        """The table column: the grid values other than `seed` and `method`."""
        keys = [key for key in self.parameters if key not in ("seed", "method")]
        return ", ".join(f"{key.rpartition('.')[2]}={self.parameters[key]}" for key in keys)

    @property
    def directory_name(self) -> str:
        """The name of the run directory, percent-encoded."""
        assignments = [f"{key}={value}" for key, value in sorted(self.parameters.items())]
        return urllib.parse.quote(",".join([self.variant, *assignments]), safe=",= ")


@dataclasses.dataclass(frozen=True)
class Sweep:
    """The return type of a config file's `get_sweep(config)`.

    Attributes:
        variants: The table's rows: config overrides by dotted key, for each variant name.
        over: The grid: config keys, with the values to try for each.
        scores: The entries of `results.json` to show, by title. A dot selects a nested entry.
        published: Published scores to show next to the measured ones, by variant and column.
        average: Whether to add the mean of each row.
        note: A sentence to print below the table.
    """

    variants: dict[str, dict[str, Any]] = dataclasses.field(default_factory=lambda: {"base": {}})
    over: Mapping[str, Sequence[Any]] = dataclasses.field(default_factory=dict)
    scores: Mapping[str, str] = dataclasses.field(default_factory=dict)
    published: Mapping[str, Mapping[str, float]] = dataclasses.field(default_factory=dict)
    average: bool = False
    note: str = ""

    def cells(self) -> Iterator[Cell]:
        """Yields every combination of a variant and grid values."""
        for values in itertools.product(*self.over.values()):
            for variant in self.variants:
                yield Cell(variant, dict(zip(self.over, values, strict=True)))


def by_column(
    columns: Sequence[str], scores: Mapping[str, Sequence[float]]
) -> dict[str, dict[str, float]]:
    """Converts `{variant: scores}`, with one score per column, to the `Sweep.published` format."""
    return {name: dict(zip(columns, row, strict=True)) for name, row in scores.items()}
