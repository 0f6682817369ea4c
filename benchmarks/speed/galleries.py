"""`inspect` and `identify` on a large directory of 28x28 images, for which encoding is cheap."""

from pathlib import Path

import phantom_jax
from benchmarks.processes import measure_cli, measure_function
from benchmarks.speed.timing import measure_median_seconds

HEADER = ["Images", "Operation", "Time", "Peak GB"]
OVERRIDES = {"data.image_size": (28, 28)}


def measure_rows(context):
    count, run = 200 if context.tiny else 100_000, context.temp_directory / "galleries"
    image_directory = context.get_image_directory((28, 28), count, count // 10)
    queries = context.get_image_directory((28, 28), 100, 20)
    measure_cli("--config=reid", f"--workdir={run}", settings=OVERRIDES | {"data.path": queries})
    inspect = (
        "inspect",
        "--config=classify",
        f"--config.data.path={image_directory}",
        "--config.data.image_size=28,28",
    )
    identify = (
        "identify",
        f"--model={run}",
        f"--gallery={image_directory}",
        f"--input={queries}",
        f"--output={run}.csv",
    )
    for title, command in {"inspect": inspect, "identify 100 images": identify}.items():
        for attempt in ("the first time", "again"):
            measurement = measure_cli(*command)
            yield (
                f"{count:,}",
                f"{title}, {attempt}",
                f"{measurement.seconds:.1f} s",
                f"{measurement.peak_memory_gb:.1f}",
            )
    measurement = measure_function(
        f"{__name__}:measure_search_seconds", run, image_directory, queries
    )
    for title, seconds in zip(("one at a time", "100 at once"), measurement.result, strict=True):
        description = f"Gallery.identify beyond encoding, {title}"
        yield (
            f"{count:,}",
            description,
            f"{1e3 * seconds:.1f} ms per image",
            f"{measurement.peak_memory_gb:.1f}",
        )


def measure_search_seconds(run, image_directory, queries):
    model, paths = phantom_jax.load(run), sorted(Path(queries).glob("*/*"))
    gallery = phantom_jax.Gallery(model, image_directory)

    def measure_overhead(batch):
        total = measure_median_seconds(lambda: gallery.identify(batch), 5)
        return total - measure_median_seconds(lambda: model.embed(batch), 5)

    return [measure_overhead(batch) / len(batch) for batch in (paths[:1], paths)]
