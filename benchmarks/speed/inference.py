"""Prediction, or embedding for re-ID, in a loaded model and as a whole command."""

from pathlib import Path

import phantom_jax
from benchmarks.processes import measure_cli, measure_function
from benchmarks.speed.peers import get_torch_options
from benchmarks.speed.timing import measure_median_seconds

HEADER = [
    *("Model", "Implementation", "Images/s", "Speedup", "One image, ms"),
    *("Command, 8 files, s", "Command, directory, s", "Peak GB"),
]


def measure_rows(context):
    for workload in [x for x in context.workloads if x.title != "ConvNet, 48"]:
        count = max(2 * workload.batch_size * workload.steps, 192)
        (run, _) = context.train_once(workload)
        small_directory, large_directory = (
            context.get_image_directory(workload.file_size, images) for images in (8, count)
        )
        command = "embed" if workload.config == "market" else "predict"
        commands = [
            measure_cli(
                command,
                f"--model={run}",
                f"--input={image_directory}",
                f"--output={run / 'predictions'}",
            )
            for image_directory in (small_directory, small_directory, large_directory)
        ]
        implementations = {
            "phantom_jax": (
                measure_function(f"{__name__}:measure_loaded_model", run, command, large_directory),
                *commands[1:],
            )
        }
        for name, options in get_torch_options(context.machine.backend).items():
            implementations[name] = [
                measure_function(
                    "benchmarks.speed.torch_peer:predict",
                    workload,
                    image_directory,
                    options,
                    loaded,
                )
                for image_directory, loaded in (
                    (large_directory, True),
                    (small_directory, False),
                    (large_directory, False),
                )
            ]
        our_seconds = implementations["phantom_jax"][0].result[0]
        for name, (steady, short, long) in implementations.items():
            total_seconds, single_seconds = steady.result
            yield (
                f"{workload.title}, {count:,} files",
                name,
                f"{count / total_seconds:,.0f}",
                f"{total_seconds / our_seconds:.2f}x",
                f"{1e3 * single_seconds:.1f}",
                *(f"{value:.1f}" for value in (short.seconds, long.seconds, long.peak_memory_gb)),
            )


def measure_loaded_model(run, command, directory):
    """Times the Python API, without the command line's process settings."""
    infer, paths = getattr(phantom_jax.load(run), command), sorted(Path(directory).glob("*/*"))
    total_seconds = measure_median_seconds(lambda: infer(paths), 1)
    return total_seconds, measure_median_seconds(lambda: infer(paths[0]), 21)
