"""The whole multi-query table, compared with embedding every image again for each of its cells."""

import json
import timeit

import phantom_jax
from benchmarks.processes import measure_cli, measure_function

HEADER = ["Model", "Cells", "Command, s", "Again for each cell, s", "Speedup", "Peak GB"]


def measure_rows(context):
    size, identities = ((32, 16), 8) if context.tiny else ((128, 64), 50)
    image_directory = context.get_image_directory(size, 16 * identities, identities)
    for method in ("ual", "ce"):
        run = context.temp_directory / f"multiquery-{method}"
        settings = {
            "method": method,
            "data.path": image_directory,
            "data.image_size": size,
            "data.test_fraction": 0.45,
            "model.backbone": "convnet" if context.tiny else "resnet18",
            "model.pretrained": "none",
            "train.steps": 2,
        }
        measure_cli("--config=market_small", f"--workdir={run}", settings=settings)
        measurement = measure_cli("multiquery", f"--workdir={run}")
        columns = json.loads((run / "multiquery" / "results.json").read_text())["cells"]
        cell_count = sum(len(column["scores"]) for column in columns)
        baseline_seconds = measure_function(
            f"{__name__}:measure_repeated_embedding", run, cell_count
        ).result
        speedup = f"{baseline_seconds / measurement.seconds:.0f}x"
        yield (
            method,
            cell_count,
            f"{measurement.seconds:.0f}",
            f"{baseline_seconds:.0f}",
            speedup,
            f"{measurement.peak_memory_gb:.1f}",
        )


def measure_repeated_embedding(run, cell_count):
    """Times the baseline on decoded pixels, without corruption or scoring, which favors it."""
    from phantom_jax.core.process import prepare_process

    prepare_process()
    from phantom_jax.data.table import TEST_SPLITS
    from phantom_jax.inference.model import make_model
    from phantom_jax.pipeline.finished_runs import load_evaluation_dataset
    from phantom_jax.storage.bundle import read_bundle
    from phantom_jax.storage.run_directory import RunDirectory, find_bundle

    model = phantom_jax.load(run)
    dataset = load_evaluation_dataset(RunDirectory(run), model, {})
    model = make_model(read_bundle(find_bundle(run)), cache_features=False)
    images = dataset.images[dataset.get_split_indices(*TEST_SPLITS)]
    model.embed_preprocessed(images)
    return timeit.timeit(lambda: model.embed_preprocessed(images), number=cell_count)
