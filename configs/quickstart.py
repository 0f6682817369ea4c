"""The quick start: a phantom model on the embedded Fashion-MNIST sample, with 30% label noise.

    phantom-jax --config=quickstart --workdir=runs/quickstart

About a minute on two CPU cores, without a download.
"""

from ml_collections import ConfigDict

from phantom_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("fashion")
    config.data.label_noise = 0.3
    return config
