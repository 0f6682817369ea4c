"""L2 normalization of NumPy and JAX arrays."""

from typing import Any


def l2_normalize(x: Any, epsilon: float = 1e-24) -> Any:
    """Scales vectors to unit length. Zero vectors stay zero, and NaN propagates.

    Args:
        x: NumPy or JAX array of at least float32 range, shape `[..., dimensions]`.
        epsilon: Added to each squared norm.

    Returns:
        An array of the same library, dtype and shape.
    """
    return x / x.__array_namespace__().sqrt((x * x).sum(-1, keepdims=True) + epsilon)
