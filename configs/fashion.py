"""The fashion protocol: a small ConvNet on the embedded Fashion-MNIST sample.

    phantom-jax --config=fashion --config.data.label_noise=0.3 --workdir=runs/fashion

About a minute on two CPU cores. With `sweep`, it compares all methods, in about an hour.
"""

from ml_collections import ConfigDict

from phantom_jax.config import base_config, run_config_file
from phantom_jax.sweeps import Sweep


def get_config() -> ConfigDict:
    config = base_config()
    config.data.near_copies = False  # The protocol does not group near-duplicates.
    config.data.path = "sample:fashion"
    config.data.image_size = (28, 28)
    config.augment.mirror = True
    config.model.backbone = "convnet"
    config.model.pretrained = "none"
    config.train.epochs = 30
    config.train.batch_size = 128
    config.train.learning_rate = 1e-3
    config.train.head_learning_rate = 1e-3
    return config


def get_sweep(config: ConfigDict) -> Sweep:
    """Returns each method at its best validated learning rate, and the pixel-training recipe."""
    high_rate = {"train.learning_rate": 3e-3}
    variants = {
        "ce": {"method": "ce"},
        "ce, stopped early": {"method": "ce", "train.weights": "best"},
        "dul": {"method": "dul"} | high_rate,
        "rul": {"method": "rul"} | high_rate,
        "eac": {"method": "eac", "eac.weight": 1} | high_rate,
        "scn": {"method": "scn"} | high_rate,
        "phantom": {},
        "classify": run_config_file("classify", "get_recipe"),
    }
    return Sweep(variants, over={"seed": (0, 1, 2), "data.label_noise": (0.0, 0.3)})
