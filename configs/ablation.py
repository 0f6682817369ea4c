"""An ablation of the pixel-training recipe, on the fashion protocol with 30% label noise.

    phantom-jax sweep --config=ablation --workdir=runs/ablation

About a minute for each row on two CPU cores.
"""

from ml_collections import ConfigDict

from phantom_jax.config import load_config, run_config_file
from phantom_jax.sweeps import Sweep


def get_config() -> ConfigDict:
    return load_config("quickstart", run_config_file("classify", "get_recipe"))


def get_sweep(config: ConfigDict) -> Sweep:
    return Sweep(
        {
            "classify": {},
            "with the phantom": {"method": "phantom"},
            "with averaged weights": {"train.weights": "average"},
            "with the additions for domains": {
                "augment.zoom": 0.2,
                "augment.repaint": 0.5,
                "mix.style": "dsu",
            },
            "without label correction": {"train.correct_labels": False},
            "without Mixup": {"mix.mixup": False},
            "without erasing and shifts": {"augment.erase": 0, "augment.translate": 0},
        }
    )
