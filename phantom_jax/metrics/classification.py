"""Accuracy, calibration and selective-prediction metrics of a classifier."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

_REJECTED_FRACTIONS = (0.0, 0.1, 0.2, 0.3)
_NUM_BINS = 15


class PerImageScores(NamedTuple):
    """Each image's contribution to the metrics.

    Batches can be concatenated and resampled without keeping the `[images, classes]`
    probabilities, which scikit-learn's `log_loss` and `brier_score_loss` would need.
    """

    predicted: Int[np.ndarray, " images"]
    is_error: Bool[np.ndarray, " images"]
    confidence: Float[np.ndarray, " images"]
    nll: Float[np.ndarray, " images"]
    brier: Float[np.ndarray, " images"]

    @classmethod
    def from_probabilities(cls, probabilities: np.ndarray, labels: np.ndarray) -> "PerImageScores":
        """Scores `probabilities` `[images, classes]` against class indices `[images]`."""
        predicted = probabilities.argmax(1)
        label_probability = probabilities[np.arange(len(labels)), labels].astype(np.float64)
        nll = -np.log(label_probability.clip(np.finfo(np.float32).tiny))
        brier = np.einsum("ic,ic->i", probabilities, probabilities) - 2 * label_probability + 1
        return cls(predicted, predicted != labels, probabilities.max(1), nll, brier)

    def aggregate(self) -> dict[str, float]:
        """Returns the accuracy, ECE, negative log-likelihood and Brier score over all images."""
        return {
            "accuracy": float(1 - self.is_error.mean()),
            "ece": expected_calibration_error(self.confidence, self.is_error),
            "nll": float(self.nll.mean()),
            "brier": float(self.brier.mean()),
        }


def score_error_ranking(uncertainty: np.ndarray, is_error: np.ndarray) -> dict[str, Any]:
    """Measures how well `uncertainty` ranks errors above correct predictions.

    Args:
        uncertainty: Any score that should be high for errors, shape `[images]`.
        is_error: Whether each prediction is incorrect, shape `[images]`.

    Returns:
        `error_auroc`; `aurc`, the area under the risk-coverage curve; and `accuracy_rejecting`,
        the accuracy after rejecting the most uncertain 0%, 10%, 20% and 30%.
    """
    risk = compute_risk_coverage_curve(uncertainty, is_error)
    accuracies = {f"{x:.0%}": float(1 - risk[-1 - int(x * len(risk))]) for x in _REJECTED_FRACTIONS}
    auroc = compute_auroc(uncertainty, is_error)
    return {"error_auroc": auroc, "aurc": float(risk.mean()), "accuracy_rejecting": accuracies}


def compute_risk_coverage_curve(uncertainty: np.ndarray, is_error: np.ndarray) -> np.ndarray:
    """Returns the error rate of the k least uncertain images, for k from 1 to their number.

    Ties are averaged over all of their orders.
    """
    _, ranks, counts = np.unique(uncertainty, return_inverse=True, return_counts=True)
    error_counts = np.repeat(np.bincount(ranks, is_error) / counts, counts).cumsum()
    return error_counts / np.arange(1, len(is_error) + 1)


def expected_calibration_error(confidence: np.ndarray, is_error: np.ndarray) -> float:
    """Returns the gap between confidence and accuracy in equal-width bins, weighted by bin size.

    >>> expected_calibration_error(np.array([0.75, 0.75]), np.array([False, True]))
    0.25
    """
    fractions, mean_confidence, accuracy = compute_calibration_bins(confidence, is_error)
    return float(fractions @ np.abs(mean_confidence - accuracy))


def compute_calibration_bins(confidence: np.ndarray, is_error: np.ndarray) -> np.ndarray:
    """Computes the points of a reliability diagram.

    Args:
        confidence: The probability of each predicted class, shape `[images]`.
        is_error: Whether each prediction is incorrect, shape `[images]`.

    Returns:
        Each non-empty bin's fraction of the images, mean confidence and accuracy; `[3, bins]`.
    """
    bin_ids = np.ceil(confidence * _NUM_BINS)
    _, bin_indices, counts = np.unique(bin_ids, return_inverse=True, return_counts=True)
    means = [np.bincount(bin_indices, values) / counts for values in (confidence, ~is_error)]
    return np.stack([counts / len(is_error), *means])


def compute_auroc(scores: np.ndarray, is_positive: np.ndarray) -> float | None:
    """Returns the area under the ROC curve, or None unless there are positives and negatives.

    It is the Mann-Whitney statistic, which allows infinite and NaN scores. scikit-learn rejects
    those, and its input checks would dominate the time of a bootstrap.
    """
    if is_positive.all() or not is_positive.any():
        return None
    ranks = np.unique(scores, return_inverse=True)[1]
    positives, negatives = np.bincount(ranks, is_positive), np.bincount(ranks, ~is_positive)
    ordered_pairs = positives @ (negatives.cumsum() - negatives / 2)
    return float(ordered_pairs / (positives.sum() * negatives.sum()))
