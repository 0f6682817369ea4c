"""Scaling with dataset size, from files to the report: a frozen DINOv2, or one ConvNet epoch."""

from benchmarks.processes import measure_cli
from phantom_jax.core.cache import get_cache_directory

HEADER = ["Task", "Images", "Classes", "Decoded", "Seconds", "Peak GB"]
CONVNET_OVERRIDES = {
    "data.image_size": (16, 16),
    "model.backbone": "convnet",
    "model.pretrained": "none",
    "train.batch_size": 256,
    "train.epochs": 1,
}


FROZEN_OVERRIDES = {"data.image_size": (28, 28)}


def measure_rows(context):
    for count in (100,) if context.tiny else (10_000, 100_000):
        image_directory = context.get_image_directory(
            (16, 16), count, classes := max(count // 100, 2)
        )
        run = context.temp_directory / f"frozen-{count}"
        settings = FROZEN_OVERRIDES | {"data.path": image_directory}
        measurement = measure_cli("--config=classify", f"--workdir={run}", settings=settings)
        statistics = f"{measurement.seconds:.0f}", f"{measurement.peak_memory_gb:.1f}"
        yield "classify, frozen", f"{count:,}", f"{classes:,}", f"{count:,}", *statistics
    for classes in (10,) if context.tiny else (1000, 10_000):
        image_directory = context.get_image_directory((16, 16), 50 * classes, classes)
        for config in ("classify", "reid"):  # The second reuses the first one's image cache.
            initial_count = _count_cached_images()
            run = context.temp_directory / f"{config}-{classes}"
            settings = CONVNET_OVERRIDES | {"data.path": image_directory}
            measurement = measure_cli(f"--config={config}", f"--workdir={run}", settings=settings)
            counts = 50 * classes, classes, _count_cached_images() - initial_count
            statistics = f"{measurement.seconds:.0f}", f"{measurement.peak_memory_gb:.1f}"
            yield config, *(f"{count:,}" for count in counts), *statistics


def _count_cached_images():
    paths = get_cache_directory("images").glob("*/pixels")
    return sum(path.stat().st_size for path in paths) // (16 * 16 * 3)
