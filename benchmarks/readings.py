"""Alternative interpretations of the phantom, to find why its variance ranks errors in reverse.

phantom-jax sweep --config=benchmarks/readings.py --workdir=DIR
"""

import jax
import jax.numpy as jnp

import phantom_jax
from phantom_jax.config import load_config
from phantom_jax.methods.phantom import Phantom
from phantom_jax.sweeps import Sweep


class AsPrinted(Phantom):
    """Eq. 9 with the summed precisions as the variance, and noise times that variance."""

    def sample_phantom(self, means, log_variances, key):
        mean, log_variance = phantom_jax.fuse(means, log_variances)
        noise = jax.random.normal(key, mean.shape) * jnp.exp(-log_variance)
        return mean, -log_variance, mean + noise


class EqualWeights(Phantom):
    """An ablation: the variances determine the noise, but not the fusion weights."""

    def sample_phantom(self, means, log_variances, key):
        mean, log_variance, sample = super().sample_phantom(means, log_variances, key)
        return means.mean(0), log_variance, sample - mean + means.mean(0)


class Noiseless(Phantom):
    """An ablation: the variances determine the fusion weights, but no noise is sampled."""

    def sample_phantom(self, means, log_variances, key):
        mean, log_variance = phantom_jax.fuse(means, log_variances)
        return mean, log_variance, mean


VARIANT_METHODS = {"as_printed": AsPrinted, "equal_shares": EqualWeights, "noiseless": Noiseless}
for name, method in VARIANT_METHODS.items():
    phantom_jax.register_method(name, method)


def get_config():
    return load_config("fashion")


def get_sweep(config):
    variants = {name: {"method": name} for name in ("phantom", *VARIANT_METHODS, "rul")}
    scores = {
        "accuracy": "accuracy",
        "AUROC": "rankings.variance.error_auroc",
        "rejecting 30%": "rankings.variance.accuracy_rejecting.30%",
    }
    return Sweep(variants, scores=scores)
