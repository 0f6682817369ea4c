import numpy as np
import pytest

from phantom_jax.ops.attention import compute_attention
from tests.helpers import assert_close


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [None, "by_head"])
def test_attention_kernel_equals_jax_dot_product_attention(kernel):
    packed = np.random.default_rng(0).standard_normal((2, 197, 3, 6, 64), np.float32)
    expected = compute_attention(packed, "float32", "xla")
    assert_close(compute_attention(packed, "float32", kernel), expected)
