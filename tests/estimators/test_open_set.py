"""Open-set thresholds and clusters on synthetic features, as means over several galleries."""

import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score
from sklearn.preprocessing import normalize

from phantom_jax.estimators.cluster_confidence import LOW_CONFIDENCE_THRESHOLD, estimate_confidence
from phantom_jax.estimators.clustering import cluster_embeddings
from phantom_jax.estimators.match_thresholds import fit_match_thresholds
from phantom_jax.estimators.open_set_validation import (
    IdentityFeatures,
    compute_cohort_normalized_score,
    iterate_identity_folds,
)
from phantom_jax.models.whitening import Whitening
from phantom_jax.tasks.reid.enrollment import (
    enroll_with_whitening,
    estimate_thresholds,
    fit_identity_whitening,
)
from tests import open_set_reference as reference

DIMENSIONS = 64


def sample_identity_features(rng, identity_count, images_per_identity=6):
    """Unit features with Gaussian identities and anisotropic Gaussian noise."""
    noise = rng.normal(size=(identity_count, images_per_identity, DIMENSIONS))
    points = rng.normal(size=(identity_count, 1, DIMENSIONS)) + noise * np.linspace(
        0.5, 2, DIMENSIONS
    )
    features = np.float32(normalize(points.reshape(-1, DIMENSIONS)))
    identity_ids = np.arange(identity_count).repeat(images_per_identity)
    return IdentityFeatures(
        features, identity_ids, np.ones(len(identity_ids)), np.arange(len(identity_ids))
    )


def fit_embedding(images):
    return fit_identity_whitening(images, 1).apply


def fit_thresholds(images):
    return fit_match_thresholds(
        list(iterate_identity_folds(images, fit_embedding)), images, fit_embedding
    )


@pytest.mark.slow
@pytest.mark.parametrize("identity_count", [8, 25, 60])
def test_gallery_thresholds_meet_the_open_set_targets(identity_count):
    results = []
    for rng in map(np.random.default_rng, range(10)):
        images = sample_identity_features(rng, identity_count + 100, 12)
        is_impostor = images.identity_ids >= identity_count
        is_enrolled = ~is_impostor & (images.group_ids % 2 == 0)
        enrollment = enroll_with_whitening(images.take(is_enrolled), 1)
        embed = Whitening(enrollment.mean, enrollment.components).apply
        scores = embed(images.features) @ enrollment.templates.T
        is_correct = (scores.argmax(1) == images.identity_ids) & ~is_enrolled
        threshold = estimate_thresholds(enrollment, reference.FALSE_MATCH_RATE)[0][0]
        is_accepted = compute_cohort_normalized_score(scores, enrollment.cohort_weight) > threshold
        expected = reference.mark_identified_at_best_threshold(
            is_correct, scores.max(1), is_impostor
        )
        results.append(
            (is_accepted[is_impostor].mean(), sum(is_accepted & is_correct), expected.sum())
        )
    rates, identified_counts, expected_counts = np.transpose(results)
    assert rates.mean() <= 0.065 and sum(rates >= reference.MAX_GALLERY_FALSE_MATCH_RATE) <= 1
    assert identified_counts.sum() >= reference.MIN_IDENTIFIED_RATIO * expected_counts.sum() > 0


@pytest.mark.slow
@pytest.mark.parametrize("identity_count", [8, 25, 60])
def test_cluster_threshold_is_close_to_the_oracle_threshold(identity_count):
    results = []
    for rng in map(np.random.default_rng, range(8)):
        train_images = sample_identity_features(rng, identity_count)
        test_images = sample_identity_features(rng, 12)
        embeddings = fit_embedding(train_images)(test_images.features)
        cluster_ids = cluster_embeddings(
            embeddings, fit_thresholds(train_images).clustering_parameters
        )
        cluster_ids = np.where(cluster_ids, cluster_ids, -np.arange(len(cluster_ids)))
        best_rand_index = reference.compute_best_rand_index(embeddings, test_images.identity_ids)
        results.append(
            (adjusted_rand_score(test_images.identity_ids, cluster_ids), best_rand_index)
        )
    actual, expected = np.mean(results, 0)
    assert actual >= reference.MIN_RAND_RATIO * expected > 0


@pytest.mark.slow
def test_only_mixed_clusters_have_low_confidence():
    rng = np.random.default_rng(0)
    train_images, test_images = sample_identity_features(rng, 60), sample_identity_features(rng, 12)
    embeddings = fit_embedding(train_images)(test_images.features)
    coefficients = fit_thresholds(train_images).logistic_coefficients
    is_pure = test_images.identity_ids < 6
    cluster_ids = np.where(is_pure, test_images.identity_ids + 1, 7 + test_images.group_ids % 6)
    cluster_ids[0] = 0
    confidence = estimate_confidence(embeddings, cluster_ids, coefficients)
    assert np.isnan(confidence[0])
    assert list(confidence[1:] < LOW_CONFIDENCE_THRESHOLD) == list(~is_pure[1:])
    assert np.isnan(estimate_confidence(embeddings, 0 * cluster_ids, coefficients)).all()
