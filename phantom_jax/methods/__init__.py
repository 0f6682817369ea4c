"""The training objectives, one per module."""

import dataclasses

from phantom_jax.config.options import SETTINGS
from phantom_jax.methods.base import Method
from phantom_jax.methods.ce import CrossEntropy
from phantom_jax.methods.dul import DataUncertainty
from phantom_jax.methods.eac import ErasingConsistency
from phantom_jax.methods.phantom import Phantom
from phantom_jax.methods.rul import RelativeUncertainty
from phantom_jax.methods.scn import SelfCure
from phantom_jax.methods.ual import UncertaintyAware

METHODS: dict[str, type[Method]] = {
    "ce": CrossEntropy,
    "dul": DataUncertainty,
    "eac": ErasingConsistency,
    "phantom": Phantom,
    "rul": RelativeUncertainty,
    "scn": SelfCure,
    "ual": UncertaintyAware,
}


def register_method(name: str, method: type[Method]) -> None:
    """Registers `name` as a value of the config key `method`. Call it from your config file.

    Args:
        name: The method's name. An existing method of that name is replaced.
        method: A subclass of `Method`, not an instance of one.

    Example:
        class Hinge(phantom_jax.Method):
            def loss(self, outputs, targets, progress, key):
                return {"hinge": optax.losses.multiclass_hinge_loss(outputs.logits, targets)}

        phantom_jax.register_method("hinge", Hinge)
    """
    METHODS[name] = method
    SETTINGS["method"] = dataclasses.replace(SETTINGS["method"], choices=tuple(METHODS))
