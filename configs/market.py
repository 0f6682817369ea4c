"""UAL's own recipe: a ResNet-50 on all of Market-1501's training identities.

    phantom-jax --config=market --config.data.path=Market-1501 --workdir=runs/ual

It is meant for a GPU, and has not been run. For the paper's other models and datasets, set
model.backbone to hrnet_w32, or data.path to MSMT17 or CUHK03-NP. With `sweep`, it trains the plain
baseline too, whose triplet is on Euclidean distances. The settings are those of the authors' code.
The deviations are the gray fill of random erasing, and batches sampled independently at each step.
"""

from ml_collections import ConfigDict

from phantom_jax.config import load_config
from phantom_jax.sweeps import Sweep, by_column


def get_config() -> ConfigDict:
    config = load_config("market_small")
    config.data.image_size = (256, 128)
    config.data.validation_fraction = 0
    config.data.interpolation = "bicubic"
    config.augment.padding = "black"
    config.augment.erase = 0.5
    config.augment.erase_area = 0.33
    config.ual.masks = 30
    config.model.backbone = "resnet50"
    config.model.last_stride = 1
    config.train.steps = 0
    config.train.epochs = 120
    config.train.learning_rate = 3.5e-4
    config.train.head_learning_rate = 3.5e-4
    config.train.classifier_learning_rate = 3.5e-4
    config.train.schedule = "drops"
    config.train.warmup_steps = 2000
    config.train.warmup_from = 0.1
    return config


def get_sweep(config: ConfigDict) -> Sweep:
    return Sweep(
        {"ual": {"method": "ual"}, "ce": {"method": "ce", "reid.triplet": "euclidean"}},
        published=by_column(["rank-1", "mAP"], {"plain ResNet-50 on Market": (94.5, 85.9)}),
    )
