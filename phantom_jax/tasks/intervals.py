"""95% confidence intervals of scores, for samples that are correlated within clusters."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy import special

from phantom_jax.estimators.confidence_bounds import (
    clopper_pearson_interval,
    compute_clustered_interval,
)
from phantom_jax.metrics.classification import (
    PerImageScores,
    compute_auroc,
    compute_risk_coverage_curve,
    expected_calibration_error,
)
from phantom_jax.ops.folds import group_indices_by_value

_RESAMPLE_COUNT = 200
_MAX_RESAMPLED_CLUSTERS = 2000
_MAX_PRECISE_WIDTH = 0.25
_NORMAL_QUANTILE = float(special.ndtri(0.975))


def score_rate(name: str, values: np.ndarray, clusters: np.ndarray) -> dict[str, Any]:
    """Returns the mean of `values` as `name`, and its interval as `name_interval`.

    Args:
        name: The key of the score.
        values: Booleans or numbers in [0, 1], of shape `[n]`. The interval is
            Clopper-Pearson's, which is conservative for fractional values.
        clusters: The cluster of each sample, of shape `[n]`.

    Returns:
        Both entries, which are None if `values` is empty.
    """
    if not len(values):
        return {name: None, f"{name}_interval": None}
    return {
        name: float(values.mean()),
        f"{name}_interval": compute_clustered_interval(values, clusters),
    }


def combine_intervals(rates: Sequence[float], intervals: Sequence[list[float]]) -> list[float]:
    """Returns the interval of the mean of independent `rates`, by adding margins in quadrature."""
    margins = np.linalg.norm(np.subtract(intervals, np.array(rates)[:, None]), axis=0) / len(rates)
    return (np.mean(rates) + margins * [-1, 1]).clip(0, 1).tolist()


def bootstrap_intervals(
    scores: PerImageScores, uncertainty: np.ndarray, set_size: np.ndarray, clusters: np.ndarray
) -> dict[str, list[float] | None]:
    """Returns `name_interval` for the scores that are not rates, from a cluster bootstrap.

    Args:
        scores: The per-image scores.
        uncertainty: The signal that ranks errors, of shape `[n]`.
        set_size: The size of each prediction set, of shape `[n]`.
        clusters: The cluster of each image, of shape `[n]`.
    """

    def compute_scores(indices: np.ndarray) -> dict[str, float]:
        is_error = scores.is_error[indices]
        error_auroc = compute_auroc(uncertainty[indices], is_error)
        return {
            "ece": expected_calibration_error(scores.confidence[indices], is_error),
            "nll": scores.nll[indices].mean(),
            "brier": scores.brier[indices].mean(),
            "set_size": set_size[indices].mean(),
            "aurc": compute_risk_coverage_curve(uncertainty[indices], is_error).mean(),
            "error_auroc": np.nan if error_auroc is None else error_auroc,
        }

    members = group_indices_by_value(clusters)
    rng = np.random.default_rng(0)
    draw_count = min(len(members), _MAX_RESAMPLED_CLUSTERS)
    resamples = [
        compute_scores(np.concatenate([members[index] for index in indices]))
        for indices in rng.integers(len(members), size=(_RESAMPLE_COUNT, draw_count))
    ]
    # The bootstrap variance collapses when errors are rare, so these two effective sample sizes are
    # capped. A random ranking's AUROC has the variance of a rate over 3 times the minority count.
    minority_count = min(scores.is_error.sum(), (~scores.is_error).sum())
    max_sample_sizes = {"aurc": len(clusters), "error_auroc": 3 * minority_count}
    intervals: dict[str, list[float] | None] = {}
    for name, estimate in compute_scores(np.arange(len(clusters))).items():
        if np.isnan(estimate) or len(members) < 2:
            intervals[name] = None
            continue
        variance = np.nanvar([x[name] for x in resamples]) * draw_count / (len(members) - 1)
        if size := max_sample_sizes.get(name):
            if variance > 0 and 0 < estimate < 1:
                size = min(size, estimate * (1 - estimate) / variance)
            intervals[name] = clopper_pearson_interval(estimate * size, size)
        else:
            margin = _NORMAL_QUANTILE * np.sqrt(variance)
            intervals[name] = [float(max(estimate - margin, 0)), float(estimate + margin)]
    return {f"{name}_interval": bounds for name, bounds in intervals.items()}


def has_wide_interval(scores: Mapping[str, Any], name: str) -> bool:
    """Returns whether the interval of the score `name` is too wide to judge a model by."""
    lower, upper = scores.get(f"{name}_interval") or (0, 0)
    return bool(upper - lower > _MAX_PRECISE_WIDTH)


def format_interval(scores: Mapping[str, Any], name: str, spec: str = ".1%") -> str:
    """Formats the interval of the score `name`. Returns "" if `scores` has none."""
    bounds = scores.get(f"{name}_interval")
    return " to ".join(format(bound, spec) for bound in bounds or ())


def format_score(scores: Mapping[str, Any], name: str, spec: str = ".1%") -> str:
    """Formats the score `name` with its interval, which the results of older runs lack.

    >>> format_score({"map": 0.5, "map_interval": [0.25, 0.75]}, "map", ".0%")
    '50% (25% to 75%)'
    """
    bounds = format_interval(scores, name, spec)
    return format(scores[name], spec) + (f" ({bounds})" if bounds else "")
