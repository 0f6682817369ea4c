"""The market-small protocol: an ImageNet ResNet-18 on Market-1501 at 128x64, for 2,000 steps.

    phantom-jax --config=market_small --config.data.path=Market-1501 --workdir=runs/market

About ten minutes on two CPU cores. A tenth of the training identities are held out.
"""

from ml_collections import ConfigDict

from phantom_jax.config import base_config


def get_config() -> ConfigDict:
    config = base_config()
    config.data.near_copies = False  # The protocol does not group near-duplicates.
    config.task = "reid"
    config.method = "ual"
    config.data.image_size = (128, 64)
    config.augment.mirror = True
    config.augment.translate = 0.08
    config.model.head = "neck"
    config.train.steps = 2000
    config.train.learning_rate = 7e-4
    config.train.head_learning_rate = 2e-3
    config.train.classifier_learning_rate = 2e-3
    config.train.weight_decay = 5e-4
    config.train.warmup = 0.15
    return config
