"""Resolves the options whose value is `auto`, and relative paths."""

from typing import Any

from phantom_jax.config.options import ModelOptions, Options
from phantom_jax.config.request import Request
from phantom_jax.core.errors import UserError
from phantom_jax.data.dataset import Dataset
from phantom_jax.data.joined_sources import resolve_sources
from phantom_jax.data.sources.readers import resolve_source_path
from phantom_jax.data.splits.assignment import DEFAULT_FRACTION
from phantom_jax.data.table import TEST, VALIDATION
from phantom_jax.encoders.spec import get_encoder_spec
from phantom_jax.ops.backend import get_backend_policy
from phantom_jax.tasks.base import TrainingDefaults
from phantom_jax.tasks.registry import get_task
from phantom_jax.training import distributed
from phantom_jax.training.initial_weights import InitialWeights

_FRACTION_KEYS = {VALIDATION: "data.validation_fraction", TEST: "data.test_fraction"}


def resolve_data_paths(config: Options) -> Options:
    """Makes the `data` paths independent of the working directory. `data.path` must be set."""
    paths = {
        "data.trusted_path": config.data.trusted_path,
        "data.corrections": config.data.corrections,
        "data.parent_run": config.data.parent_run,
        "data.random_sample": config.data.random_sample,
    }
    paths = {key: path and resolve_source_path(path) for key, path in paths.items()}
    return config.override(paths | {"data.path": resolve_sources(config.data.path)})


def resolve_image_size(request: Request, initial_weights: InitialWeights) -> Request:
    """Gives `classify` its encoder's input size. Other configs, and the user, set their own."""
    if request.base != "classify" or "data.image_size" in request.explicit_keys:
        return request
    size = get_encoder_spec(initial_weights.backbone).training_image_size
    return request._replace(config=request.config.override({"data.image_size": size}))


def resolve_model_config(config: Options, initial_weights: InitialWeights) -> Options:
    """Resolves the options that depend on the initial weights and not on the data.

    `model.tuning=auto` becomes `full` unless frozen features are usable. Those of random weights
    are uninformative, and an earlier run's weights may have been trained on the same labels.

    Args:
        config: The requested options.
        initial_weights: The weights that `model.pretrained` names.

    Returns:
        Options with `model.backbone` and `model.pretrained` resolved.
    """
    task, tuning = get_task(config.task), config.model.tuning
    if not get_encoder_spec(initial_weights.backbone).is_trainable:
        tuning = "frozen"
    if tuning == "frozen" and not initial_weights.variables:
        raise UserError(
            "model.tuning='frozen' requires pretrained weights, got model.pretrained='none'. "
            "Set model.tuning=full, or set model.pretrained to a checkpoint."
        )
    is_pretrained = initial_weights.variables and not initial_weights.is_trained
    can_freeze = is_pretrained and task.supports_frozen(config)
    if tuning == "auto" and (not can_freeze or distributed.is_multi_process()):
        tuning = "full"
    # Without out-of-fold predictions, or to select the best weights, held-out splits are required.
    if tuning == "full" or not task.supports_cross_validation or config.train.weights == "best":
        config = _replace_auto(config, dict.fromkeys(_FRACTION_KEYS.values(), DEFAULT_FRACTION))
    backbone, source = initial_weights.backbone, initial_weights.source
    return config.override(
        {"model.backbone": backbone, "model.pretrained": source, "model.tuning": tuning}
    )


def resolve_auto_config(config: Options, dataset: Dataset) -> Options:
    """Resolves the options that depend on the data or on the device.

    Args:
        config: Options after `resolve_model_config`.
        dataset: The decoded and split data.

    Returns:
        Options in which only `model.tuning` may still be `auto`. In that case the other values
        are those of the frozen model.
    """
    task, model, preprocessing = get_task(config.task), config.model, dataset.images.preprocessing
    defaults = task.get_training_defaults(preprocessing.image_size)
    has_domain_shift = model.tuning == "full" and len(set(dataset.table.domain) - {""}) > 1
    encoder = get_encoder_spec(model.backbone)
    tunes_transformer = model.tuning == "full" and encoder.is_transformer
    is_frozen_transformer = model.tuning != "full" and encoder.is_transformer
    optimizer = config.train.optimizer.replace("auto", "adamw" if tunes_transformer else "adam")
    head = task.select_head(config) if model.head == "auto" else model.head
    values = {
        "model.head": head,
        "model.tuned_blocks": 0,
        "train.optimizer": optimizer,
        "train.learning_rate": _select_learning_rate(model, defaults),
        "train.classifier_learning_rate": 1e-3 if tunes_transformer and head == "linear" else 4e-3,
        "train.weight_decay": 0.05 if optimizer == "adamw" else defaults.weight_decay,
        "train.clip_norm": 1.0 if tunes_transformer else 0.0,
        "train.precision": get_backend_policy().select_precision(
            is_frozen_transformer and head != "whitened"
        ),
        "augment.mirror": defaults.mirror,
        # Within a single domain, color and texture may be what distinguishes the classes.
        "augment.zoom": 0.2 if has_domain_shift else 0.0,
        "augment.repaint": 0.5 if has_domain_shift else 0.0,
        "mix.style": "dsu" if has_domain_shift else "none",
    }
    for split, key in _FRACTION_KEYS.items():
        values[key] = DEFAULT_FRACTION if split in dataset.table.split else 0.0
    value_range = preprocessing.value_range
    return _replace_auto(config, values).override(
        {
            "data.image_size": preprocessing.image_size,
            "data.value_range": "{!r},{!r}".format(*value_range) if value_range else "none",
            "data.interpolation": preprocessing.interpolation,
        }
    )


def _replace_auto(config: Options, values: dict[str, Any]) -> Options:
    """Applies the `values` whose keys are `auto` in `config`."""
    current = config.to_flat_dict()
    return config.override({key: value for key, value in values.items() if current[key] == "auto"})


def _select_learning_rate(model: ModelOptions, defaults: TrainingDefaults) -> float:
    if not get_encoder_spec(model.backbone).is_transformer:
        return 3e-3 if model.pretrained == "none" else defaults.convnet_learning_rate
    if model.pretrained == "none":
        return 3e-4
    return defaults.transformer_learning_rate if model.tuned_blocks in (0, "auto") else 1e-4
