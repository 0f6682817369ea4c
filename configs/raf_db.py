"""The phantom paper's RAF-DB recipe, and its Table 1: accuracy by label noise.

    phantom-jax sweep --config=raf_db --config.data.path=RAF-DB --workdir=runs/table1 \
        --config.model.pretrained=resnet18_msceleb.pth

Without `sweep`, it trains one phantom model. It is meant for a GPU, and has not been run.

The size, batch, epochs, optimizer and rates are the paper's. It does not state the head, the decay
of the rate or the augmentation, so those are RUL's. Every method gets the same, but `eac` has
its own linear head and erasing. Nothing was tuned for any method.
"""

from ml_collections import ConfigDict

from phantom_jax.config import base_config
from phantom_jax.sweeps import Sweep, by_column

NOISE_RATES = (0.0, 0.1, 0.2, 0.3)
PUBLISHED = {
    "scn": (87.35, 81.92, 80.02, 77.46),
    "dul": (88.04, 85.08, 81.95, 78.90),
    "rul": (88.98, 86.22, 84.34, 82.06),
    "eac": (89.99, 88.02, 86.05, 84.42),
    "phantom": (90.03, 88.69, 86.38, 85.32),
    "DMUE": (88.76, 83.19, 81.02, 79.41),
}


def get_config() -> ConfigDict:
    config = base_config()
    config.data.near_copies = False  # The protocol does not group near-duplicates.
    config.data.validation_fraction = 0
    config.augment.mirror = True
    config.augment.erase = 0.5
    config.train.epochs = 60
    config.train.batch_size = 128
    config.train.schedule = "exponential"
    return config


def get_sweep(config: ConfigDict) -> Sweep:
    variants = {name: {"method": name} for name in ("scn", "dul", "rul", "eac", "phantom")}
    variants["eac"]["augment.erase"] = 0  # EAC applies its own erasing.
    from_file = config.model.pretrained.endswith((".pth", ".pt", ".tar", ".safetensors"))
    return Sweep(
        variants,
        over={"seed": (0, 1, 2), "data.label_noise": NOISE_RATES},
        scores={"accuracy": "accuracy"},
        published=by_column([f"label_noise={noise}" for noise in NOISE_RATES], PUBLISHED),
        note="" if from_file else "A deviation: the paper starts from MS-Celeb-1M weights.",
    )
