"""Atypicality, an out-of-distribution score from low-level image statistics, and reliability."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

_TYPICAL_FRACTION = 0.9
_RELIABILITY_EXPONENT = -6


class Typicality(NamedTuple):
    """A Gaussian over a network's early channel statistics, fitted on uncorrupted images only."""

    mean: Float[np.ndarray, " statistics"]
    whitening: Float[np.ndarray, "statistics statistics"]

    def compute_atypicality(self, statistics: Float[np.ndarray, "images statistics"]) -> np.ndarray:
        """Returns the squared Mahalanobis distance, below 1 for 90% of in-distribution images."""
        return (((statistics - self.mean) @ self.whitening) ** 2).sum(-1)


def fit_typicality(train_statistics: np.ndarray, held_out_statistics: np.ndarray) -> Typicality:
    """Fits the Gaussian with Ledoit-Wolf shrinkage.

    Args:
        train_statistics: Determines the mean and covariance; shape `[images, statistics]`.
        held_out_statistics: Determines the scale of the distance; shape `[others, statistics]`.

    Returns:
        The fitted Gaussian.
    """
    from sklearn.covariance import ledoit_wolf  # Slow to import; inference does not need it.

    mean, std = train_statistics.mean(0), train_statistics.std(0)
    std += 0.01 * std.mean() + 1e-6  # A channel may be constant.
    covariance, _ = ledoit_wolf(np.float64((train_statistics - mean) / std), assume_centered=True)
    variances, components = np.linalg.eigh(covariance)
    whitening = components / np.sqrt(variances.clip(1e-4)) / std[:, None]
    distances = Typicality(mean, whitening).compute_atypicality(held_out_statistics)
    scale = np.sqrt(max(np.quantile(distances, _TYPICAL_FRACTION), 1e-6))
    return Typicality(mean, (whitening / scale).astype(np.float32))


def compute_reliability(atypicality: Float[np.ndarray, " images"]) -> Float[np.ndarray, " images"]:
    """Returns a weight that is 1 up to an atypicality of 1, and decays toward 0 above it.

    >>> compute_reliability(np.array([0.2, 1.0, 2.0])).tolist()
    [1.0, 1.0, 0.015625]
    """
    return atypicality.clip(1, 1e6) ** _RELIABILITY_EXPONENT  # The cap prevents float32 underflow.
