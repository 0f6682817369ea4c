"""The models that are timed, and the generated files that they read."""

import dataclasses
import functools
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from benchmarks.processes import measure_cli
from benchmarks.speed.machine import Machine
from phantom_jax.data.images.preprocessing import parallel_map

EPOCHS = 4


class Workload(NamedTuple):
    """`size` is the model's input, `file_size` that of the JPEGs, and `steps` per CPU epoch."""

    title: str
    config: str
    backbone: str
    size: tuple[int, int]
    file_size: tuple[int, int]
    batch_size: int
    steps: int

    @property
    def method(self):
        return "ce" if self.config == "market" or self.backbone == "dinov2_small" else "phantom"

    def make_overrides(self, data):
        return {
            "data.path": data,
            "data.holdout_domain": "",
            "data.image_size": self.size,
            "data.validation_fraction": 0,
            "data.test_fraction": 0,
            "augment.translate": 0,
            "augment.erase": 0,
            "method": self.method,
            "model.head": "neck" if self.config == "market" else "pool",
            "model.backbone": self.backbone,
            "model.pretrained": "none",
            "train.batch_size": self.batch_size,
            "train.epochs": EPOCHS,
        }


WORKLOADS = (
    Workload("ConvNet, 48", "pacs_small", "convnet", (48, 48), (48, 48), 128, 30),
    Workload("ResNet-18, 64", "pacs_small", "resnet18", (64, 64), (256, 256), 128, 10),
    Workload("ResNet-18, 224", "pacs_small", "resnet18", (224, 224), (256, 256), 32, 4),
    Workload("ResNet-50 re-ID, 256x128", "market", "resnet50", (256, 128), (128, 64), 16, 4),
    Workload("DINOv2-S, 224", "pacs_small", "dinov2_small", (224, 224), (384, 512), 16, 3),
)
TINY = (
    Workload("ConvNet, 16", "pacs_small", "convnet", (16, 16), (24, 24), 8, 4),
    Workload("ConvNet re-ID, 32x16", "market", "convnet", (32, 16), (32, 16), 8, 4),
)


@dataclasses.dataclass(frozen=True, eq=False)
class BenchmarkContext:
    temp_directory: Path
    machine: Machine
    tiny: bool
    model: str

    @property
    def workloads(self):
        if self.tiny:
            return TINY
        selected = [x for x in WORKLOADS if self.model in x.title]
        if self.machine.backend == "cpu":
            return selected
        return [x._replace(batch_size=128, steps=40) for x in selected]

    def get_image_directory(self, size, count, num_classes=8):
        """Returns class directories of smooth, noisy JPEGs, which are written on first use."""
        directory = self.temp_directory / f"{size[0]}x{size[1]}-{count}-{num_classes}"
        if not directory.exists():
            for label in range(num_classes):
                (directory / str(label)).mkdir(parents=True)
            list(
                parallel_map(
                    functools.partial(_write_image, directory, size, num_classes), range(count)
                )
            )
        return directory

    def get_training_directory(self, workload):
        return self.get_image_directory(workload.file_size, workload.batch_size * workload.steps)

    @functools.cache  # noqa: B019
    def train_once(self, workload):
        """Trains through the command line, and returns the run directory and the measurement."""
        run = self.temp_directory / workload.title
        settings = workload.make_overrides(self.get_training_directory(workload))
        return run, measure_cli(
            f"--config={workload.config}", f"--workdir={run}", settings=settings
        )


def _write_image(directory, size, num_classes, index):
    label, rng = index % num_classes, np.random.default_rng(index)
    class_pattern = np.random.default_rng([1, label]).integers(0, 160, (12, 12, 3), np.uint8)
    coarse = Image.fromarray(class_pattern + rng.integers(0, 80, class_pattern.shape, np.uint8))
    pixels = np.asarray(coarse.resize(size[::-1], Image.Resampling.BILINEAR))
    image = Image.fromarray(pixels + rng.integers(0, 16, pixels.shape, np.uint8))
    image.save(directory / str(label) / f"{index}.jpg", quality=85)
