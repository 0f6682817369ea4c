import numpy as np
import pytest

import phantom_jax
from phantom_jax.core.errors import UserError
from tests.estimators.helpers import flip_labels, sample_clusters


@pytest.mark.slow
def test_flipped_labels_are_found_from_arrays():
    features, true_labels = sample_clusters([100] * 5, 0.25)
    class_names = np.array(list("edcba"))
    issues = phantom_jax.find_label_issues(
        features, given_labels := class_names[flip_labels(true_labels, 0.2)]
    )
    is_flipped = given_labels != class_names[true_labels]
    assert np.mean(issues.flagged == is_flipped) > 0.97
    assert issues.score.mean() == pytest.approx(is_flipped.mean(), abs=0.02)
    assert np.mean(issues.suggested[is_flipped] == class_names[true_labels][is_flipped]) > 0.95


@pytest.mark.slow
def test_classes_that_differ_only_in_norm_are_separated():
    rng, true_labels = np.random.default_rng(0), np.arange(300) % 3
    features = 50 + 6 * true_labels[:, None] + rng.normal(size=(300, 2))
    given_labels = flip_labels(true_labels, 0.1)
    assert (
        np.mean(
            phantom_jax.find_label_issues(features, given_labels).flagged
            == (given_labels != true_labels)
        )
        > 0.98
    )


@pytest.mark.parametrize("seed", range(12))
def test_tiny_inputs_give_scores_between_zero_and_one(seed):
    rng = np.random.default_rng(seed)
    row_count, dimension_count = rng.integers(2, 12), rng.choice([1, 3, 80])
    labels = np.r_[0, 1, rng.integers(4, size=row_count - 2)]
    issues = phantom_jax.find_label_issues(rng.normal(size=(row_count, dimension_count)), labels)
    assert ((issues.score >= 0) & (issues.score <= 1)).all() and set(issues.suggested) <= {*labels}


@pytest.mark.parametrize(
    ("features", "labels", "message"),
    [
        (np.eye(3), [0, 1], r"labels has shape \(2,\)"),
        (np.eye(3) * np.nan, [0, 1, 1], "features contains NaN or infinity in 3 rows"),
        (np.eye(3), ["a", None, "b"], r"labels contains None .* \(first index: 1\)"),
        (np.eye(3), [1, 1, 1], "labels has 1 distinct values"),
    ],
)
def test_invalid_arrays_raise_an_error_that_names_the_argument(features, labels, message):
    with pytest.raises(UserError, match=message):
        phantom_jax.find_label_issues(features, labels)
