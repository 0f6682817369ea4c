"""`GaussianHead` and `phantom_loss` outside of the trainer."""

import functools

import jax
import numpy as np
import pytest
from scipy.spatial.distance import cdist

import phantom_jax
from phantom_jax.core.errors import UserError

KEY = jax.random.key(0)
FEATURES = np.random.default_rng(0).normal(3, 2, (8, 6)).astype(np.float32)
LABELS = np.arange(8) % 3


def compute_gradients(axis_name, variables, features, labels):
    def compute_loss(params):
        head = phantom_jax.GaussianHead(3, size=4, axis_name=axis_name)
        outputs, state = head.apply(
            variables | {"params": params}, features, train=True, mutable=["batch_stats"]
        )
        return phantom_jax.phantom_loss(outputs, labels, KEY, axis_name=axis_name), state

    result = jax.value_and_grad(compute_loss, has_aux=True)(variables["params"])
    return jax.lax.pmean(result, axis_name) if axis_name else result


@pytest.mark.slow
def test_sharded_loss_gradients_and_statistics_equal_those_of_one_device():
    @jax.jit
    def compute_both():
        variables = phantom_jax.GaussianHead(3, size=4).init(KEY, FEATURES, train=True)
        function = functools.partial(compute_gradients, "shards", variables)
        sharded = jax.vmap(function, axis_name="shards")
        shards = FEATURES.reshape(2, 4, 6), LABELS.reshape(2, 4)
        return sharded(*shards), compute_gradients(None, variables, FEATURES, LABELS)

    actual, expected = jax.device_get(compute_both())
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x[1], y, atol=1e-4), actual, expected)
    (_, state), gradients = expected
    running_mean = state["batch_stats"]["mean"]["input_norm"]["mean"]
    np.testing.assert_allclose(running_mean, 0.1 * FEATURES.mean(0), rtol=1e-5)
    assert gradients["log_variance"]["linear"]["kernel"].any()


@pytest.mark.parametrize("shape", [(8, 6), (8, 5, 6), (8, 2, 2, 6)])
def test_head_accepts_vectors_tokens_and_maps_and_the_loss_checks_labels(shape):
    head = phantom_jax.GaussianHead(3, size=4, dropout=0.5)
    outputs, _ = jax.eval_shape(lambda: head.init_with_output(KEY, np.zeros(shape), train=True))
    assert outputs.embedding.shape == outputs.log_variance.shape == (8, 4)
    with pytest.raises(UserError, match=r"labels has shape \(8, 3\), expected \(8,\)"):
        jax.eval_shape(phantom_jax.phantom_loss, outputs, np.eye(3)[LABELS], KEY)


@pytest.mark.slow
@pytest.mark.unoptimized
@pytest.mark.parametrize("normalize_triplet", [False, True])
def test_triplet_term_matches_the_hardest_pairs_of_raw_embeddings(normalize_triplet):
    outputs, _ = phantom_jax.GaussianHead(3, size=4).init_with_output(KEY, FEATURES)
    options = {"mining_rate": 1, "triplet_weight": 1.0, "normalize_triplet": normalize_triplet}
    terms = phantom_jax.phantom_loss(outputs, LABELS, KEY, return_terms=True, **options)
    means = np.asarray(outputs.embedding)
    distances, is_same = cdist(means, means), LABELS[:, None] == LABELS
    positives = np.where(is_same, distances, -1).argmax(1)
    negatives = np.where(is_same, np.inf, distances).argmin(1)
    # Between unit vectors, the squared distance is twice the cosine distance.
    squared = 2 * cdist(means, means, "cosine") if normalize_triplet else distances**2
    expected = squared[np.arange(8), positives] - squared[np.arange(8), negatives] + 1
    np.testing.assert_allclose(terms["triplet"], expected.clip(0), atol=1e-4)
