import numpy as np
import pytest
from sklearn import linear_model, model_selection, neighbors, preprocessing

import phantom_jax
from phantom_jax.estimators import probe
from phantom_jax.estimators.ridge import LeaveOneOutRidge, RidgeSums
from phantom_jax.ops.folds import assign_stratified_folds
from tests.estimators.helpers import flip_labels, sample_clusters
from tests.helpers import assert_close


def fit_and_predict(features, labels, test_features):
    fold_ids = assign_stratified_folds(labels, np.arange(len(labels)))
    fitted_probe = probe.fit_probe(features, labels, labels.max() + 1, fold_ids)
    return fitted_probe.classifier(fitted_probe.basis.expand(test_features, 1)).argmax(1)


@pytest.mark.parametrize("row_count", [12, 50])
def test_ridge_and_leave_one_out_predictions_match_scikit_learn(row_count):
    rng = np.random.default_rng(0)
    x, y = rng.normal(1, 1, (row_count, 20)), rng.normal(2, 1, (row_count, 3))
    reference, regression = linear_model.Ridge(0.7), LeaveOneOutRidge(x)
    parts = RidgeSums.from_rows(x[:5], y[:5]), RidgeSums.from_rows(x[5:], y[5:])
    chunked = RidgeSums.combine(parts).decompose()
    for path in (regression.fit(y), chunked):
        assert_close(path.solve(0.7)(x + 1), reference.fit(x, y).predict(x + 1))
    expected = model_selection.cross_val_predict(reference, x, y, cv=model_selection.LeaveOneOut())
    assert_close(regression.predict_leave_one_out(regression.fit(y), y, 0.7, slice(None)), expected)


@pytest.mark.slow
@pytest.mark.parametrize("is_cleaned", [True, False])
def test_out_of_fold_accuracy_on_random_labels_is_at_chance(is_cleaned, monkeypatch):
    monkeypatch.setattr(probe, "_MAX_ROWS_CLEANED", 10**4 * is_cleaned)
    rng = np.random.default_rng(0)
    features, labels = np.float32(rng.normal(size=(400, 300))), rng.integers(2, size=400)
    fitted_probe = probe.fit_probe(features, labels, 2, fold_ids := np.arange(400) % 5)
    assert np.mean(fitted_probe.predict_out_of_fold(features, fold_ids).argmax(1) == labels) < 0.57


@pytest.mark.slow
@pytest.mark.parametrize("is_cleaned", [True, False])
def test_probe_is_robust_to_label_noise_with_and_without_cleaning(is_cleaned, monkeypatch):
    monkeypatch.setattr(probe, "_MAX_ROWS_CLEANED", 10**4 * is_cleaned)
    features, labels = sample_clusters([150] * 4)
    test_features, true_labels = sample_clusters([300] * 4, seed=1)
    bayes_accuracy = np.mean(test_features[:, :4].argmax(1) == true_labels)
    accuracy = np.mean(
        fit_and_predict(features, flip_labels(labels, 0.3), test_features) == true_labels
    )
    assert accuracy > bayes_accuracy - (0.02 if is_cleaned else 0.05)


@pytest.mark.slow
def test_rare_class_is_learned_and_not_flagged():
    features, labels = sample_clusters([900, 15], 0.25)
    test_features, true_labels = sample_clusters([200, 200], 0.25, seed=1)
    assert np.mean(fit_and_predict(features, labels, test_features)[true_labels == 1] == 1) > 0.85
    assert phantom_jax.find_label_issues(features, labels).flagged[labels == 1].sum() <= 1
    assert not phantom_jax.find_label_issues(*sample_clusters([60, 60, 1], 0.1)).flagged.any()


def sample_correlated_classes(class_sizes, seed):
    """Returns unit-length features, whose noise has a few dominant directions, and labels."""
    rng, labels = np.random.default_rng(seed), np.arange(len(class_sizes)).repeat(class_sizes)
    labels = rng.permutation(labels)
    means = np.random.default_rng(len(class_sizes)).normal(0, 0.3, (len(class_sizes), 128))
    noise = rng.normal(size=(len(labels), 128)) * (0.7 + 3 / np.arange(1, 129))
    return np.float32(preprocessing.normalize(means[labels] + noise)), labels


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning:sklearn", "ignore:The number of unique")
@pytest.mark.parametrize("class_sizes", [[1] * 6, [3] * 6, [1, 8, 2, 5, 3], [6] * 20])
def test_few_labels_match_the_nearest_class_mean_and_ridge(class_sizes):
    test_features, test_labels = sample_correlated_classes([100] * len(class_sizes), seed=99)
    references = [neighbors.NearestCentroid(), linear_model.RidgeClassifier()]
    accuracies = []
    for seed in range(4):
        features, labels = sample_correlated_classes(class_sizes, seed)
        predictions = [
            reference.fit(features, labels).predict(test_features) for reference in references
        ]
        predictions.append(fit_and_predict(features, labels, test_features))
        accuracies.append(np.mean(np.equal(predictions, test_labels), axis=1))
    issues = phantom_jax.find_label_issues(features, labels)
    assert issues.flagged.mean() <= 0.1 and issues.score.mean() < 0.1
    *expected, actual = np.mean(accuracies, axis=0)
    max_standard_error = 0.5 / np.sqrt(4 * len(test_labels))
    assert actual > max(expected) - 2 * max_standard_error


@pytest.mark.slow
def test_cleaning_and_flags_keep_a_rare_class_that_overlaps_a_common_one():
    features, labels = sample_clusters([750, 15], 0.2)
    overlapping_indices = np.flatnonzero(labels == 1)[:6]
    features[overlapping_indices] += np.float32(np.eye(24)[0] - np.eye(24)[1])
    assert not phantom_jax.find_label_issues(features, labels).flagged[labels == 1].any()
    one_hot = np.eye(2, dtype=np.float32)[labels]
    path = probe._fit_with_cleaning(LeaveOneOutRidge(features), one_hot)
    assert path.mean_y[1] * len(labels) > 14  # The label mass of the rare class after cleaning.


def test_ridge_with_a_prior_matches_scikit_learn_on_the_residual():
    rng = np.random.default_rng(0)
    x, y, prior = rng.normal(1, 1, (12, 20)), rng.normal(size=(12, 3)), rng.normal(size=(20, 3))
    expected = linear_model.Ridge(0.7).fit(x, y - x @ prior).predict(x + 1) + (x + 1) @ prior
    assert_close(LeaveOneOutRidge(x).fit(y).solve(0.7, prior)(x + 1), expected)


@pytest.mark.slow
@pytest.mark.parametrize("class_size", [1, 4])
def test_informative_prior_helps_and_a_meaningless_one_does_not_harm(class_size):
    test_features, test_labels = sample_correlated_classes([100] * 6, seed=99)
    informative = (
        10
        * linear_model.RidgeClassifier().fit(*sample_correlated_classes([100] * 6, seed=98)).coef_.T
    )
    accuracies = []
    for seed in range(4):
        features, labels = sample_correlated_classes([class_size] * 6, seed)
        fold_ids = assign_stratified_folds(labels, np.arange(len(labels)))
        meaningless = np.random.default_rng(seed).permutation(informative)
        for prior in (None, informative, meaningless):
            fitted_probe = probe.fit_probe(features, labels, 6, fold_ids, prior=prior)
            accuracies.append(np.mean(fitted_probe.predict(test_features).argmax(1) == test_labels))
    without, with_informative, with_meaningless = np.reshape(accuracies, (-1, 3)).mean(0)
    assert with_informative > without + 0.05 and with_meaningless > without - 0.02


@pytest.mark.slow
def test_products_are_selected_for_a_nonlinear_boundary_only():
    rng, fold_ids = np.random.default_rng(0), np.arange(200) % 5
    features = np.float32(rng.normal(size=(200, 16)))
    for scores, has_products in ((features[:, 0] * features[:, 1], True), (features[:, 0], False)):
        fitted_probe = probe.fit_probe(features, np.int64(scores > 0), 2, fold_ids)
        assert fitted_probe.classifier.kernel[16:].any() == has_products
