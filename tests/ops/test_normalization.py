import jax
import jax.numpy as jnp
import numpy as np
import pytest

from phantom_jax.ops.normalization import l2_normalize


@pytest.mark.parametrize("xp", [np, jnp])
def test_l2_normalize_keeps_array_type_and_zero_vectors(xp):
    x = xp.asarray([[[3, 4], [0, 0], [0, -1e-8]]], xp.float32)
    actual = l2_normalize(x)
    assert (type(actual), actual.dtype) == (type(x), np.float32)
    np.testing.assert_allclose(actual, [[[0.6, 0.8], [0, 0], [0, -1]]], rtol=1e-6)


def test_l2_normalize_has_finite_gradient_at_zero():
    assert np.isfinite(jax.grad(lambda x: l2_normalize(x).sum())(jnp.zeros(3))).all()
