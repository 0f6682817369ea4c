"""Calibration, abstention and label issues of trained classifiers."""

import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from scipy import special, stats
from sklearn.preprocessing import normalize

import phantom_jax
from phantom_jax.core.errors import UserError
from phantom_jax.core.files import write_csv
from tests.helpers import (
    SMALL_VIT_OVERRIDES,
    make_tiny_run_arguments,
    read_csv,
    read_results,
    run_cli,
    write_class_directories,
    write_fashion_images,
)
from tests.open_set_reference import get_lower_limit

pytestmark = pytest.mark.slow

NOISY_OVERRIDES = {"data.label_noise": 0.2, "data.validation_fraction": 0.3, "train.epochs": 4}
# Calibration rejects 1% of in-distribution images as atypical, and 4% as unfamiliar.
OUT_OF_DISTRIBUTION_RATE = 0.05


class NoisyRun(NamedTuple):
    data_directory: Path
    run_directory: Path


@pytest.fixture(scope="module")
def noisy_run(tmp_path_factory):
    """A ConvNet on three separable classes, with 20% of the labels flipped."""
    root = tmp_path_factory.mktemp("noisy")
    run = NoisyRun(write_class_directories(root / "data", count=150), root / "run")
    run_cli(*make_tiny_run_arguments(*run, NOISY_OVERRIDES))
    return run


@pytest.fixture(scope="module")
def new_images(tmp_path_factory):
    """160 images of the classes of `fashion_directory` that it does not contain."""
    return sorted(write_fashion_images(tmp_path_factory.mktemp("new"), 40, start=100).glob("*/*"))


def get_max_rejected_fraction(calibration_count, test_count):
    """The 99% quantile of the rejected fraction, if the limit is itself a sample quantile."""
    rank = OUT_OF_DISTRIBUTION_RATE * (calibration_count + 1)
    return stats.betabinom.ppf(0.99, test_count, rank, calibration_count + 1 - rank) / test_count


def assert_abstains_only_out_of_distribution(run_directory):
    results, rows = read_results(run_directory), read_csv(run_directory / "predictions.csv")
    predictions = phantom_jax.load(run_directory).predict([row["path"] for row in rows])
    assert list(map(str, predictions.abstain)) == [row["abstain"] for row in rows]
    np.testing.assert_array_equal(
        predictions.abstain, predictions.atypical | predictions.unfamiliar
    )
    fitting_count = results["calibration"]["images"] // 2
    assert 1 - results["answered"] <= get_max_rejected_fraction(fitting_count, len(rows))


def score_by_nearest_class_mean(run, *image_lists):
    """A reference familiarity: the highest cosine to the mean training feature of a class."""

    def encode(paths):
        images = [run.model.preprocessing.read(path) for path in paths]
        return run.model.compute_normalized_features(images)

    rows = [row for row in read_csv(run.path / "splits.csv") if row["split"] == "train"]
    features = encode(row["path"] for row in rows)
    labels = np.array([row["label"] for row in rows])
    class_means = normalize([features[labels == name].mean(0) for name in run.model.classes])
    return [(encode(paths) @ class_means.T).max(1) for paths in image_lists]


def train_without_held_out_splits(directory, images_per_class):
    overrides = SMALL_VIT_OVERRIDES | {"data.test_fraction": 0, "data.validation_fraction": 0}
    data_directory = write_fashion_images(directory / "data", images_per_class)
    return phantom_jax.train(data_directory, workdir=directory / "run", overrides=overrides)


def test_noise_estimate_approaches_the_flip_rate_of_the_validation_split(noisy_run):
    """The network is always right, so the flip rate of this split bounds the estimate above.

    Its confidences are all nearly equal, so a higher temperature explains some of the flipped
    labels almost equally well, and the estimate may be lower. `test_calibration_statistics` tests
    the accuracy of the estimate where it is identifiable.
    """
    rows = read_csv(noisy_run.run_directory / "splits.csv")
    is_flipped = [
        row["noisy_label"] != row["label"] for row in rows if row["split"] == "validation"
    ]
    estimate = read_results(noisy_run.run_directory)["estimated_label_noise"]
    assert 0.15 <= estimate <= np.mean(is_flipped) + 0.01


def test_flipped_labels_are_flagged_and_can_be_corrected(noisy_run, tmp_path):
    issues = read_csv(noisy_run.run_directory / "label_issues.csv")
    splits = read_csv(noisy_run.run_directory / "splits.csv")
    true_labels = {row["path"]: row["label"] for row in splits}
    assert sorted(row["path"] for row in issues) == sorted(true_labels)
    assert issues == sorted(issues, key=lambda row: -float(row["score"]))
    is_flagged = np.array([row["flagged"] == "True" for row in issues])
    is_flipped = np.array([row["label"] != true_labels[row["path"]] for row in issues])
    assert np.mean(is_flagged == is_flipped) > 0.96

    for row in issues:
        row["decision"] = "accept" if row["flagged"] == "True" else ""
    test_row = next(row for row in issues if row["split"] == "test")
    test_row["new_label"] = "red" if test_row["label"] == "blue" else "blue"
    write_csv(tmp_path / "fixes.csv", {name: [row[name] for row in issues] for name in test_row})
    overrides = NOISY_OVERRIDES | {"data.corrections": tmp_path / "fixes.csv"}
    run_cli(*make_tiny_run_arguments(noisy_run.data_directory, tmp_path / "run", overrides))
    results = read_results(tmp_path / "run")
    assert results["before_review"]["accuracy"] == 1 > results["accuracy"]
    splits = read_csv(tmp_path / "run" / "splits.csv")
    assert np.mean([row["noisy_label"] == true_labels[row["path"]] for row in splits]) > 0.96


def test_noisy_labels_estimate_the_target_and_trusted_labels_certify_it(
    noisy_run, tmp_path, capsys
):
    run = shutil.copytree(noisy_run.run_directory, tmp_path / "run")
    original_results = read_results(run)
    assert original_results["guarantee"] == "estimated"
    (run / "predictions.csv").write_text("my notes")
    # The target is below the label noise rate of 20%, and clear of this run's estimated error
    # bound of about 15%, which rounding could move to either side of a target.
    run_cli("calibrate", f"--workdir={run}", "--config.abstain.target_error=0.18")
    assert read_results(run)["answered"] > 0.8
    assert "18% among its answers is estimated, not certified" in capsys.readouterr().out
    assert (run / "predictions-edited.csv").read_text() == "my notes"

    paths = [Path(row["path"]) for row in read_csv(run / "to_verify.csv")]
    write_csv(tmp_path / "trusted.csv", {"path": paths, "label": [x.parent.name for x in paths]})
    run_cli("calibrate", f"--workdir={run}", f"--config.data.trusted_path={tmp_path}/trusted.csv")
    results = read_results(run)
    assert results["guarantee"] == "certified" and results["answered"] > 0.8
    assert results["calibration"]["settings"]["abstain.target_error"] == 0.18
    assert results["train_loss"] == original_results["train_loss"]
    assert_abstains_only_out_of_distribution(run)
    with pytest.raises(UserError, match=r"train\.epochs"):
        run_cli("calibrate", f"--workdir={run}", "--config.train.epochs=3")


def test_repeating_the_command_with_another_target_recalibrates(noisy_run, tmp_path):
    run = shutil.copytree(noisy_run.run_directory, tmp_path / "run")
    overrides = NOISY_OVERRIDES | {"abstain.target_error": 0.6}
    run_cli(*make_tiny_run_arguments(noisy_run.data_directory, run, overrides))
    assert read_results(run)["calibration"]["settings"]["abstain.target_error"] == 0.6
    assert_abstains_only_out_of_distribution(run)
    run_cli("calibrate", f"--workdir={run}", "--config.abstain.budget=0.5")
    results = read_results(run)
    # Both the threshold and the measured coverage are estimates from a sample.
    variance = 0.5 * 0.5 * (1 / results["images"] + 1 / results["calibration"]["images"])
    assert results["answered"] == pytest.approx(0.5, abs=3 * np.sqrt(variance))
    assert not list(run.glob("*-edited*"))


def test_noise_images_are_atypical_and_test_images_are_not(noisy_run):
    model = phantom_jax.load(noisy_run.run_directory)
    images = np.random.default_rng(0).integers(0, 256, (8, 16, 16, 3), np.uint8)
    predictions = model.predict(images)
    assert predictions.atypical.all() and predictions.abstain.all()
    assert read_results(noisy_run.run_directory)["atypical"] < 0.1
    logits = model.compute_raw_outputs(images).logits / model.calibration.temperature
    np.testing.assert_allclose(predictions.probabilities, special.softmax(logits, 1), rtol=1e-5)


def test_unknown_classes_are_rejected_and_predict_reports_it(
    frozen_run, new_images, tmp_path, capsys
):
    directory = write_fashion_images(tmp_path / "unknown", 40, class_names=["shirt", "ankle_boot"])
    unknown_images = sorted(directory.glob("*/*"))
    known, unknown = map(frozen_run.model.predict, (new_images, unknown_images))
    assert known.abstain.mean() < min(0.15, unknown.abstain.mean() / 2)
    assert unknown.unfamiliar.mean() > 2 * known.unfamiliar.mean()
    # Shirts and boots resemble dresses and sneakers, so the reference too rejects only about 20%.
    known_scores, unknown_scores = score_by_nearest_class_mean(
        frozen_run, new_images, unknown_images
    )
    reference_rate = np.mean(unknown_scores < np.quantile(known_scores, known.unfamiliar.mean()))
    assert unknown.unfamiliar.mean() >= get_lower_limit(reference_rate, len(unknown_images)) > 0
    assert (unknown.uncertainty > 1 - unknown.confidence)[unknown.unfamiliar].all()
    flags = f"--model={frozen_run.path}", f"--input={directory}", f"--output={tmp_path}/a.csv"
    run_cli("predict", *flags)
    output = capsys.readouterr().out
    assert f"on {unknown.abstain.sum()}: " in output and "like none of the classes" in output


def test_validation_duplicates_of_training_images_are_excluded(fashion_directory, tmp_path, capsys):
    shutil.copytree(fashion_directory, tmp_path / "data" / "train")
    write_fashion_images(tmp_path / "data" / "val", 10, start=55)
    overrides = SMALL_VIT_OVERRIDES | {"data.test_fraction": 0}
    run = phantom_jax.train(
        tmp_path / "data", workdir=tmp_path / "run", overrides=overrides, verbose=True
    )
    assert run.results["calibration"]["images"] == 20
    assert run.results["calibration"]["copies_of_training_images"] == 20
    assert "20 held-out images" in capsys.readouterr().out


def test_one_label_per_class_reports_no_evidence_and_abstains(tmp_path, new_images):
    run = train_without_held_out_splits(tmp_path, 1)
    calibration = run.results["calibration"]
    assert calibration["prediction_count"] == 0 and not calibration["target_met"]
    assert calibration["class_limits"] == [] and calibration["budget_alternative"] is None
    predictions = run.model.predict(new_images[::4])
    assert predictions.abstain.all() and predictions.prediction_sets.all()


def test_out_of_fold_predictions_calibrate_without_a_validation_split(tmp_path, new_images):
    run = train_without_held_out_splits(tmp_path, 20)
    assert run.results["calibration"]["prediction_count"] == 20 * len(run.model.classes)
    predictions = run.model.predict(new_images[::2])
    assert predictions.abstain.mean() < 0.5
    assert predictions.prediction_sets.sum(1).mean() < 2
