"""The fer protocol: a small ConvNet on FER2013, in `{train,test}/<class>` directories.

    phantom-jax --config=fer --config.data.path=FER2013 --workdir=runs/fer

About ten minutes on two CPU cores. With `sweep`, it compares the main methods.
"""

from ml_collections import ConfigDict

from phantom_jax.config import load_config, run_config_file
from phantom_jax.sweeps import Sweep


def get_config() -> ConfigDict:
    config = load_config("fashion")
    config.data.path = ""
    config.data.image_size = (48, 48)
    config.train.epochs = 25
    return config


def get_sweep(config: ConfigDict) -> Sweep:
    methods = run_config_file("fashion", "get_sweep", config).variants
    variants = {name: methods[name] for name in ("ce", "rul", "phantom", "classify")}
    return Sweep(variants, over={"seed": (0, 1), "data.label_noise": (0.0, 0.3)})
