"""The phantom paper's PACS recipe, and that half of its Table 3: each domain left out in turn.

    phantom-jax sweep --config=pacs --config.data.path=PACS --workdir=runs/table3

Add --config.model.backbone=resnet50 for the table's lower part. Without `sweep`, it trains one
phantom model. It is meant for a GPU, and has not been run.

The paper states no settings for PACS. The optimizer and the augmentation are MixStyle's, and the
classifier's tenfold rate is from the paper's RAF-DB recipe. The phantom's pooled, 512-wide head
and normalized triplet were chosen on validation data (docs/results.md). The baselines are plain,
untuned ResNets, which also gain from that head.
"""

from ml_collections import ConfigDict

from phantom_jax.config import base_config
from phantom_jax.sweeps import Sweep, by_column

DOMAINS = ("art_painting", "cartoon", "photo", "sketch")
PUBLISHED = {
    "resnet18": {
        "ce": (77.0, 75.9, 96.0, 69.2, 79.5),
        "mixup": (76.8, 74.9, 95.8, 66.6, 78.5),
        "padain": (81.7, 76.9, 96.3, 75.1, 82.5),
        "mixstyle": (82.3, 79.0, 96.3, 73.8, 82.8),
        "efdmix": (83.9, 79.4, 96.8, 75.0, 83.9),
        "dsu": (83.6, 79.6, 95.8, 77.6, 84.1),
        "phantom": (85.9, 80.5, 96.3, 84.9, 86.9),
        "L2A-OT": (83.3, 78.2, 96.2, 73.6, 82.8),
        "SagNet": (83.6, 77.7, 95.5, 76.3, 83.3),
        "I2-AD": (82.9, 80.8, 95.0, 83.5, 85.6),
        "DCG": (86.0, 80.8, 96.4, 82.1, 86.3),
        "DomainDrop": (84.5, 80.5, 96.8, 84.8, 86.7),
    },
    "resnet50": {
        "ce": (84.4, 77.1, 97.6, 70.8, 82.5),
        "padain": (85.8, 81.1, 97.2, 77.4, 85.4),
        "mixstyle": (90.3, 82.3, 97.7, 74.7, 86.2),
        "efdmix": (90.6, 82.5, 98.1, 76.4, 86.9),
        "phantom": (90.5, 85.2, 98.0, 86.8, 90.1),
        "I2-AD": (88.5, 83.2, 95.2, 85.8, 88.2),
        "DomainDrop": (89.8, 84.2, 98.0, 86.0, 89.5),
        "DCG": (90.2, 85.1, 97.8, 86.3, 89.8),
    },
}


def get_config() -> ConfigDict:
    config = base_config()
    config.data.near_copies = False  # The protocol does not group near-duplicates.
    config.data.holdout_domain = "sketch"
    config.data.validation_fraction = 0
    config.augment.mirror = True
    config.augment.enlarge = 0.5
    config.model.head = "pool"
    config.model.embedding_size = 512
    config.phantom.normalize_triplet = True
    config.train.epochs = 50
    config.train.optimizer = "sgd"
    config.train.learning_rate = 1e-3
    config.train.head_learning_rate = 1e-3
    config.train.classifier_learning_rate = 1e-2
    config.train.weight_decay = 5e-4
    return config


def get_sweep(config: ConfigDict, domains: tuple = DOMAINS, published: dict = PUBLISHED) -> Sweep:
    baseline = {"method": "ce", "model.head": "linear"}
    variants = {"ce": baseline, "mixup": baseline | {"mix.mixup": True}}
    for style in ("padain", "mixstyle", "efdmix", "dsu"):
        variants[style] = baseline | {"mix.style": style}
    columns = [*(f"holdout_domain={domain}" for domain in domains), "average"]
    return Sweep(
        variants | {"phantom": {"method": "phantom"}},
        over={"seed": (0, 1, 2), "data.holdout_domain": domains},
        scores={"accuracy": "accuracy"},
        published=by_column(columns, published.get(config.model.backbone, {})),
        average=True,
    )
