"""Builds trainers without a run directory."""

from phantom_jax.config.request import make_request
from phantom_jax.pipeline.auto_config import resolve_auto_config, resolve_model_config
from phantom_jax.pipeline.stages import load_dataset
from phantom_jax.training.initial_weights import load_initial_weights
from phantom_jax.training.trainer import Trainer
from tests.helpers import TINY_OVERRIDES

ZERO_LEARNING_RATES = {f"train.{prefix}learning_rate": 0 for prefix in ("", "head_", "classifier_")}


def make_options(overrides):
    """Returns the options of the `classify` config with `overrides`."""
    return make_request("classify", overrides).config


def make_trainer(overrides):
    """Returns the trainer of a tiny run. `overrides` must include `data.path`."""
    config = make_options(TINY_OVERRIDES | overrides)
    config = resolve_model_config(config, load_initial_weights(config.model))
    dataset = load_dataset(config)
    return Trainer(resolve_auto_config(config, dataset), dataset)
