"""The re-identification quick start: UAL on synthetic figures, generated on first use.

    phantom-jax --config=quickstart_reid --workdir=runs/figures

About a minute on two CPU cores, without a download.
"""

from ml_collections import ConfigDict

from phantom_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("market_small")
    config.data.path = "sample:figures"
    config.data.image_size = (64, 32)
    config.data.validation_fraction = 0.2
    config.model.backbone = "convnet"
    config.model.pretrained = "none"
    config.train.steps = 0
    config.train.epochs = 15
    config.train.learning_rate = 2e-3
    return config
