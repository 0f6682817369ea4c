"""The content of a report as data. The `report` package renders it."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

MAX_PLOTTED_IMAGES = 500
CARDS_PER_ROW = 10

# The x and y coordinates of one series.
Line = tuple[Sequence[float] | np.ndarray, Sequence[float] | np.ndarray]


@dataclasses.dataclass(frozen=True)
class LineChart:
    """Series by name. An axis whose label ends in % shows fractions as percentages."""

    lines: Mapping[str, Line]
    x_label: str
    y_label: str
    diagonal: bool = False


@dataclasses.dataclass(frozen=True)
class EmbeddingPlot:
    """A scatter plot of `embeddings` `[n, d]`, colored by `labels`, with `is_error` marked."""

    embeddings: np.ndarray
    labels: np.ndarray
    is_error: np.ndarray


@dataclasses.dataclass(frozen=True)
class ImageCard:
    """A captioned thumbnail of uint8 `pixels`. `is_correct` is None if it is no prediction."""

    pixels: np.ndarray
    path: str
    title: str
    note: str = ""
    is_correct: bool | None = None


@dataclasses.dataclass(frozen=True)
class ReportContent:
    """A task's part of `report.html`.

    Attributes:
        template: The file name of the Jinja template.
        values: The template's variables. Dicts and lists may contain this module's other types.
        curves: The titles of the scores to plot, by their keys in the training log.
    """

    template: str
    values: dict[str, Any]
    curves: dict[str, str]
