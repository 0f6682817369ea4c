"""`classify` from an image directory to its report, compared with benchmarks/script.py."""

import os
from unittest import mock

from benchmarks.processes import measure_cli, measure_python

HEADER = ["Implementation", "Seconds", "Peak GB"]


def measure_rows(context):
    image_directory = context.get_image_directory((384, 512), 40 if context.tiny else 1000)

    def measure_training(name, settings):
        workdir = f"--workdir={context.temp_directory / name}"
        return measure_cli(
            "--config=classify", workdir, settings={"data.path": image_directory} | settings
        )

    with mock.patch.dict(os.environ, PHANTOM_JAX_CACHE=str(context.temp_directory / "cold")):
        implementations = {
            "phantom_jax, cold caches": measure_training("cold-run", {}),
            "phantom_jax, after labels change": measure_training(
                "warm-run", {"data.label_noise": 0.1}
            ),
        }
    implementations["the script, float32"] = measure_python(
        "-m", "benchmarks.script", image_directory
    )
    implementations["the script, bfloat16"] = measure_python(
        "-m", "benchmarks.script", image_directory, "--bfloat16"
    )
    for name, measurement in implementations.items():
        yield name, f"{measurement.seconds:.1f}", f"{measurement.peak_memory_gb:.1f}"
