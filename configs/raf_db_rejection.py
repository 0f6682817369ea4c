"""The phantom paper's Table 2: accuracy on RAF-DB when the largest variances are rejected.

    phantom-jax sweep --config=raf_db_rejection --config.data.path=RAF-DB --workdir=runs/table2 \
        --config.model.pretrained=resnet18_msceleb.pth

It is meant for a GPU, and has not been run.
"""

from ml_collections import ConfigDict

from phantom_jax.config import load_config, run_config_file
from phantom_jax.sweeps import Sweep, by_column

REJECTION_RATES = ("0%", "10%", "20%", "30%")
PUBLISHED = {
    "scn": (87.35, 86.85, 86.63, 87.28),
    "dul": (88.04, 90.11, 92.58, 94.50),
    "rul": (88.33, 91.80, 94.54, 96.32),
    "phantom": (90.03, 92.58, 94.74, 96.46),
}


def get_config() -> ConfigDict:
    return load_config("raf_db")


def get_sweep(config: ConfigDict) -> Sweep:
    return Sweep(
        {name: {"method": name} for name in PUBLISHED},
        over={"seed": (0, 1, 2)},
        scores={rate: f"rankings.variance.accuracy_rejecting.{rate}" for rate in REJECTION_RATES},
        published=by_column(REJECTION_RATES, PUBLISHED),
        note=run_config_file("raf_db", "get_sweep", config).note,
    )
