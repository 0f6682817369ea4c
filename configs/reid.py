"""Re-identification on your own images: a frozen DINOv2, fine-tuned only if that validates better.

    phantom-jax --config=reid --config.data.path=DATA --workdir=runs/mine

About half a minute for each 1,000 images on two CPU cores. With over 1,000 small ones, such as
crops of people, it may fine-tune for ten minutes more.
"""

from ml_collections import ConfigDict

from phantom_jax.config import load_config


def get_config() -> ConfigDict:
    auto_keys = [
        *("data.image_size", "augment.mirror"),
        *("model.backbone", "model.pretrained", "model.tuning", "model.head"),
        *("train.optimizer", "train.learning_rate", "train.weight_decay", "train.clip_norm"),
    ]
    values = {
        "method": "ce",
        "data.near_copies": True,
        "data.test_fraction": 0.2,
        "augment.degrade": 0.4,
        "train.epochs": 30,
    }
    return load_config("market_small", dict.fromkeys(auto_keys, "auto") | values)
