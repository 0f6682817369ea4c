"""Runs on the frozen features of the published DINOv2, and the choice of `model.tuning=auto`."""

import json
import signal

import numpy as np
import pytest
import safetensors.numpy
from sklearn import linear_model, model_selection, neighbors, preprocessing

import phantom_jax
from phantom_jax.core.errors import TrainingInterrupted, UserError
from phantom_jax.data.images.collection import ImageCollection
from phantom_jax.encoders.pretrained import convert_to_timm
from phantom_jax.ops.backend import override_backend_policy
from phantom_jax.pipeline.auto_config import resolve_auto_config, resolve_model_config
from phantom_jax.pipeline.fitting import fit_frozen
from phantom_jax.pipeline.stages import load_dataset
from phantom_jax.tasks import fine_tuning
from phantom_jax.training import devices
from phantom_jax.training.initial_weights import load_initial_weights
from phantom_jax.training.trainer import Trainer
from tests.encoders.helpers import write_checkpoint
from tests.helpers import (
    ROOT,
    SMALL_VIT_OVERRIDES,
    read_csv,
    read_weight_bytes,
    run_cli,
    write_fashion_images,
)
from tests.training.helpers import make_options, make_trainer

pytestmark = pytest.mark.slow

DINOV2_REPOSITORY = "timm/vit_small_patch14_dinov2.lvd142m"


def train(data, workdir, overrides=()):
    return phantom_jax.train(data, workdir=workdir, overrides=SMALL_VIT_OVERRIDES | dict(overrides))


def read_config(run):
    return json.loads((run.path / "config.json").read_text())


def compute_accuracy(model, directory):
    paths = sorted(directory.glob("*/*"))
    return np.mean(np.array(model.predict(paths).labels) == [path.parent.name for path in paths])


def extract_features(model, directory):
    """Returns the L2-normalized backbone features and the labels of the images in `directory`."""
    paths = sorted(directory.glob("*/*"))
    images = ImageCollection.from_paths(list(map(str, paths)), model.preprocessing)
    features = preprocessing.normalize(model.extract_features(images)["pooled"])
    return features, [path.parent.name for path in paths]


def score_reference(model, train_directory, held_out_directory, estimator=None):
    """Returns the test accuracy of a scikit-learn classifier on the features of `model`."""
    estimator = estimator or linear_model.RidgeClassifierCV()
    estimator.fit(*extract_features(model, train_directory))
    return estimator.score(*extract_features(model, held_out_directory))


def compute_margin(rate, sample_count):
    """Returns three binomial standard errors, Agresti-Coull adjusted for rates near 0 or 1."""
    adjusted_rate = (rate * sample_count + 2) / (sample_count + 4)
    return 3 * np.sqrt(adjusted_rate * (1 - adjusted_rate) / (sample_count + 4))


@pytest.fixture(scope="module")
def cross_validated_accuracy(frozen_run, fashion_directory):
    features, labels = extract_features(frozen_run.model, fashion_directory)
    return model_selection.cross_val_score(
        linear_model.RidgeClassifierCV(), features, labels
    ).mean()


@pytest.fixture(scope="module")
def held_out_directory(tmp_path_factory):
    """160 images that are not in `fashion_directory`."""
    return write_fashion_images(tmp_path_factory.mktemp("test"), 40, start=100)


def test_default_run_stays_frozen_and_stores_its_reason_and_resolved_config(
    frozen_run, fashion_directory, held_out_directory
):
    config, tuning = read_config(frozen_run), frozen_run.results["tuning"]
    assert tuning["kept"] == config["model"]["tuning"] == "frozen"
    assert "gain" in tuning["reason"]
    assert config["model"]["pretrained"] == DINOV2_REPOSITORY
    assert config["data"]["image_size"] == [56, 56]
    assert '"auto"' not in json.dumps(config | {"request": None})
    assert {row["split"] for row in read_csv(frozen_run.path / "splits.csv")} == {"train"}
    expected = score_reference(frozen_run.model, fashion_directory, held_out_directory)
    accuracy = compute_accuracy(frozen_run.model, held_out_directory)
    assert accuracy > expected - compute_margin(expected, 160)


def test_summary_names_the_license_of_the_weights(frozen_run, fashion_directory, capsys):
    arguments = f"--workdir={frozen_run.path}", f"--config.data.path={fashion_directory}"
    flags = (f"--config.{key}={value}" for key, value in SMALL_VIT_OVERRIDES.items())
    run_cli("--config=classify", *arguments, *flags)
    assert "Apache-2.0" in capsys.readouterr().out


@pytest.mark.filterwarnings("ignore::RuntimeWarning:sklearn")  # The variance of a single row.
@pytest.mark.parametrize("class_size", [1, 3])
def test_few_shot_run_trains_on_all_images_and_matches_nearest_centroid(
    class_size, held_out_directory, tmp_path
):
    data = write_fashion_images(tmp_path / "data", class_size)
    run = train(data, tmp_path / "run")
    assert {row["split"] for row in read_csv(run.path / "splits.csv")} == {"train"}
    expected = score_reference(run.model, data, held_out_directory, neighbors.NearestCentroid())
    assert compute_accuracy(run.model, held_out_directory) > expected - compute_margin(
        expected, 160
    )
    assert run.results["estimated_label_noise"] < 0.1
    assert not run.results["flagged_labels"]
    (run.path / "results.json").unlink()
    assert train(data, run.path).results == run.results


def test_default_run_with_label_noise_matches_ridge_on_clean_labels(tmp_path):
    names = sorted(np.load(ROOT / "phantom_jax/data/samples/fashion_mnist.npz")["classes"])
    directories = (
        write_fashion_images(tmp_path / "data" / "train", 100, class_names=names),
        write_fashion_images(tmp_path / "data" / "test", 80, start=100, class_names=names),
    )
    overrides = {"data.label_noise": 0.3, "model.tuning": "frozen", "abstain.target_error": 0.1}
    run = train(tmp_path / "data", tmp_path / "run", overrides)
    results, expected = run.results, score_reference(run.model, *directories)
    assert results["images"] == 800
    assert results["accuracy"] > expected - compute_margin(expected, 800)
    # The ECE sums the sampling errors of its bins, of which about four hold most predictions.
    assert results["ece"] < compute_margin(expected, 800 / 4)
    assert results["answered"] > 0.5
    assert results["answered_error"] < 0.1 + compute_margin(0.1, 800 * results["answered"])
    assert results["estimated_label_noise"] == pytest.approx(0.3, abs=compute_margin(0.3, 1000))


def test_images_are_encoded_once_even_after_labels_change(
    encoded_image_counts, held_out_directory, tmp_path
):
    data = write_fashion_images(tmp_path / "data", 50, start=200)
    train(data, tmp_path / "clean")
    assert sum(encoded_image_counts) == 200
    (data / "bag" / "200.png").rename(data / "dress" / "moved.png")
    run = train(data, tmp_path / "noisy", {"data.label_noise": 0.3})
    run_cli("calibrate", f"--workdir={run.path}")
    run_cli("evaluate", f"--workdir={run.path}")
    assert sum(encoded_image_counts) == 200
    assert compute_accuracy(run.model, held_out_directory) > 0.9
    true_labels = {row["path"]: row["label"] for row in read_csv(run.path / "splits.csv")}
    is_flipped = [row["label"] != true_labels[row["path"]] for row in run.label_issues]
    flag_accuracy = np.mean(np.equal(is_flipped, [row["flagged"] for row in run.label_issues]))
    assert flag_accuracy > 0.9


def test_corrupt_feature_cache_is_rebuilt(frozen_run, fashion_directory, tmp_path):
    cache_path = frozen_run.model.feature_store.path
    cache_path.write_bytes(cache_path.read_bytes()[:5000])
    run = train(fashion_directory, tmp_path)
    assert run.results["nll"] == pytest.approx(frozen_run.results["nll"], abs=1e-3)


@pytest.mark.parametrize("method", ["dul", "rul", "eac", "scn", "ual"])
def test_method_learns_on_cached_features(
    method, cross_validated_accuracy, fashion_directory, encoded_image_counts
):
    """Uses the default number of epochs: at 8, the masked layers of `ual` have not converged."""
    overrides = {"method": method, "model.tuning": "frozen", "data.path": fashion_directory}
    config = make_options(SMALL_VIT_OVERRIDES | overrides | {"data.near_copies": False})
    weights = load_initial_weights(config.model)
    config = resolve_model_config(config, weights)
    dataset = load_dataset(config)
    fit_result = fit_frozen(resolve_auto_config(config, dataset), dataset, weights, None)
    rows, logits = fit_result.sample_out_of_fold_logits()
    min_accuracy = cross_validated_accuracy - compute_margin(cross_validated_accuracy, 240)
    assert np.mean(logits.argmax(1) == dataset.targets[rows]) > min_accuracy
    assert not sum(encoded_image_counts)


def test_run_with_trained_heads_is_scored_and_flagged_out_of_fold(
    cross_validated_accuracy, fashion_directory, encoded_image_counts, tmp_path
):
    run = train(fashion_directory, tmp_path, {"method": "phantom", "model.tuning": "frozen"})
    min_accuracy = cross_validated_accuracy - compute_margin(cross_validated_accuracy, 240)
    agreement = np.mean([row["suggested"] == row["label"] for row in run.label_issues])
    assert run.results["accuracy"] > min_accuracy
    assert agreement > min_accuracy
    assert not sum(encoded_image_counts)


@pytest.mark.unoptimized
def test_tuned_blocks_updates_only_the_last_transformer_blocks(fashion_directory, tmp_path):
    backbone = write_checkpoint("timm_dinov2_registers", tmp_path)  # It has two blocks.
    overrides = {"model.backbone": backbone, "model.pretrained": "auto", "model.tuning": "full"}
    overrides |= {"model.tuned_blocks": 1, "model.head": "pool", "mix.style": "mixstyle"}
    overrides |= {"data.path": fashion_directory, "train.precision": "bfloat16"}
    # Compiling the augmentations would take longer than the rest of the step.
    overrides |= dict.fromkeys(("augment.degrade", "augment.erase", "augment.translate"), 0)
    trainer = make_trainer(overrides)
    assert (trainer.config.train.optimizer, trainer.config.train.clip_norm) == ("adamw", 1)
    initial_state = trainer.init_state()
    state, _ = trainer.train_step(devices.replicate(initial_state), trainer.get_batch(0))
    before = convert_to_timm(initial_state.variables)
    after = convert_to_timm(devices.to_host(state.variables))
    updated = {name for name in before if (before[name] != after[name]).any()}
    assert updated == {name for name in before if name.startswith(("blocks.1.", "norm."))}


def test_pretrained_source_determines_backbone_and_tuning(frozen_run, finished_run):
    def resolve_model(overrides):
        config = make_options(overrides)
        model = resolve_model_config(config, load_initial_weights(config.model)).model
        return model.backbone, model.pretrained, model.tuning

    frozen, trained = str(frozen_run.path), str(finished_run)
    assert resolve_model({"model.pretrained": frozen}) == ("dinov2_small", frozen, "auto")
    assert resolve_model({"model.pretrained": trained}) == ("convnet", trained, "full")
    repository = "timm/resnet18.a1_in1k"
    assert resolve_model({"model.pretrained": repository}) == ("resnet18", repository, "auto")
    assert resolve_model({"model.backbone": "convnet"}) == ("convnet", "none", "full")
    assert resolve_model({"model.pretrained": "none"}) == ("resnet18", "none", "full")
    with pytest.raises(UserError, match="requires pretrained weights"):
        resolve_model({"model.pretrained": "none", "model.tuning": "frozen"})


def test_frozen_run_starts_from_an_earlier_run(frozen_run, fashion_directory, tmp_path):
    run = train(fashion_directory, tmp_path, {"model.pretrained": frozen_run.path})
    assert run.results["nll"] == pytest.approx(frozen_run.results["nll"], abs=1e-3)


@pytest.fixture
def trial_overrides(finished_run, tmp_path, monkeypatch):
    """Overrides with which the frozen features are all zero, so that `auto` tries fine-tuning."""
    monkeypatch.setattr(fine_tuning, "MIN_VALIDATION_ERRORS", 0)
    tensors = convert_to_timm(phantom_jax.load(finished_run).variables)
    tensors["bn4.running_mean"] = tensors["bn4.running_mean"] + 1e4
    safetensors.numpy.save_file(tensors, tmp_path / "weights.safetensors")
    return {
        "model.backbone": "auto",
        "model.pretrained": tmp_path / "weights.safetensors",
        "data.image_size": (16, 16),
        "data.validation_fraction": 0.1,
        "data.test_fraction": 0.1,
        "train.epochs": 8,
        "train.learning_rate": 3e-3,
    }


def test_auto_keeps_a_better_fine_tuned_model_and_resumes_its_trial(
    trial_overrides, fashion_directory, tmp_path, monkeypatch
):
    run = train(fashion_directory, tmp_path / "uninterrupted", trial_overrides)
    assert run.results["tuning"]["kept"] == read_config(run)["model"]["tuning"] == "full"
    assert "a clear lead" in run.results["tuning"]["reason"]
    train_step = Trainer.train_step

    def interrupt(trainer, state, batch):
        if state.step[0] == 5:
            signal.raise_signal(signal.SIGINT)
        return train_step(trainer, state, batch)

    with monkeypatch.context() as patch, pytest.raises(TrainingInterrupted):
        patch.setattr(Trainer, "train_step", interrupt)
        train(fashion_directory, tmp_path / "resumed", trial_overrides)
    # The stored trial is used even if a later release would plan none.
    with override_backend_policy(fine_tuning_budget=0):
        resumed_run = train(fashion_directory, tmp_path / "resumed", trial_overrides)
        assert read_weight_bytes(resumed_run.path) == read_weight_bytes(run.path)
        (run.path / "results.json").unlink()
        assert train(fashion_directory, run.path, trial_overrides).results == run.results


def test_auto_discards_a_fine_tuned_model_that_is_not_better(
    trial_overrides, fashion_directory, tmp_path, monkeypatch
):
    """Shares the compiled programs of the previous test, and scores every prediction as wrong."""
    monkeypatch.setattr(
        "phantom_jax.tasks.classification.fine_tuning._score_validation_images",
        lambda _: np.zeros(24),
    )
    run = train(fashion_directory, tmp_path / "run", trial_overrides)
    assert run.results["tuning"]["kept"] == "frozen"
    assert run.model.architecture.frozen
    assert "no clear lead" in run.results["tuning"]["reason"]
    assert not (run.path / "checkpoints").exists()


@pytest.mark.parametrize(("gains", "losses", "expected"), [(5, 3, False), (9, 3, True)])
def test_fine_tuning_must_lead_by_more_than_chance(gains, losses, expected):
    tuned = np.float64([1] * gains + [0] * losses + [1] * 50)
    frozen = np.float64([0] * gains + [1] * losses + [1] * 50)
    assert fine_tuning.compare_paired_scores(frozen, tuned, "")[0] == expected
