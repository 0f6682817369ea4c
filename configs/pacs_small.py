"""The pacs-small protocol: an ImageNet ResNet-18 on PACS at 64x64, with one domain left out.

    phantom-jax --config=pacs_small --config.data.path=PACS --config.data.holdout_domain=cartoon \
        --workdir=runs/pacs

About three minutes on two CPU cores. With `sweep`, it compares the main methods on every domain.
"""

from ml_collections import ConfigDict

from phantom_jax.config import base_config, run_config_file
from phantom_jax.sweeps import Sweep


def get_config() -> ConfigDict:
    config = base_config()
    config.data.near_copies = False  # The protocol does not group near-duplicates.
    config.data.image_size = (64, 64)
    config.data.holdout_domain = "sketch"
    config.augment.mirror = True
    config.augment.translate = 0.125
    config.train.epochs = 10
    config.train.learning_rate = 2e-4
    config.train.head_learning_rate = 1e-3
    config.train.warmup = 0.05
    return config


def get_sweep(config: ConfigDict) -> Sweep:
    variants = {
        "ce": {"method": "ce"},
        "dsu": {"method": "ce", "mix.style": "dsu"},
        "phantom": {},
        "classify": run_config_file("classify", "get_recipe"),
    }
    domains = ("art_painting", "cartoon", "photo", "sketch")
    return Sweep(variants, over={"data.holdout_domain": domains}, average=True)
