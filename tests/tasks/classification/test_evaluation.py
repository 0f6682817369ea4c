"""Per-class scores, row selection and leakage detection."""

import numpy as np
import pytest
from PIL import Image
from scipy import spatial, stats
from sklearn import metrics

import phantom_jax
from phantom_jax.data.dataset import Dataset
from phantom_jax.data.table import Table
from phantom_jax.storage.out_of_fold import OutOfFoldOutputs
from phantom_jax.tasks.classification.leakage import describe_leakage, find_repeats
from phantom_jax.tasks.classification.per_class import score_classes
from phantom_jax.tasks.classification.row_selection import select_scored_rows
from phantom_jax.tasks.intervals import score_rate
from phantom_jax.tasks.registry import get_task
from tests.helpers import SMALL_VIT_OVERRIDES, write_fashion_images


def test_class_scores_match_scikit_learn():
    rng = np.random.default_rng(0)
    predicted, targets = rng.integers(0, 3, (2, 200))
    abstain = rng.random(200) < 0.3
    scores = score_classes(predicted, targets, abstain, np.arange(200), list("abcd"))
    *rows, absent = scores.values()
    precision, recall, _, support = metrics.precision_recall_fscore_support(targets, predicted)
    answered = metrics.confusion_matrix(targets[~abstain], predicted[~abstain])
    expected = {
        "images": support,
        "precision": precision,
        "recall": recall,
        "answered": answered.sum(1) / support,
        "answered_error": 1 - answered.diagonal() / answered.sum(1),
    }
    for name, values in expected.items():
        np.testing.assert_allclose([row[name] for row in rows], values)
    interval = stats.binomtest(round(recall[0] * support[0]), support[0]).proportion_ci()
    assert rows[0]["recall_interval"] == pytest.approx(list(interval))
    assert absent["images"] == 0 and absent["recall"] is absent["precision"] is None


def test_row_selection_pools_splits_and_omits_single_label_classes():
    labels, digests = list("aaabbcab"), list("00123456")
    splits = ["train"] * 6 + ["validation", "test"]
    table = Table.from_paths(list("stuvwxyz"), label=labels, split=splits, digest=digests)
    targets = np.unique(labels, return_inverse=True)[1]
    dataset = Dataset(get_task("classification"), table, None, list("abc"), targets, {})
    stored_rows = np.array([0, 2, 3, 4, 5])
    stored = OutOfFoldOutputs(stored_rows, np.eye(8)[stored_rows], np.zeros(5))

    rows, out_of_fold = select_scored_rows(dataset, stored, False, False)
    assert rows.tolist() == [0, 1, 2, 3, 4, 6, 7]
    assert out_of_fold.logits.argmax(1).tolist() == [0, 0, 2, 3, 4]
    assert 6 not in select_scored_rows(dataset, stored, False, True).rows
    assert select_scored_rows(dataset, stored, True, False).rows.tolist() == [7]


@pytest.mark.parametrize("dimension", [4, 16, 64])
@pytest.mark.parametrize("images_per_object", [1, 6])
def test_leakage_warning_needs_repeated_objects(dimension, images_per_object):
    rng = np.random.default_rng(0)
    objects = rng.normal(size=(600 // images_per_object, dimension))
    features = rng.permutation(objects.repeat(images_per_object, 0))
    features += 0.05 * rng.normal(size=features.shape)
    distances, _ = spatial.KDTree(features[150:]).query(features[:150], 40)
    indices, is_repeat = find_repeats(distances)
    warning = describe_leakage({"repeats": score_rate("rate", is_repeat, indices)})
    assert bool(warning) == (images_per_object > 1)


def test_low_accuracy_on_unusual_images_gives_no_leakage_warning():
    results = {"accuracy": 0.9, "least_similar": {"accuracy": 0.6, "images": 125}}
    assert not describe_leakage(results)


@pytest.mark.slow
def test_summary_warns_when_leakage_inflates_accuracy(tmp_path, capsys):
    """The labels are arbitrary, so only variants of a training image can be classified."""
    for index, path in enumerate(sorted(write_fashion_images(tmp_path / "a", 30).glob("*/*"))):
        class_directory = tmp_path / "data" / str(index % 5)
        class_directory.mkdir(parents=True, exist_ok=True)
        for variant in range(7 if index % 3 == 0 else 1):
            pixels = np.uint8(np.asarray(Image.open(path)) * (1 - variant / 100))
            Image.fromarray(pixels).save(class_directory / f"{index}-{variant}.png")
    overrides = SMALL_VIT_OVERRIDES | {"data.test_fraction": 0.4, "data.near_copies": False}
    results = phantom_jax.train(
        tmp_path / "data", workdir=tmp_path / "run", overrides=overrides, verbose=True
    ).results
    assert results["least_similar"]["accuracy"] < results["accuracy"] - 0.1
    assert "leakage inflates the accuracy" in capsys.readouterr().out
