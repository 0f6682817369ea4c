"""The fixed cost of a run: the whole command on 64 images, with cold and with warm caches."""

import os
from unittest import mock

from benchmarks.processes import measure_cli

HEADER = ["Run", "Cold, s", "Warm, s"]
RUNS = {
    "classify": ("classify", {}),
    "reid": ("reid", {}),
    "two steps of a ResNet-18": ("pacs_small", {"data.holdout_domain": "", "train.steps": 2}),
}


def measure_rows(context):
    image_directory = context.get_image_directory((128, 128), 64)
    for name, (config, settings) in RUNS.items():
        with mock.patch.dict(
            os.environ, PHANTOM_JAX_CACHE=str(context.temp_directory / f"cache of {name}")
        ):
            runs = [
                measure_cli(
                    f"--config={config}",
                    f"--workdir={context.temp_directory / f'{name} {n}'}",
                    settings=settings | {"data.path": image_directory},
                )
                for n in range(2)
            ]
        yield name, *(f"{run.seconds:.1f}" for run in runs)
