"""The phantom and its published baselines, on frozen DINOv2 features of your own images.

    phantom-jax sweep --config=compare --config.data.path=images --workdir=runs/compare

Every method gets the same head, optimizer and steps, and none gets Mixup or label correction. Those
shared settings are ours, and were not tuned for any method. They suit up to about 5,000 images;
for more, set --config.train.epochs=20. With --config.model.tuning=full, the backbone trains too,
which needs a GPU.
"""

from ml_collections import ConfigDict

from phantom_jax.config import make_config
from phantom_jax.sweeps import Sweep

METHODS = ("ce", "dul", "rul", "eac", "scn", "phantom")


def get_config() -> ConfigDict:
    auto_keys = [
        *("model.backbone", "model.pretrained"),
        *("train.optimizer", "train.learning_rate", "train.weight_decay", "train.clip_norm"),
    ]
    values = {"model.tuning": "frozen", "model.head": "pool", "train.head_learning_rate": 1e-3}
    values |= {"train.batch_size": 128, "train.steps": 400}
    return make_config(dict.fromkeys(auto_keys, "auto") | values)


def get_sweep(config: ConfigDict) -> Sweep:
    return Sweep(
        {name: {"method": name} for name in METHODS},
        over={"seed": (0, 1, 2), "data.label_noise": (0.0, 0.1, 0.3)},
    )
