"""Identity numbering and whitening, on arrays."""

import numpy as np
from sklearn.preprocessing import normalize

from phantom_jax.estimators.open_set_validation import IdentityFeatures
from phantom_jax.tasks.reid.enrollment import assign_identity_ids, fit_identity_whitening


def test_identity_ids_index_their_labels_and_ignore_row_order():
    labels = np.array(list("abcdefcba"), object)
    ids, names = assign_identity_ids(labels)
    assert names[ids].tolist() == labels.tolist()
    assert assign_identity_ids(labels[::-1])[1].tolist() == names.tolist() != sorted(names)


def test_whitening_equals_the_inverse_root_of_the_within_identity_covariance():
    rng = np.random.default_rng(0)
    ids = np.arange(120) % 20
    features = np.float32(rng.normal(size=(20, 6))[ids] + rng.normal(size=(120, 6)) * range(1, 7))
    normalized = normalize(features)
    within = sum(np.cov(normalized[ids == identity].T) for identity in range(20))
    metric = np.linalg.inv(within + 0.05 * np.trace(within) / 6 * np.eye(6))
    centered = normalized - normalized.mean(0)
    products = centered @ metric @ centered.T
    expected = products / np.sqrt(np.outer(products.diagonal(), products.diagonal()))
    images = IdentityFeatures(features, ids, np.ones(120), np.arange(120))
    whitened = fit_identity_whitening(images, 1).apply(features)
    np.testing.assert_allclose(whitened @ whitened.T, expected, atol=1e-4)
