"""Diagonal Gaussians, parameterized by a mean and a log-variance."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

_MAX_UNROLLED = 8


@jax.jit
def fuse(
    means: Float[Array, "n *shape"], log_variances: Float[Array, "n *shape"]
) -> tuple[Float[Array, "*shape"], Float[Array, "*shape"]]:
    """Computes the normalized elementwise product of `n` Gaussians.

    Precisions add, 1/v = sum(1/v_i), and the mean is sum(m_i v/v_i). The variance is therefore at
    most the smallest input variance. It is computed in log space, in at least float32.

    Args:
        means: The Gaussians' means, stacked along the first axis, shape `[n, ...]`.
        log_variances: The logarithms of their variances, in the same shape.

    Returns:
        The product's mean and log-variance, each of shape `[...]`.

    Reference:
        "Class-Context-aware Phantom Uncertainty Modeling" (ICLR 2024 submission), Eq. 8 to 10.

    >>> mean, log_variance = fuse(jnp.array([[0.0], [4.0]]), jnp.log(jnp.array([[1.0], [3.0]])))
    >>> print(f"{mean[0]:.2f} {jnp.exp(log_variance[0]):.2f}")
    1.00 0.75
    """
    log_precisions = -log_variances.astype(jnp.promote_types(log_variances.dtype, jnp.float32))
    shift = jax.lax.stop_gradient(_reduce_first_axis(jnp.maximum, log_precisions))
    weights = jnp.exp(log_precisions - shift)
    total = _reduce_first_axis(jnp.add, weights)
    return _reduce_first_axis(jnp.add, weights * means) / total, -shift - jnp.log(total)


def _reduce_first_axis(operation: Any, x: Array) -> Array:
    """Reduces with a ufunc. It unrolls a short axis, which XLA reduces slowly on the CPU."""
    return functools.reduce(operation, x) if len(x) <= _MAX_UNROLLED else operation.reduce(x)


def sample(mean: Array, log_variance: Array, key: Array) -> Array:
    """Draws one sample of `mean`'s shape by reparameterization, so gradients reach both inputs."""
    return mean + jax.random.normal(key, mean.shape) * jnp.exp(log_variance / 2)


def kl_to_standard_normal(mean: Array, log_variance: Array) -> Array:
    """Computes KL(N(m, v) || N(0, I)) = sum(m^2 + v - 1 - log v) / 2.

    Args:
        mean: The means m, shape `[..., dimensions]`.
        log_variance: The logarithms of the variances v, in the same shape.

    Returns:
        Divergences of shape `[...]`.

    >>> print(kl_to_standard_normal(jnp.array([3.0, 0.0]), jnp.zeros(2)))
    4.5
    """
    return (jnp.square(mean) + jnp.expm1(log_variance) - log_variance).sum(-1) / 2
