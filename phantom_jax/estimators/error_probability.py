"""Raises a classifier's estimated error probability on out-of-distribution images."""

import numpy as np
from jaxtyping import Bool, Float

from phantom_jax.estimators.temperature import apply_symmetric_noise

NUM_SIGNALS = 4
# With these weights, the odds of an error grow in proportion to atypicality.
DEFAULT_ERROR_WEIGHTS = np.eye(NUM_SIGNALS + 1)[0]
MIN_IMAGES = 100
_MIN_GAIN = 0.002  # In held-out log-likelihood per image.
# 99% of in-distribution images are below this atypicality, as are most images of a mild domain
# shift. In that range it does not predict errors, and would only degrade the ranking.
ATYPICALITY_TOLERANCE = 2


def compute_error_signals(
    margin: Float[np.ndarray, " images"],
    data_uncertainty: Float[np.ndarray, " images"],
    model_uncertainty: Float[np.ndarray, " images"],
    atypicality: Float[np.ndarray, " images"],
) -> Float[np.ndarray, "images signals"]:
    """Stacks log atypicality, the top-two margin and both log uncertainties. NaN becomes 0."""
    xp = margin.__array_namespace__()
    signals = atypicality / ATYPICALITY_TOLERANCE, data_uncertainty, model_uncertainty
    log_signals = [xp.where(xp.isnan(x), 0, xp.log(x + 1e-12)) for x in signals]
    return xp.stack([log_signals[0], margin, *log_signals[1:]], axis=1)


def compute_error_probability(
    one_minus_confidence: Float[np.ndarray, " images"],
    signals: Float[np.ndarray, "images signals"],
    weights: Float[np.ndarray, " signals+1"],
    num_classes: int,
) -> Float[np.ndarray, " images"]:
    """Moves `one_minus_confidence` toward the error rate of a uniformly random prediction.

    As a fraction of that error rate, its odds are multiplied by `atypicality**exponent`, where the
    other signals determine the exponent. An in-distribution image, whose first signal is negative,
    is therefore unchanged, and equally atypical images keep their order.

    Args:
        one_minus_confidence: One minus the highest calibrated probability.
        signals: The result of `compute_error_signals`.
        weights: The exponent's scale, then the intercept and coefficients of its logarithm.
        num_classes: Number of classes, at least 2.

    Returns:
        The estimated probability that each prediction is incorrect.
    """
    xp = one_minus_confidence.__array_namespace__()
    exponent = weights[0] * xp.exp((weights[1] + signals[:, 1:] @ weights[2:]).clip(-5, 5))
    decay = xp.exp(-(exponent * signals[:, 0]).clip(0, 50))
    denominator = decay + (1 - decay) * one_minus_confidence / (1 - 1 / num_classes)
    return one_minus_confidence / denominator


def fit_error_weights(
    one_minus_confidence: Float[np.ndarray, " images"],
    signals: Float[np.ndarray, "images signals"],
    matches_label: Bool[np.ndarray, " images"],
    fold_mask: Bool[np.ndarray, " images"],
    noise_rate: float,
    num_classes: int,
) -> Float[np.ndarray, " signals+1"]:
    """Fits the `weights` of `compute_error_probability` by penalized maximum likelihood.

    Args:
        one_minus_confidence: One minus the highest calibrated probability.
        signals: The result of `compute_error_signals`.
        matches_label: Whether each prediction equals its possibly noisy label.
        fold_mask: Splits the images into two cross-validation folds.
        noise_rate: The fraction of uniformly flipped labels.
        num_classes: Number of classes, at least 2.

    Returns:
        The weights. They are zero, which disables the correction, if a fold has fewer than
        `MIN_IMAGES` images or cross-validation shows no gain.
    """
    from scipy import optimize  # Slow to import; inference does not need it.

    zero_weights = np.zeros(NUM_SIGNALS + 1)
    if min(fold_mask.sum(), (~fold_mask).sum()) < MIN_IMAGES:
        return zero_weights
    mean, std = signals[:, 1:].mean(0), signals[:, 1:].std(0) + 1e-6

    def to_weights(params: np.ndarray) -> np.ndarray:
        return np.r_[1, params[0] - params[1:] @ (mean / std), params[1:] / std]

    def compute_loss(weights: np.ndarray, rows: np.ndarray | slice) -> float:
        error = compute_error_probability(one_minus_confidence, signals, weights, num_classes)[rows]
        agreement = apply_symmetric_noise(1 - error, noise_rate, num_classes).clip(1e-9, 1 - 1e-9)
        return -np.log(np.where(matches_label[rows], agreement, 1 - agreement)).sum()

    def fit_weights(rows: np.ndarray | slice) -> np.ndarray:
        def compute_penalized_loss(params: np.ndarray) -> float:
            return compute_loss(to_weights(params), rows) + 50 * params[1:] @ params[1:]

        return to_weights(optimize.minimize(compute_penalized_loss, np.zeros(NUM_SIGNALS)).x)

    folds = fold_mask, ~fold_mask
    gain = sum(compute_loss(zero_weights, x) - compute_loss(fit_weights(~x), x) for x in folds)
    return fit_weights(slice(None)) if gain / len(fold_mask) > _MIN_GAIN else zero_weights
