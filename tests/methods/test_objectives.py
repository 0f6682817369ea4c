import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.special import log_softmax

from phantom_jax import fuse, mine_contexts
from phantom_jax.config.options import Options
from phantom_jax.methods import METHODS
from phantom_jax.methods.phantom import select_contexts
from phantom_jax.models.heads import LinearClassifier
from phantom_jax.models.network import NetworkOutputs

KEY = jax.random.key(0)


def make_method(name, values=None):
    return METHODS[name](Options.from_flat_dict(values or {}))


def fuse_in_float64(means, log_variances):
    precisions = np.exp(-np.float64(log_variances))
    return (precisions * means).sum(0) / precisions.sum(0), -np.log(precisions.sum(0))


def mine_by_loop(means, labels):
    positives, negatives = [], []
    for i, label in enumerate(labels):
        distance = np.linalg.norm(np.float64(means) - means[i], axis=1).__getitem__
        same = [j for j, other in enumerate(labels) if other == label and j != i]
        different = [j for j, other in enumerate(labels) if other != label]
        positives.append(max(same, key=distance, default=i))
        negatives.append(min(different, key=distance, default=i))
    return positives, negatives


@pytest.mark.parametrize("seed", range(12))
def test_fuse_matches_float64_and_never_increases_variance(seed):
    rng = np.random.default_rng(seed)
    shape = (1 + seed, 6, 5)
    means = rng.standard_normal(shape, np.float32)
    log_variances = rng.uniform(-1, 1, shape).astype(np.float32) * [1, 10, 60][seed % 3]
    mean, log_variance = fuse(means, log_variances)
    np.testing.assert_allclose(
        (mean, log_variance), fuse_in_float64(means, log_variances), atol=1e-5
    )
    assert (log_variance <= log_variances.min(0)).all()


@pytest.mark.parametrize("values", [(60, 60, 60), (-60, -60, -60), (60, -60, 0)])
def test_fuse_and_its_gradient_stay_finite(values):
    log_variances = jnp.array(values, jnp.float32)[:, None]
    means = jnp.ones((3, 1))
    np.testing.assert_allclose(
        fuse(means, log_variances), fuse_in_float64(means, log_variances), 1e-6
    )
    gradients = jax.jit(jax.grad(lambda *x: sum(fuse(*x)).sum(), (0, 1)))(means, log_variances)
    np.testing.assert_allclose([part.sum() for part in gradients], [1, 1], atol=1e-5)


@pytest.mark.parametrize("seed", range(12))
def test_mining_matches_reference_loop(seed):
    rng = np.random.default_rng(seed)
    means = rng.standard_normal((24, 8), np.float32) * [1, 0, 0.01][seed % 3] + 100
    labels = rng.integers(0, [1, 3, 20, 1000][seed % 4], 24)
    np.testing.assert_array_equal(mine_contexts(means, labels), mine_by_loop(means, labels))


def make_random_outputs(count, log_variance=None, batch=12, size=6):
    rng = np.random.default_rng(0)

    def sample_normal(*shape):
        return jnp.array(rng.standard_normal(shape, np.float32))

    log_variances = (
        sample_normal(batch, size)
        if log_variance is None
        else jnp.full((batch, size), log_variance)
    )
    classifiers = tuple(
        LinearClassifier(sample_normal(size, 4), sample_normal(4)) for _ in range(count)
    )
    return NetworkOutputs(
        embedding=sample_normal(batch, size), log_variance=log_variances, classifiers=classifiers
    )


def compute_cross_entropy(classifier, z, label):
    return -log_softmax(z @ np.float64(classifier.kernel) + np.float64(classifier.bias))[label]


def compute_kl(mean, log_variance):
    return -0.5 * np.sum(1 + log_variance - mean**2 - np.exp(log_variance))


@pytest.fixture
def constant_noise(monkeypatch):
    monkeypatch.setattr(jax.random, "normal", lambda key, shape: jnp.full(shape, 0.5))


@pytest.mark.parametrize("classifiers", ["separate", "shared"])
@pytest.mark.parametrize("labels", [[0, 1, 2] * 3 + [0, 1, 3], [2] * 12])
def test_phantom_loss_matches_the_equations(classifiers, labels, constant_noise):
    method = make_method("phantom", {"phantom.classifiers": classifiers})
    outputs = make_random_outputs(method.classifiers)
    means, log_variances = np.float64(outputs.embedding), np.float64(outputs.log_variance)
    expected = []
    for i, (positive, negative) in enumerate(zip(*mine_by_loop(means, labels), strict=True)):
        members = [i, positive, negative] if negative != i else [i, positive]
        mean, log_variance = fuse_in_float64(means[members], log_variances[members])
        z = mean + 0.5 * np.exp(log_variance) ** 0.5
        pairs = zip(outputs.classifiers * 3, members, strict=False)
        loss = sum(compute_cross_entropy(classifier, z, labels[j]) for classifier, j in pairs)
        gap = np.sum((means[i] - means[positive]) ** 2) - np.sum((means[i] - means[negative]) ** 2)
        triplet = max(gap + 1, 0) if negative != i else 0
        expected.append(loss + 3e-3 * triplet + 1e-4 * compute_kl(mean, log_variance))
    terms = jax.jit(method.loss)(outputs, jnp.array(labels), jnp.float32(1), KEY)
    np.testing.assert_allclose(sum(terms.values()), expected, rtol=1e-5)


def test_phantom_own_weight_adds_cross_entropy_of_inference_logits():
    method, outputs = make_method("phantom", {"phantom.own_weight": 2}), make_random_outputs(3)
    terms = jax.jit(method.loss)(outputs, jnp.zeros(12, int), jnp.float32(1), KEY)
    expected = [2 * compute_cross_entropy(outputs.classifiers[0], z, 0) for z in outputs.embedding]
    np.testing.assert_allclose(terms["own_cross_entropy"], expected, rtol=1e-4, atol=1e-6)


def test_dul_loss_matches_its_definition(constant_noise):
    outputs, labels = make_random_outputs(1), np.arange(12) % 4
    expected = [
        compute_cross_entropy(outputs.classifiers[0], mean + 0.5 * np.exp(log_variance / 2), label)
        + 0.01 * compute_kl(mean, log_variance)
        for mean, log_variance, label in zip(
            *np.float64([outputs.embedding, outputs.log_variance]), labels, strict=True
        )
    ]
    terms = jax.jit(make_method("dul").loss)(outputs, jnp.array(labels), jnp.float32(0), KEY)
    np.testing.assert_allclose(sum(terms.values()), expected, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("log_variance", [-60.0, 60.0])
@pytest.mark.parametrize("labels", [[0, 0, 0, 0], [0, 1, 2, 3]])
def test_phantom_gradients_are_finite_at_extreme_variances(log_variance, labels):
    method = make_method("phantom")
    outputs = make_random_outputs(3, log_variance, batch=4)._replace(embedding=jnp.ones((4, 6)))

    def compute_loss(outputs):
        return sum(method.loss(outputs, jnp.array(labels), jnp.float32(0.5), KEY).values()).mean()

    leaves = jax.tree.leaves(jax.jit(jax.value_and_grad(compute_loss))(outputs))
    assert all(np.isfinite(leaf).all() for leaf in leaves)


@pytest.mark.slow
@pytest.mark.parametrize("mining_rate", [0.0, 0.3, 1.0])
def test_fraction_of_mined_contexts_matches_mining_rate(mining_rate):
    means, labels = make_random_outputs(0, batch=1000).embedding, jnp.arange(1000) % 5
    indices, _ = jax.jit(select_contexts)(means, labels, mining_rate, KEY)
    is_mined = (indices[1:] == np.array(mine_contexts(means, labels))).all(0)
    assert is_mined.mean() == pytest.approx(mining_rate, abs=0.04)
    if not mining_rate:
        np.testing.assert_array_equal(np.sort(indices), np.tile(np.arange(1000), (3, 1)))


def test_ual_loss_and_the_identity_triplet_match_their_definitions():
    labels, uncertainty = np.arange(12) % 4, np.linspace(0.5, 2, 12, dtype=np.float32)
    outputs = make_random_outputs(1)
    outputs = outputs._replace(pooled=outputs.log_variance, data_uncertainty=jnp.array(uncertainty))
    method = make_method("ual", {"task": "reid"})
    losses = -((0.9 * np.eye(4)[labels] + 0.1 / 4) * log_softmax(outputs.logits, -1)).sum(-1)
    terms = jax.jit(method.loss)(outputs, jnp.array(labels), jnp.float32(0), KEY)
    np.testing.assert_allclose(
        sum(terms.values()), losses / uncertainty + np.log(uncertainty), rtol=1e-5
    )

    distance, same = 2 * cdist(outputs.pooled, outputs.pooled, "cosine"), labels[:, None] == labels
    gap = distance.max(1, where=same, initial=0) - distance.min(1, where=~same, initial=4)
    [triplet] = jax.jit(method.task_loss)(outputs, jnp.array(labels)).values()
    np.testing.assert_allclose(triplet, np.maximum(gap + 0.3, 0), rtol=1e-5)

    method = make_method("ual", {"task": "reid", "reid.triplet": "euclidean"})
    distance = cdist(outputs.pooled, outputs.pooled)
    gap = (distance * same).max(1) - np.where(same, np.inf, distance).min(1)
    [triplet] = jax.jit(method.task_loss)(outputs, jnp.array(labels)).values()
    np.testing.assert_allclose(triplet, np.maximum(gap + 0.3, 0), rtol=1e-4)


def test_rul_mixes_in_proportion_to_variance(monkeypatch):
    monkeypatch.setattr(
        jax.random, "permutation", lambda key, count: jnp.roll(jnp.arange(count), 1)
    )
    outputs, labels, expected = make_random_outputs(1), np.arange(12) % 4, []
    variance = np.exp(np.float64(outputs.log_variance)).mean(1)
    for pair in ([i, i - 1] for i in range(12)):
        z = np.average(np.float64(outputs.embedding)[pair], 0, variance[pair])
        expected.append(
            np.mean([compute_cross_entropy(outputs.classifiers[0], z, y) for y in labels[pair]])
        )
    terms = jax.jit(make_method("rul").loss)(outputs, jnp.array(labels), jnp.float32(0), KEY)
    np.testing.assert_allclose(terms["cross_entropy"], expected, rtol=1e-5)


@pytest.mark.slow
def test_eac_compares_each_map_with_its_mirrored_view():
    method, outputs = make_method("eac"), make_random_outputs(1, batch=4)
    first = np.random.default_rng(0).standard_normal((2, 3, 5, 6), np.float32)
    maps = np.stack([first, first[:, :, ::-1] + np.float32([0, 1])[:, None, None, None]], 1)

    def compute_consistency(classifier):
        view_outputs = outputs._replace(
            feature_map=jnp.array(maps).reshape(4, 3, 5, 6), classifiers=(classifier,)
        )
        return jax.jit(method.loss)(view_outputs, jnp.array([0, 1]), jnp.float32(0), KEY)[
            "consistency"
        ]

    [classifier] = outputs.classifiers
    expected = 5 * np.mean(np.sum(classifier.kernel, 0) ** 2)
    np.testing.assert_allclose(compute_consistency(classifier), [0, expected], rtol=1e-5, atol=1e-6)
    assert not jax.grad(lambda c: compute_consistency(c).sum())(classifier).kernel.any()
    image = jnp.arange(20 * 30 * 3).reshape(20, 30, 3).astype(jnp.uint8)
    view, mirrored = jax.jit(method.views)(image, KEY)
    assert 0.5 < (view == mirrored[:, ::-1]).mean() < 1


def test_scn_applies_rank_margin_and_relabels_from_tenth_epoch():
    method, labels = make_method("scn"), jnp.zeros(10, int)
    outputs = make_random_outputs(1, batch=10)._replace(gate=jnp.array([0.48] * 3 + [0.5] * 7))
    terms = jax.jit(method.loss)(outputs, labels, jnp.float32(0), KEY)
    np.testing.assert_allclose(terms["ranking"], 0.07 - 0.02, rtol=1e-4)
    scaled = (
        np.float64(outputs.classifiers[0](outputs.embedding)) * np.float64(outputs.gate)[:, None]
    )
    np.testing.assert_allclose(terms["cross_entropy"], -log_softmax(scaled, 1)[:, 0], rtol=1e-5)
    logits = jnp.log(jnp.array([[0.3, 0.7], [0.45, 0.55]]))
    assert method.relabel(logits, labels[:2], jnp.int32(8)).tolist() == [0, 0]
    assert method.relabel(logits, labels[:2], jnp.int32(9)).tolist() == [1, 0]
