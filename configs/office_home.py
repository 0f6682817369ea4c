"""The phantom paper's Office-Home recipe, and that half of its Table 3.

    phantom-jax sweep --config=office_home --config.data.path=OfficeHome --workdir=runs/table3b

Add --config.model.backbone=resnet50 for the table's lower part. Without `sweep`, it trains one
phantom model. It is meant for a GPU, and has not been run. The settings are those of `pacs`, which
lists those that the paper does not specify.
"""

from ml_collections import ConfigDict

from phantom_jax.config import load_config, run_config_file
from phantom_jax.sweeps import Sweep

DOMAINS = ("Art", "Clipart", "Product", "Real World")
PUBLISHED = {
    "resnet18": {
        "ce": (58.9, 49.4, 74.3, 76.2, 64.7),
        "mixup": (58.2, 49.3, 74.7, 76.1, 64.6),
        "mixstyle": (58.7, 53.4, 74.2, 75.9, 65.5),
        "dsu": (60.2, 54.8, 74.1, 75.1, 66.1),
        "phantom": (64.3, 54.9, 75.4, 76.8, 67.9),
        "L2A-OT": (60.6, 50.1, 74.8, 77.0, 65.6),
        "SagNet": (60.2, 45.4, 70.4, 73.4, 62.3),
        "I2-AD": (66.4, 53.3, 74.9, 75.3, 67.5),
        "DCG": (60.7, 55.5, 75.3, 76.8, 67.1),
        "DomainDrop": (59.6, 55.6, 74.5, 76.6, 66.6),
    },
    "resnet50": {
        "ce": (61.3, 52.4, 75.8, 76.6, 66.5),
        "phantom": (70.6, 59.1, 79.3, 82.4, 72.9),
        "I2-AD": (70.3, 55.1, 80.7, 79.2, 71.4),
        "DomainDrop": (67.3, 60.4, 79.1, 80.2, 71.8),
    },
}


def get_config() -> ConfigDict:
    config = load_config("pacs")
    config.data.holdout_domain = "Clipart"
    config.mix.last_stage = 2
    return config


def get_sweep(config: ConfigDict) -> Sweep:
    return run_config_file("pacs", "get_sweep", config, DOMAINS, PUBLISHED)
