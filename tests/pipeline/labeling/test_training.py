import shutil
from pathlib import Path

import numpy as np
import pytest

import phantom_jax
from phantom_jax.core.errors import UserError
from phantom_jax.data.sources.readers import read_labeled_images
from phantom_jax.data.table import ReadOptions
from phantom_jax.storage.run_directory import RunDirectory
from tests.helpers import (
    FASHION_CLASSES,
    SMALL_VIT_OVERRIDES,
    read_csv,
    run_cli,
    write_fashion_images,
)

pytestmark = pytest.mark.slow

FAST_OVERRIDES = {"data.near_copies": False, "model.tuning": "frozen"}
OVERRIDES = SMALL_VIT_OVERRIDES | FAST_OVERRIDES


def get_class(path):
    return Path(path).parent.name


def test_train_scores_the_random_sample_and_labels_the_rest(
    fashion_directory, tmp_path, encoded_image_counts
):
    learner = phantom_jax.ActiveLearner(fashion_directory, tmp_path, overrides=OVERRIDES)
    with pytest.raises(UserError, match="two classes, got none"):
        learner.train()
    for _ in range(3):
        learner.add_labels({path: get_class(path) for path in learner.select_batch(20)})
    encoded_image_counts.clear()
    run = learner.train()
    assert sum(encoded_image_counts) == 0
    assert run.results["images"] == learner.get_status().random_count < 20
    rows = read_csv(learner.labels_table)
    assert {x["path"]: x["label"] for x in rows if x["source"] == "user"} == learner.labels
    assert {x["label"] for x in rows if x["source"] == "abstained"} <= {""}
    answered = [x for x in rows if x["source"] == "model-labelled"]
    assert len(rows) == 240
    assert len(answered) > 90
    assert np.mean([x["label"] != get_class(x["path"]) for x in answered]) <= 0.05
    assert learner.train().path == run.path
    for source in (learner.labels_table, run.path):
        reopened = phantom_jax.ActiveLearner(source, tmp_path / source.stem, overrides=OVERRIDES)
        assert (reopened.labels, len(reopened.paths)) == (learner.labels, 240)
    table = read_labeled_images(learner.labels_table, ReadOptions()).table
    assert {x: y for x, y in zip(table.path, table.label, strict=True) if y} == learner.labels


def test_new_data_keeps_the_test_split_and_encodes_only_new_images(
    fashion_directory, tmp_path, encoded_image_counts
):
    old_images = shutil.copytree(fashion_directory, tmp_path / "old")
    overrides = OVERRIDES | {"data.test_fraction": 0.2}
    old_run = phantom_jax.train(old_images, workdir=tmp_path / "first", overrides=overrides)
    new_images = write_fashion_images(tmp_path / "new", 8, 70, (*FASHION_CLASSES, "coat"))
    predictions = tmp_path / "predictions.csv"
    run_cli(
        "predict", f"--model={old_run.path}", f"--input={new_images}", f"--output={predictions}"
    )
    abstained = {x["path"] for x in read_csv(predictions) if x["abstain"] == "True"}
    encoded_image_counts.clear()

    learner = phantom_jax.ActiveLearner(
        [old_run.path, predictions], tmp_path / "labeling", overrides=FAST_OVERRIDES
    )
    assert set(learner.select_batch(len(abstained))) == abstained != set()
    learner.add_labels({path: get_class(path) for path in learner.select_batch(40)})
    # Another seed would draw another test split, if it were not inherited.
    sources, overrides = [old_run.path, new_images], FAST_OVERRIDES | {"seed": 1}
    runs = learner.train(), phantom_jax.train(sources, workdir=tmp_path / "x", overrides=overrides)
    assert sum(encoded_image_counts) <= 40

    def get_test_paths(run):
        splits = RunDirectory(run.path).read_splits()
        return set(splits.path[splits.split == "test"])

    for run in runs:
        assert get_test_paths(run) == get_test_paths(old_run) != set()
        assert "coat" in run.model.classes
        assert "on the same 240 images" in run.results["comparison"]["compared"]
        assert "on 40 added images" in run.results["comparison"]["added"]
