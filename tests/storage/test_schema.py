"""Pins every stored key. Changing one requires a new format version and a migration."""

import dataclasses
import json

import numpy as np
import pytest
import safetensors.numpy

from phantom_jax.config.options import SETTINGS
from phantom_jax.config.settings import flatten_config
from phantom_jax.data.images.preprocessing import Preprocessing
from phantom_jax.data.table import Table
from phantom_jax.encoders.convnext import ConvNeXtConfig
from phantom_jax.encoders.mode import PrecisionPolicy
from phantom_jax.encoders.onnx_backbone import OnnxConfig
from phantom_jax.encoders.resnet import ResNetConfig
from phantom_jax.encoders.spec import EncoderSpec
from phantom_jax.encoders.vit import TransformerConfig
from phantom_jax.estimators.calibration import Calibration
from phantom_jax.estimators.drift import DriftReference
from phantom_jax.estimators.familiarity import ClassMeans
from phantom_jax.estimators.match_thresholds import MatchThresholds
from phantom_jax.estimators.probe_basis import ProbeBasis
from phantom_jax.estimators.typicality import Typicality
from phantom_jax.inference.model import Embeddings
from phantom_jax.inference.prediction_columns import PredictionColumns
from phantom_jax.models.network import Architecture
from phantom_jax.models.ual_head import Masking
from phantom_jax.models.whitening import Whitening
from phantom_jax.storage import schema
from phantom_jax.storage.out_of_fold import OutOfFoldOutputs
from phantom_jax.training.label_statistics import LabelStatistics
from phantom_jax.training.step import TrainState
from tests.helpers import FIXTURES, read_csv, read_results

RECORDS = {
    Calibration: (
        schema.CALIBRATION,
        (
            "temperature error_weights most_uncertainty least_probability most_atypicality "
            "most_novelty holds_back margin_weight median_margin"
        ),
    ),
    MatchThresholds: (schema.MATCH_THRESHOLDS, "level slope link grouping"),
    Typicality: (schema.TYPICALITY, "centre whitening"),
    ClassMeans: (schema.CLASS_MEANS, "directions offsets components mean scales exponent"),
    DriftReference: (schema.DRIFT_REFERENCE, "means mean_errors variance"),
    ProbeBasis: (schema.PROBE_BASIS, "centre axes"),
    Whitening: (schema.WHITENING, "centre axes"),
    Architecture: (
        schema.ARCHITECTURE,
        (
            "backbone head embedding_size dropout gaussian classifiers classes last_stride masking "
            "gated frozen"
        ),
    ),
    EncoderSpec: (
        schema.ENCODER,
        "name repository revision license mean std interpolation image_size",
    ),
    TransformerConfig: (
        schema.TRANSFORMER_CONFIG,
        (
            "width depth num_heads mlp_width patch_size grid_size pooling prefix_tokens "
            "num_prefix_positions activation epsilon use_layer_scale use_qkv_bias use_pre_norm "
            "use_pooled_norm antialias_positions"
        ),
    ),
    ConvNeXtConfig: (
        schema.CONVNEXT_CONFIG,
        (
            "depths widths patch_size epsilon final_epsilon use_layer_scale use_response_norm "
            "use_conv_mlp"
        ),
    ),
    ResNetConfig: (schema.RESNET_CONFIG, "depths expansion widths stem_width"),
    OnnxConfig: (
        schema.ONNX_CONFIG,
        "digest output_name width input_dtype is_channels_first batch_size fixed_size",
    ),
    Masking: (schema.MASKING, "keep masks"),
    Preprocessing: (
        schema.PREPROCESSING,
        "image_size resize interpolation value_range pages bands",
    ),
    TrainState: (schema.TRAIN_STATE, "step loss variables optimizer labels kept best_score"),
    LabelStatistics: (
        schema.LABEL_STATISTICS,
        "current belief visits recent rival recent_rival usual",
    ),
    Embeddings: (schema.EMBEDDINGS, "embeddings data_uncertainty model_uncertainty atypicality"),
    OutOfFoldOutputs: (schema.OUT_OF_FOLD, "logits familiarity"),
    Table: (schema.TABLE, "path label split domain camera group digest copies"),
    PredictionColumns: (
        schema.PREDICTION_COLUMNS,
        "prediction confidence uncertainty abstain prediction_set atypical unfamiliar variance",
    ),
    PrecisionPolicy: (schema.PRECISION_POLICY, "dtype portable attention"),
}
CONFIG_KEYS = (
    "seed task method data.path data.layout data.columns data.image_size data.resize "
    "data.interpolation data.value_range data.pages data.bands "
    "data.near_copies data.holdout_domain "
    "data.validation_fraction data.test_fraction data.label_noise data.trusted_path "
    "data.corrections augment.mirror augment.translate augment.padding augment.enlarge "
    "augment.zoom augment.color_jitter augment.grayscale augment.repaint augment.erase "
    "augment.erase_area augment.degrade mix.mixup mix.style mix.last_stage model.backbone "
    "model.pretrained model.tuning model.tuned_blocks model.last_stride model.masked "
    "model.head model.embedding_size model.dropout phantom.classifiers phantom.mining "
    "phantom.own_weight phantom.margin phantom.triplet_weight phantom.kl_weight dul.kl_weight "
    "phantom.normalize_triplet "
    "eac.weight ual.keep ual.masks ual.label_smoothing reid.images_per_identity "
    "reid.label_smoothing reid.triplet reid.margin train.epochs train.steps train.batch_size "
    "train.optimizer train.learning_rate train.head_learning_rate "
    "train.classifier_learning_rate train.weight_decay train.clip_norm train.schedule "
    "train.warmup train.warmup_steps train.warmup_from train.correct_labels train.weights "
    "train.precision train.checkpoint_every_steps abstain.target_error abstain.budget "
    "abstain.confidence abstain.set_coverage data.parent_run data.random_sample"
)
CLASSIFICATION_RESULT_KEYS = (
    "accuracy accuracy_interval answered answered_error answered_error_interval "
    "answered_interval atypical atypical_interval aurc aurc_interval balanced_accuracy "
    "balanced_accuracy_interval brier brier_interval calibration "
    "calibration.budget_alternative calibration.class_limits "
    "calibration.copies_of_training_images calibration.error calibration.images "
    "calibration.labels_to_certify calibration.lowest_target_error calibration.margin "
    "calibration.prediction_count calibration.review_certifies calibration.settings "
    "calibration.target_met calibration.temperature calibration.uncertainty classes ece "
    "ece_interval error_auroc error_auroc_interval estimated_label_noise flagged_labels "
    "guarantee images images_of_unknown_classes label_noise_is_rough nll nll_interval "
    "rankings scored_on set_coverage set_coverage_interval set_size set_size_interval steps "
    "suspects test_split_supplied train_loss tuning tuning.kept tuning.reason tuning.tried "
    "uncalibrated"
)
OPTIONAL_RESULT_KEYS = "encoder least_similar test_split"
REID_RESULT_KEYS = (
    "across_cameras closed_set cmc coverage duplicate_identities flagged_labels gallery map "
    "minp queries queries_without_match rank1 reranked steps suspects train_loss tuning "
    "tuning.kept tuning.reason tuning.tried"
)
RUNS = sorted(FIXTURES.glob("format_*/run"))
TENSOR_RECORDS = {
    "trust": Calibration,
    "matching": MatchThresholds,
    "typicality": Typicality,
    "class_means": ClassMeans,
    "drift": DriftReference,
    "params/probe": ProbeBasis,
    "params/whitening": Whitening,
}


def get_pinned_keys(record_type):
    return set(RECORDS[record_type][1].split())


def get_result_keys(run_directory):
    results = read_results(run_directory)
    sections = ("calibration", "tuning")
    return {*results, *(f"{name}.{key}" for name in sections for key in results.get(name, {}))}


@pytest.mark.parametrize("record_type", RECORDS)
def test_key_map_covers_every_field_with_its_pinned_key(record_type):
    key_map, expected_keys = RECORDS[record_type]
    if dataclasses.is_dataclass(record_type):
        fields = [field.name for field in dataclasses.fields(record_type)]
    else:
        fields = list(record_type._fields)
    if record_type is OutOfFoldOutputs:
        fields = fields[1:]  # Row indices are stored as content digests.
    if record_type is Architecture:
        fields[0] = "backbone"  # The encoder's name; `encoders` has the rest.
    if record_type is EncoderSpec:
        fields = [name for name in fields if name not in ("config", "members")]
    if record_type is OnnxConfig:
        fields = fields[:-1]  # The graph is a file.
    assert list(key_map) == fields
    assert list(key_map.values()) == expected_keys.split()


def test_config_keys_are_pinned():
    assert set(SETTINGS) == set(CONFIG_KEYS.split())


@pytest.mark.parametrize("run_directory", RUNS, ids=lambda path: path.parent.name)
def test_stored_runs_use_only_pinned_keys(run_directory):
    tensors = safetensors.numpy.load_file(run_directory / "model" / "model.safetensors")
    paths = [name.rpartition("/") for name in tensors.keys() - {"trust/confusion"}]  # Migrated.
    assert {"trust", "typicality"} <= {prefix for prefix, _, _ in paths}
    for prefix, _, key in paths:
        assert prefix not in TENSOR_RECORDS or key in get_pinned_keys(TENSOR_RECORDS[prefix])

    description = json.loads((run_directory / "model" / "model.json").read_text())
    assert set(description["architecture"]) <= get_pinned_keys(Architecture)
    normalization_keys = {"mean", "deviation"}
    assert set(description["preprocessing"]) - normalization_keys <= get_pinned_keys(Preprocessing)

    split_columns = set(read_csv(run_directory / "splits.csv")[0])
    assert split_columns - {"noisy_label"} <= get_pinned_keys(Table)
    prediction_columns = set(read_csv(run_directory / "predictions.csv")[0])
    assert prediction_columns - {"path", "label"} <= get_pinned_keys(PredictionColumns)

    config = json.loads((run_directory / "config.json").read_text())
    metadata_keys = {"format_version", "request", "trial", "reason", "encoders"}
    settings = flatten_config({key: config[key] for key in config.keys() - metadata_keys})
    assert set(settings) <= set(CONFIG_KEYS.split())
    pinned_keys = {*CLASSIFICATION_RESULT_KEYS.split(), *OPTIONAL_RESULT_KEYS.split()}
    assert get_result_keys(run_directory) <= pinned_keys


def test_stored_archives_use_only_pinned_keys():
    with np.load(FIXTURES / "format_2" / "run" / "out_of_fold.npz") as archive:
        assert set(archive) == {"digest", *get_pinned_keys(OutOfFoldOutputs)}
    with np.load(FIXTURES / "format_1" / "reid_embeddings.npz") as archive:
        assert set(archive) - {"reliability"} <= get_pinned_keys(Embeddings)


@pytest.mark.parametrize(
    ("checkpoint", "absent_keys"),
    [("format_1/run/checkpoints/24", {"kept"}), ("format_2/interrupted/checkpoints/12", set())],
)
def test_stored_checkpoint_uses_the_pinned_keys(checkpoint, absent_keys):
    metadata = json.loads((FIXTURES / checkpoint / "default" / "_METADATA").read_text())
    keys = [
        leaf["key_metadata"][0]["key"].split(":") for leaf in metadata["tree_metadata"].values()
    ]
    assert {parts[0] for parts in keys} == get_pinned_keys(TrainState) - absent_keys
    assert {parts[1] for parts in keys if parts[0] == "labels"} == get_pinned_keys(LabelStatistics)


@pytest.mark.slow
def test_new_runs_write_the_pinned_result_keys(finished_run, frozen_run, reid_run):
    assert get_result_keys(finished_run) >= set(CLASSIFICATION_RESULT_KEYS.split())
    assert get_result_keys(frozen_run.path) >= set(CLASSIFICATION_RESULT_KEYS.split())
    assert get_result_keys(reid_run) >= set(REID_RESULT_KEYS.split())
