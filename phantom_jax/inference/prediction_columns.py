"""A model's outputs as the columns of a CSV file."""

import re
from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np

from phantom_jax.estimators.calibration import Predictions
from phantom_jax.metrics.similarity import top_k_indices

_MAX_LISTED_CLASSES = 100  # Per prediction set. A spreadsheet cell cannot hold thousands.


class PredictionColumns(NamedTuple):
    """The columns that `predictions.csv` and `predict` share."""

    prediction: np.ndarray
    confidence: np.ndarray
    uncertainty: np.ndarray
    abstain: np.ndarray
    prediction_set: np.ndarray
    atypical: np.ndarray
    unfamiliar: np.ndarray
    variance: np.ndarray

    @classmethod
    def from_predictions(cls, predictions: Predictions, classes: list[str]) -> Self:
        """Rounds the numbers and formats the prediction sets, whose columns are `classes`."""
        names = np.array(classes, object)
        rows = zip(predictions.probabilities, predictions.prediction_sets, strict=True)
        return cls(
            np.array(predictions.labels, object),
            round_significant(predictions.confidence),
            round_significant(predictions.uncertainty),
            predictions.abstain,
            np.array([_format_prediction_set(names, *row) for row in rows], object),
            predictions.atypical,
            predictions.unfamiliar,
            round_significant(predictions.variance),
        )


def _format_prediction_set(names: np.ndarray, probabilities: np.ndarray, mask: np.ndarray) -> str:
    """Joins the class names in `mask` with `|`, by descending probability."""
    count = int(mask.sum())  # A prediction set is always the top classes.
    top_names = names[top_k_indices(probabilities, min(count, _MAX_LISTED_CLASSES))]
    overflow = [f"+{count - _MAX_LISTED_CLASSES} more"] if count > _MAX_LISTED_CLASSES else []
    return "|".join([*map(_quote_label, top_names), *overflow])


def _quote_label(label: str) -> str:
    """Quotes a label only where `csv.reader(..., delimiter="|")` would otherwise misread it.

    >>> print(*map(_quote_label, ["cat", "cat|dog", '12" pipe']))
    cat "cat|dog" 12" pipe
    """
    if re.search(r'^"|[|\r\n]', label):
        return '"' + label.replace('"', '""') + '"'
    return label


def round_significant(values: Iterable[float]) -> np.ndarray:
    """Rounds to six significant digits."""
    return np.array([float(f"{value:.6g}") for value in values])
