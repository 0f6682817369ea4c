import jax
import jax.numpy as jnp
import numpy as np
import pytest

from phantom_jax.encoders.style_augmentation import perturb_style
from tests.helpers import assert_close
from tests.ops.helpers import assert_same_value_and_gradients, sample_normal

KINDS = ["mixstyle", "efdmix", "dsu", "padain"]


@pytest.mark.parametrize("kind", KINDS)
def test_perturbed_statistics_match_their_definition(kind, monkeypatch):
    monkeypatch.setattr(jax.random, "permutation", lambda key, count: jnp.arange(count)[::-1])
    monkeypatch.setattr(jax.random, "beta", lambda key, a, b, shape: jnp.full(shape, 0.25))
    monkeypatch.setattr(jax.random, "normal", lambda key, shape: jnp.full(shape, 0.5))
    x = sample_normal(0, 4, 15, 2) * sample_normal(1, 4, 1, 2) + sample_normal(2, 4, 1, 2)
    perturb = jax.jit(lambda x: perturb_style(x, kind, jax.random.key(0)))
    perturbed = np.asarray(perturb(x.reshape(4, 3, 5, 2))).reshape(x.shape)

    def compute_style(x):
        return np.sort(x, 1) if kind == "efdmix" else np.stack([x.mean(1), x.std(1, ddof=1)], 1)

    style = compute_style(x)
    expected = {"dsu": style + 0.5 * style.std(0, ddof=1), "padain": style[::-1]}
    assert_close(compute_style(perturbed), expected.get(kind, 0.25 * style + 0.75 * style[::-1]))
    np.testing.assert_array_equal(perturbed.argsort(1), x.argsort(1))


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_perturbation_is_independent_of_batch_sharding(kind):
    x, key = sample_normal(0, 8, 3, 5, 2), jax.random.key(0)
    sharded = jax.vmap(lambda shard: perturb_style(shard, kind, key, "shards"), axis_name="shards")
    assert_same_value_and_gradients(
        lambda x: sharded(x.reshape(4, 2, 3, 5, 2)).reshape(x.shape),
        lambda x: perturb_style(x, kind, key),
        x,
    )
