"""Selects the uncertainty threshold above which a classifier abstains: certified or estimated."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from phantom_jax.estimators.confidence_bounds import clopper_pearson_upper_bound
from phantom_jax.estimators.temperature import apply_symmetric_noise

ALWAYS_ABSTAIN_THRESHOLD = -1.0

_NUM_CANDIDATES = 50
_MARGIN_STANDARD_ERRORS = 0.8
_MIN_CERTIFIED_COVERAGE_RATIO = 0.9  # Relative to the coverage of the estimated threshold.
_MIN_ACCEPTED_COUNT = 10
_HIDDEN_ERROR_RATIO = 1 / 3  # Of the estimated upper bound, and so a quarter of the target.
_MAX_HIDDEN_ERROR = 0.0125  # Confident errors are rare, whatever the target.


class CalibrationSample(NamedTuple):
    """Out-of-sample predictions on labeled images.

    Attributes:
        uncertainty: Infinite where the model abstains at every threshold.
        confidence: The probability of the predicted class.
        label_probability: The probability of the given label.
        matches_label: Whether the prediction equals the given label.
    """

    uncertainty: Float[np.ndarray, " images"]
    confidence: Float[np.ndarray, " images"]
    label_probability: Float[np.ndarray, " images"]
    matches_label: Bool[np.ndarray, " images"]

    def compute_error_probability(self, noise_rate: float, num_classes: int) -> np.ndarray:
        """Returns each prediction's posterior error probability under symmetric label noise."""
        if not noise_rate:
            return 1.0 - self.matches_label
        likelihood = apply_symmetric_noise(self.matches_label, noise_rate, num_classes)
        marginal = apply_symmetric_noise(self.label_probability, noise_rate, num_classes)
        return 1 - self.confidence * likelihood / marginal


class AbstentionThreshold(NamedTuple):
    """A threshold with its estimated performance.

    Attributes:
        max_uncertainty: Predictions with a higher uncertainty are abstained on.
        coverage: The fraction of predictions that are accepted.
        error: The error rate of the accepted predictions.
        margin: The safety margin to add to `error`.
    """

    max_uncertainty: float
    coverage: float
    error: float
    margin: float


def estimate_thresholds(
    sample: CalibrationSample, noise_rate: float, num_classes: int
) -> list[AbstentionThreshold]:
    """Estimates the true error rate at candidate thresholds.

    Args:
        sample: The calibration predictions.
        noise_rate: The estimated fraction of uniformly flipped labels in `sample`.
        num_classes: Number of classes.

    Returns:
        Thresholds in ascending order. The list is empty if too few predictions can be accepted.
    """
    sample_size = len(sample.matches_label)
    # Overestimated noise would hide model errors, so a lower bound of the rate is used.
    noise_margin = _MARGIN_STANDARD_ERRORS * math.sqrt(noise_rate / max(sample_size, 1))
    errors = sample.compute_error_probability(max(noise_rate - noise_margin, 0), num_classes)
    order = np.argsort(sample.uncertainty, kind="stable")
    order = order[np.isfinite(sample.uncertainty[order])]
    if len(order) < _MIN_ACCEPTED_COUNT:
        return []
    uncertainty, errors = sample.uncertainty[order], errors[order]
    ranks = np.unique(np.linspace(_MIN_ACCEPTED_COUNT, len(order), _NUM_CANDIDATES).astype(int))
    thresholds = []
    for candidate in np.unique(uncertainty[ranks - 1]):
        count = int(np.searchsorted(uncertainty, candidate, "right"))
        # Half a pseudo-error: a few predictions without an error do not imply a rate of 0.
        error = float((errors[:count].sum() + 0.5) / (count + 1))
        margin = _MARGIN_STANDARD_ERRORS * math.sqrt(error * (1 - error) / count)
        thresholds.append(AbstentionThreshold(float(candidate), count / sample_size, error, margin))
    return [*thresholds[:-1], thresholds[-1]._replace(max_uncertainty=1.0)]


def widen_margins(
    thresholds: list[AbstentionThreshold], noise_rate: float
) -> list[AbstentionThreshold]:
    """Adds an allowance for confident errors, which the noise estimate counts as wrong labels.

    A network that was trained on pixels makes such errors. They cannot exceed `noise_rate`.
    """
    limit = min(noise_rate, _MAX_HIDDEN_ERROR)
    return [
        t._replace(margin=t.margin + min(limit, _HIDDEN_ERROR_RATIO * (t.error + t.margin)))
        for t in thresholds
    ]


def select_threshold_for_target(
    thresholds: list[AbstentionThreshold], target_error: float
) -> AbstentionThreshold | None:
    """Returns the highest threshold whose error plus margin is at most `target_error`, if any."""
    return next((t for t in reversed(thresholds) if t.error + t.margin <= target_error), None)


def select_threshold_for_budget(
    thresholds: list[AbstentionThreshold], budget: float
) -> AbstentionThreshold | None:
    """Returns the lowest threshold with an abstention rate within `budget`, else the highest."""
    candidates = [t for t in thresholds if t.coverage >= 1 - budget] or thresholds[-1:]
    return candidates[0] if candidates else None


def tighten_threshold(
    selected: AbstentionThreshold, thresholds: list[AbstentionThreshold], limit: float
) -> AbstentionThreshold:
    """Returns a threshold at `limit`, which is below `selected`.

    The error rate is assumed not to increase as the threshold falls, so the best estimate between
    the two applies.
    """
    between = [t for t in thresholds if limit <= t.max_uncertainty <= selected.max_uncertainty]
    best = min([*between, selected], key=lambda t: t.error + t.margin)
    return best._replace(max_uncertainty=limit)


def certify_threshold(
    thresholds: list[AbstentionThreshold],
    sample: CalibrationSample,
    target_error: float,
    confidence: float,
) -> AbstentionThreshold | None:
    """Certifies the highest possible threshold by fixed-sequence testing.

    Thresholds are tested in ascending order until one fails, which needs no correction for
    multiple tests.

    Args:
        thresholds: The result of `estimate_thresholds`.
        sample: Predictions on correct labels, independent of the model and of `thresholds`.
        target_error: The maximum error rate of accepted predictions.
        confidence: The confidence level of the bound.

    Returns:
        The threshold, or None if none passes with a coverage close to the estimated threshold's.
    """
    certified = None
    for threshold in _select_certification_candidates(thresholds, target_error):
        is_accepted = sample.uncertainty <= threshold.max_uncertainty
        count, error_count = int(is_accepted.sum()), int(np.sum(~sample.matches_label[is_accepted]))
        upper_bound = clopper_pearson_upper_bound(error_count, count, confidence)
        if upper_bound > target_error:
            break
        error = error_count / count
        certified = threshold._replace(error=error, margin=upper_bound - error)
    return certified


def count_labels_to_certify(
    thresholds: list[AbstentionThreshold], target_error: float, confidence: float
) -> int | None:
    """Estimates how many correctly labeled random images `certify_threshold` needs.

    Returns None if no sample size would be enough.
    """
    if candidates := _select_certification_candidates(thresholds, target_error):
        for count in np.geomspace(10, 10**6, 200):
            error_count = candidates[0].error * count
            if clopper_pearson_upper_bound(error_count, count, confidence) <= target_error:
                return math.ceil(count / candidates[0].coverage / 10) * 10
    return None


def _select_certification_candidates(
    thresholds: list[AbstentionThreshold], target_error: float
) -> list[AbstentionThreshold]:
    if not (estimated := select_threshold_for_target(thresholds, target_error)):
        return []
    min_coverage = _MIN_CERTIFIED_COVERAGE_RATIO * estimated.coverage
    return [t for t in thresholds if t.coverage >= min_coverage]
