"""Separates the recipe from the method in the phantom's PACS result, at full size and length.

    phantom-jax sweep --config=benchmarks/pacs_readings.py --config.data.path=PACS --workdir=DIR

`ce` is the plain ResNet-18, and `phantom` has the head and the triplet of the paper's main text.
The last line of a run's metrics.jsonl has its validation accuracy.
"""

import jax.numpy as jnp

import phantom_jax
from phantom_jax.config import load_config
from phantom_jax.methods.phantom import Phantom
from phantom_jax.sweeps import Sweep


class EarlyMining(Phantom):
    """All contexts are mined after the first fifth of training."""

    def loss(self, outputs, targets, progress, key):
        return super().loss(outputs, targets, jnp.minimum(5 * progress, 1), key)


class ScalarVariance(Phantom):
    """Each image has one variance, and its weight in the phantom grows with it, as in RUL."""

    def sample_phantom(self, means, log_variances, key):
        is_present = jnp.isfinite(log_variances[..., :1])
        variances = jnp.exp(jnp.where(is_present, log_variances, 0)).mean(-1, keepdims=True)
        weights = variances * is_present / (variances * is_present).sum(0)
        mean = (weights * means).sum(0)
        return mean, jnp.broadcast_to(jnp.log((weights * variances).sum(0)), mean.shape), mean


phantom_jax.register_method("early_mining", EarlyMining)
phantom_jax.register_method("scalar_variance", ScalarVariance)

CE = {"method": "ce", "model.head": "linear"}
JITTER = {"augment.color_jitter": 0.4, "augment.grayscale": 0.1}
ADAM = {
    "train.optimizer": "adam",
    "train.batch_size": 128,
    "train.learning_rate": 4e-4,
    "train.head_learning_rate": 4e-4,
    "train.classifier_learning_rate": 4e-3,
    "train.weight_decay": 1e-4,
    "train.schedule": "exponential",
    "augment.erase": 0.5,
    "model.head": "flatten",
}
VARIANTS = {
    "ce": CE,
    "phantom": {},
    "jitter_ce": JITTER | CE,
    "jitter_phantom": JITTER,
    "adam_ce": ADAM | CE,
    "adam_phantom": ADAM,
    "early_mining": JITTER | {"method": "early_mining"},
    "scalar_variance": JITTER | {"method": "scalar_variance"},
    "wide_normalized": JITTER | {"phantom.normalize_triplet": True, "model.embedding_size": 512},
    "wide_ce": JITTER | {"method": "ce", "model.embedding_size": 512},
}


def get_config():
    main_text = {"model.embedding_size": 64, "phantom.normalize_triplet": False}
    return load_config("pacs", main_text | {"data.validation_fraction": 0.1})


def get_sweep(config):
    scores = {"accuracy": "accuracy", "AUROC": "rankings.variance.error_auroc"}
    return Sweep(VARIANTS, scores=scores)
