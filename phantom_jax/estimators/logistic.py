"""Logistic regression on a single score.

It equals scikit-learn's `LogisticRegression(C=3)` on the standardized score. That is not used
because `identify` fits this for each new gallery, and importing scikit-learn takes about a second.
"""

import numpy as np
from scipy import special

_PENALTY = np.array([1 / 3, 0])  # L2, on the slope only. It keeps a fit to separable data finite.
_MAX_ITERATIONS, _MAX_LOGIT_STEP, _TOLERANCE = 200, 4, 1e-6


def fit_logistic(
    scores: np.ndarray, is_positive: np.ndarray, weights: np.ndarray | float = 1.0
) -> np.ndarray:
    """Fits `log_odds = slope * scores + intercept` by Newton's method with a bounded step.

    Args:
        scores: Finite scores, shape `[n]`.
        is_positive: Boolean targets, shape `[n]`.
        weights: Sample weights, a scalar or of shape `[n]`.

    Returns:
        The slope and the intercept, shape `[2]`.
    """
    std = float(scores.std()) + 1e-6
    design, coefficients = np.c_[scores / std, np.ones(len(scores))], np.zeros(2)
    for _ in range(_MAX_ITERATIONS):
        probability = special.expit(design @ coefficients)
        gradient = (weights * (probability - is_positive)) @ design + _PENALTY * coefficients
        hessian = (design.T * (weights * probability * (1 - probability))) @ design
        step = np.linalg.solve(hessian + np.diag(_PENALTY + 1e-9), gradient)
        max_logit_change = np.abs(design @ step).max()
        coefficients -= step / max(max_logit_change / _MAX_LOGIT_STEP, 1)
        if max_logit_change < _TOLERANCE:
            break
    return coefficients / [std, 1]
