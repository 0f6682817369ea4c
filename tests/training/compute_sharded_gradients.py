"""Saves the outputs of `compute_gradients` for each method, on one device and on four.

It runs as a script, since JAX fixes the number of CPU devices when it initializes.
"""

import sys

import jax
import numpy as np

from phantom_jax.encoders import resnet, style_augmentation
from phantom_jax.training import devices
from tests.training.helpers import make_trainer

OVERRIDES_BY_METHOD = {
    "phantom": {
        f"augment.{name}": 0.3 for name in ("translate", "erase", "degrade", "zoom", "repaint")
    },
    "ce": {"mix.style": "mixstyle"},
    "eac": {"mix.mixup": True},
    "ual": {"task": "reid"},
    "scn": {"mix.style": "padain"},
    "dul": {"mix.style": "dsu"},
    "rul": {"mix.style": "efdmix"},
}
OUTPUT_NAMES = ("gradients", "batch_stats", "label_statistics", "metrics")


def compute_outputs(trainer, state, device_count):
    """Returns one flat array for each of `OUTPUT_NAMES`."""
    batch = jax.tree.map(lambda x: x.reshape(device_count, -1, *x.shape[2:]), trainer.get_batch(0))
    mapped = jax.pmap(trainer.step.compute_gradients, devices.AXIS_NAME, in_axes=(None, 0, None))
    outputs = devices.to_host(mapped(state, batch, 0))
    return [np.concatenate([x.ravel() for x in jax.tree.leaves(tree)]) for tree in outputs]


def augment_first_stage(x, mode, stage, stream):
    """Later maps are tiny, and dividing by a near-zero deviation amplifies rounding errors."""
    return style_augmentation.augment_style(x, mode, stage, stream) if stage == 1 else x


def main(image_directory, output_path):
    resnet.augment_style = augment_first_stage
    style_augmentation.APPLY_PROBABILITIES = dict.fromkeys(
        style_augmentation.APPLY_PROBABILITIES, 1.0
    )
    arrays = {}
    for method, overrides in OVERRIDES_BY_METHOD.items():
        defaults = {"data.path": image_directory, "method": method, "mix.mixup": False}
        trainer = make_trainer(defaults | overrides)
        state = trainer.init_state()._replace(step=np.int32(trainer.num_steps // 2))
        single, sharded = (compute_outputs(trainer, state, count) for count in (1, 4))
        for name, *pair in zip(OUTPUT_NAMES, single, sharded, strict=True):
            arrays[f"{method} {name}"] = np.stack(pair)
    np.savez(output_path, **arrays)


if __name__ == "__main__":
    main(*sys.argv[1:])
