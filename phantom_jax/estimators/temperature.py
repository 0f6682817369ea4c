"""Temperature scaling with noisy calibration labels."""

import numpy as np
from jaxtyping import Float

_MIN_IMAGES = 4
_REGULARIZATION = 2.0
# A prior on the noise rate. Without it, model errors in a small sample are attributed to noise.
_MIN_EFFECTIVE_LABEL_COUNT = 40  # A smaller sample is padded with correct pseudo-labels.


def get_max_fit_images(num_classes: int) -> int:
    """Returns the sample size limit of a fit, which holds all of its logits in memory."""
    return max(2**24 // num_classes, 2000)


def softmax(logits: Float[np.ndarray, "*images classes"]) -> Float[np.ndarray, "*images classes"]:
    """Computes the softmax of a NumPy or JAX array over its last axis."""
    exponentials = logits.__array_namespace__().exp(logits - logits.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


def apply_symmetric_noise(probabilities: np.ndarray, rate: float, num_classes: int) -> np.ndarray:
    """Computes observed-label probabilities under symmetric label noise.

    Args:
        probabilities: True-class probabilities, shape `[...]`.
        rate: Fraction of labels flipped uniformly to another class.
        num_classes: Number of classes, at least 2.

    Returns:
        Observed-label probabilities, shape `[...]`.
    """
    return (1 - rate) * probabilities + rate * (1 - probabilities) / (num_classes - 1)


def _count_pseudo_labels(label_count: int) -> int:
    return max(_MIN_EFFECTIVE_LABEL_COUNT - label_count, 0)


def fit_temperature(
    logits: np.ndarray,
    labels: np.ndarray,
    estimate_noise: bool,
    regularization: float = _REGULARIZATION,
) -> tuple[float, float]:
    """Fits the temperature and the label noise rate by maximum a posteriori estimation.

    Standard temperature scaling flattens the probabilities to fit incorrect labels. Here the noise
    rate explains those, so the temperature calibrates the probabilities of the true classes. The
    rate is identified from confident predictions.

    Args:
        logits: Out-of-sample logits, shape `[images, classes]`.
        labels: The given class indices, shape `[images]`.
        estimate_noise: If false, the noise rate is fixed at 0.
        regularization: The penalty on the squared log temperature, which keeps it finite when
            every prediction is correct.

    Returns:
        The temperature and the noise rate; `(1, 0)` with too few images.
    """
    from scipy import optimize  # Slow to import; inference does not need it.

    if len(labels) < _MIN_IMAGES:
        return 1.0, 0.0
    logits, num_classes = logits.astype(np.float64), logits.shape[1]

    def compute_loss(params: np.ndarray) -> float:
        log_temperature, noise_rate = params
        p_label = softmax(logits / np.exp(log_temperature))[np.arange(len(labels)), labels]
        likelihood = apply_symmetric_noise(p_label, noise_rate, num_classes)
        noise_penalty = -_count_pseudo_labels(len(labels)) * np.log1p(-noise_rate)
        penalty = regularization * log_temperature**2 + noise_penalty
        return penalty - np.log(likelihood + 1e-12).sum()

    max_rate = 0.9 * (1 - 1 / num_classes) if estimate_noise else 0
    params = optimize.minimize(compute_loss, [0, max_rate / 8], bounds=[(-3, 3), (0, max_rate)]).x
    return float(np.exp(params[0])), float(params[1])


def compute_log_temperature_error(
    logits: np.ndarray, labels: np.ndarray, temperature: float, noise_rate: float
) -> float:
    """Computes the standard error of a jointly fitted log temperature.

    Args:
        logits: The logits that were passed to `fit_temperature`, shape `[images, classes]`.
        labels: The corresponding class indices, shape `[images]`.
        temperature: The fitted temperature.
        noise_rate: The fitted noise rate.

    Returns:
        The standard error from the empirical Fisher information plus the priors' curvature.
    """
    scaled, rows = logits.astype(np.float64) / temperature, np.arange(len(labels))
    probabilities, num_classes = softmax(scaled), logits.shape[1]
    p_label = probabilities[rows, labels]
    temperature_grad = p_label * ((probabilities * scaled).sum(1) - scaled[rows, labels])
    temperature_grad *= 1 - noise_rate * num_classes / (num_classes - 1)
    noise_grad = (1 - p_label) / (num_classes - 1) - p_label
    likelihood = apply_symmetric_noise(p_label, noise_rate, num_classes)
    scores = np.stack([temperature_grad, noise_grad]) / (likelihood + 1e-12)
    prior_curvature = np.diag([2 * _REGULARIZATION, _count_pseudo_labels(len(labels)) + 1])
    return float(np.sqrt(np.linalg.inv(scores @ scores.T + prior_curvature)[0, 0]))
