"""Validates the class probabilities of another model, and converts them to logits."""

import numpy as np
from numpy.typing import ArrayLike

from phantom_jax.core.errors import UserError

_SUM_TOLERANCE = 0.03  # Allows for probabilities that were rounded or computed in half precision.
_MIN_FLOOR, _MAX_FLOOR = 1e-30, 1e-3


def validate_probabilities(pred_probs: ArrayLike) -> np.ndarray:
    """Returns `pred_probs` as a float array `[rows, classes]`, or raises `UserError`."""
    array = np.asarray(pred_probs)
    if array.ndim != 2 or array.shape[1] < 2 or array.dtype.kind in "US":
        raise UserError(
            f"pred_probs is {array.dtype} of shape {array.shape}, expected numbers of shape (rows, "
            "classes). For a binary model's probabilities p, pass np.c_[1 - p, p]."
        )
    array = array if array.dtype in (np.float32, np.float64) else array.astype(np.float64)
    with np.errstate(invalid="ignore"):
        # Faster than `sum` on short rows. A product would leave BLAS threads spinning.
        sums = np.einsum("ij->i", array)
    is_invalid = ~((sums >= 1 - _SUM_TOLERANCE) & (sums <= 1 + _SUM_TOLERANCE))
    if array.min(initial=0) < 0:
        is_invalid |= (array < 0).any(1)
    if len(rows := np.flatnonzero(is_invalid)):
        raise UserError(
            f"pred_probs has {len(rows):,} rows (first index: {rows[0]}) that contain NaN or "
            "negative values, or do not sum to 1. Apply a softmax to logits, and remove NaN rows."
        )
    return array


def validate_class_indices(labels: ArrayLike, pred_probs: np.ndarray) -> np.ndarray:
    """Returns `labels` as one integer column index per row of `pred_probs`, shape `[rows]`."""
    array, (row_count, num_classes) = np.asarray(labels), pred_probs.shape
    if array.shape != (row_count,) or not row_count:
        raise UserError(
            f"labels has shape {array.shape} and pred_probs has shape {pred_probs.shape}. "
            "Pass at least one row, and one label per row."
        )
    if len(rows := np.flatnonzero(~np.isin(array, np.arange(num_classes)))):
        raise UserError(
            f"labels[{rows[0]}] is {array.tolist()[rows[0]]!r}, expected a column index of "
            f"pred_probs from 0 to {num_classes - 1}. Convert class names to their indices."
        )
    return array.astype(np.intp, copy=False)


def compute_probability_floor(pred_probs: np.ndarray) -> float:
    """Returns the value that replaces a probability of 0: half of the smallest positive one."""
    smallest = float(pred_probs[pred_probs > 0].min())
    return min(max(smallest / 2, _MIN_FLOOR), _MAX_FLOOR)


def to_logits(pred_probs: np.ndarray, floor: float) -> np.ndarray:
    """Returns float64 logarithms in column-major order, which NumPy reduces faster by row."""
    values = np.array(pred_probs, np.float64, order="F")
    return np.log(np.maximum(values, floor, out=values), out=values)


def sample_rows(row_count: int, max_count: int, seed: int) -> np.ndarray:
    """Returns up to `max_count` distinct row indices in random order."""
    return np.random.default_rng(seed).choice(row_count, min(row_count, max_count), replace=False)
