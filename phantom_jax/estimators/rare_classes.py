"""Limits the uncertainty threshold, so that images of rare classes do not pass as common ones.

The overall error rate cannot show that: with 2% defects, predicting "good" for every image meets a
5% target.
"""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from phantom_jax.estimators.temperature import fit_temperature

MAX_MISS_RATE = 0.15  # Expected over calibration sets; a single one varies around it.

_RARE_SIZE_RATIO = 0.25  # Relative to the mean size of an image's class.
_LONG_TAIL_CLASS_COUNT, _DOMINANT_CLASS_FRACTION = 10, 0.8
_MIN_LONG_TAIL_COVERAGE_RATIO = 0.5
_STANDARD_DEVIATIONS = 1.5
_ROUNDING_MARGIN = 1e-4  # Keeps the limit below the miss that sets it, in float32 too.


class RareClassLimit(NamedTuple):
    """The highest safe threshold, and the classes that lowered it, most missed first."""

    max_uncertainty: float
    class_indices: list[int]


def find_rare_classes(class_counts: Int[np.ndarray, " classes"]) -> Bool[np.ndarray, " classes"]:
    """Marks the classes that are much smaller than the class of an average image.

    >>> find_rare_classes(np.array([750, 400, 15])).tolist()
    [False, False, True]
    """
    return class_counts * class_counts.sum() < _RARE_SIZE_RATIO * np.square(class_counts).sum()


def limit_for_rare_classes(
    max_uncertainty: float,
    uncertainty: Float[np.ndarray, " images"],
    logits: Float[np.ndarray, "images classes"],
    labels: Int[np.ndarray, " images"],
    noisy: bool,
) -> RareClassLimit:
    """Lowers `max_uncertainty` until the expected miss rate is at most `MAX_MISS_RATE`.

    A miss is an image of a rare class that is predicted as a common class without abstention. The
    limit is a conformal quantile over all rare classes together, since each has too few images.

    Args:
        max_uncertainty: The threshold that meets the overall target error.
        uncertainty: Of out-of-sample predictions; infinite where the model abstains regardless.
        logits: Of the same predictions.
        labels: The given class indices.
        noisy: Whether `labels` may contain errors.
    """
    class_counts = np.bincount(labels, minlength=logits.shape[1])
    is_rare, is_accepted = find_rare_classes(class_counts), uncertainty <= max_uncertainty
    is_missed = is_rare[labels] & ~is_rare[logits.argmax(1)] & is_accepted
    if not is_missed.any():
        return RareClassLimit(max_uncertainty, [])
    flipped_count = _estimate_flipped_count(logits, labels, is_rare) if noisy else 0.0
    rare_count = class_counts[is_rare].sum() - flipped_count
    # The number of flipped labels is Poisson distributed around its estimate.
    max_flipped_count = flipped_count + _STANDARD_DEVIATIONS * math.sqrt(flipped_count)
    if is_missed.sum() <= MAX_MISS_RATE * rare_count + max_flipped_count:
        return RareClassLimit(max_uncertainty, [])
    # A new rare image is below the k-th lowest of n with the probability k / (n + 1).
    rank = max(math.floor(MAX_MISS_RATE * (rare_count + 1) + flipped_count), 1)
    limit = float(np.sort(uncertainty[is_missed])[rank - 1]) * (1 - _ROUNDING_MARGIN)
    if _is_long_tailed(class_counts):
        limit = max(limit, np.quantile(uncertainty[is_accepted], _MIN_LONG_TAIL_COVERAGE_RATIO))
    miss_counts = np.bincount(labels[is_missed])
    class_indices = np.argsort(-miss_counts, kind="stable")[: np.count_nonzero(miss_counts)]
    return RareClassLimit(float(limit), class_indices.tolist())


def _is_long_tailed(class_counts: np.ndarray) -> bool:
    has_dominant_class = class_counts.max() >= _DOMINANT_CLASS_FRACTION * class_counts.sum()
    return len(class_counts) > _LONG_TAIL_CLASS_COUNT and not has_dominant_class


def _estimate_flipped_count(logits: np.ndarray, labels: np.ndarray, is_rare: np.ndarray) -> float:
    """Returns how many images of common classes uniform label noise has given a rare label.

    The noise rate is measured among the common classes only, since a hard rare class is
    indistinguishable from noise. With a single common class it is taken to be 0.
    """
    common_indices, has_common_label = np.flatnonzero(~is_rare), ~is_rare[labels]
    if len(common_indices) < 2:
        return 0.0
    _, noise_rate = fit_temperature(
        logits[np.ix_(has_common_label, common_indices)],
        np.searchsorted(common_indices, labels[has_common_label]),
        estimate_noise=True,
    )
    return noise_rate * has_common_label.sum() * is_rare.sum() / (len(common_indices) - 1)
