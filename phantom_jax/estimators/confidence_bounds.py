"""Finite-sample bounds, valid for data from the same distribution as the calibration sample."""

import math

import numpy as np
from scipy import special


def clopper_pearson_upper_bound(event_count: float, trial_count: float, confidence: float) -> float:
    """Returns the one-sided upper bound of a binomial rate, at the level `confidence`.

    >>> print(f"{clopper_pearson_upper_bound(0, 45, 0.9):.3f}")
    0.050
    """
    if event_count >= trial_count:
        return 1.0
    return float(special.betaincinv(event_count + 1, trial_count - event_count, confidence))


def clopper_pearson_interval(event_count: float, trial_count: float) -> list[float]:
    """Returns the two-sided 95% confidence interval of a binomial rate."""
    lower_bound = 1 - clopper_pearson_upper_bound(trial_count - event_count, trial_count, 0.975)
    return [lower_bound, clopper_pearson_upper_bound(event_count, trial_count, 0.975)]


def compute_clustered_interval(outcomes: np.ndarray, cluster_ids: np.ndarray) -> list[float]:
    """Computes a Clopper-Pearson interval at the effective sample size (Korn and Graubard, 1998).

    Args:
        outcomes: Booleans or numbers in [0, 1], shape `[n]`.
        cluster_ids: Outcomes with equal IDs may be correlated, shape `[n]`.

    Returns:
        The lower and upper 95% bounds of the mean outcome.
    """
    _, cluster_indices, sizes = np.unique(cluster_ids, return_inverse=True, return_counts=True)
    rate, size = outcomes.mean(), float(len(sizes))
    if (variance := np.sum(np.bincount(cluster_indices, outcomes - rate) ** 2)) > 0:
        size = np.clip(rate * (1 - rate) * len(outcomes) ** 2 / variance, len(sizes), len(outcomes))
    return clopper_pearson_interval(rate * size, size)


def compute_conformal_threshold(label_probability: np.ndarray, coverage: float) -> float:
    """Computes the split-conformal threshold for prediction sets.

    Args:
        label_probability: The probability of each calibration image's label, shape `[n]`.
        coverage: The required marginal probability that a set contains the label.

    Returns:
        The minimum probability of a class in a prediction set.

    >>> compute_conformal_threshold(np.arange(1, 20) / 20, coverage=0.9)
    0.1
    """
    rank = math.floor((1 - coverage) * (len(label_probability) + 1) + 1e-9)
    return float(np.sort(label_probability)[rank - 1]) if rank else 0.0
