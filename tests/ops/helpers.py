"""Seeded inputs and gradient comparisons for tests of layers."""

import jax
import numpy as np

from tests.helpers import assert_close


def sample_normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def assert_same_value_and_gradients(function, reference, *inputs, dtype=np.float32):
    """Compares the outputs and the vector-Jacobian products of two functions.

    `reference` receives the inputs and the cotangent rounded to `dtype`. Only float32 accumulation
    error then separates the results, and rounding too little or too much exceeds the tolerance.
    """

    def compute_value_and_gradients(function, inputs, cotangent):
        value, vjp = jax.vjp(function, *inputs)
        return jax.tree.leaves((value, vjp(cotangent)))

    arguments = inputs, sample_normal(9, *jax.eval_shape(reference, *inputs).shape)
    rounded = jax.tree.map(lambda x: x.astype(dtype).astype(np.float32), arguments)
    results = jax.jit(
        lambda arguments, rounded: (
            compute_value_and_gradients(function, *arguments),
            compute_value_and_gradients(reference, *rounded),
        )
    )(arguments, rounded)
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected, 1e-5)
