import csv
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image

from phantom_jax.main import dispatch

ROOT = Path(__file__).parents[1]
FIXTURES = Path(__file__).parent / "fixtures"
CLASS_COLORS = {"blue": (40, 40, 200), "green": (40, 200, 40), "red": (200, 40, 40)}
TINY_OVERRIDES = {
    "method": "phantom",
    "data.image_size": "(16, 16)",
    "model.backbone": "convnet",
    "model.pretrained": "none",
    "model.head": "flatten",
    "augment.mirror": "true",
    "augment.erase": "0",
    "augment.translate": "0",
    "train.epochs": "12",
    "train.batch_size": "16",
    "train.learning_rate": "1e-3",
    "train.precision": "float32",
}
FASHION_CLASSES = ("bag", "dress", "sneaker", "trouser")
SMALL_VIT_OVERRIDES = {"model.backbone": "dinov2_small", "data.image_size": (60, 60)}
SMALL_REID_FLAGS = ["--config.data.image_size=(32,16)", "--config.train.precision=float32"]


def write_image(path, seed, color=(128, 128, 128), size=(20, 24)):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(-40, 40, (*size, 3)) + color
    Image.fromarray(pixels.astype(np.uint8)).save(path)
    return path


def write_files(root, *names):
    for seed, name in enumerate(names):
        write_image(root / name, seed)
    return root


def touch_files(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def write_class_directories(root, count=20, seed=0):
    for offset, (name, color) in enumerate(CLASS_COLORS.items()):
        for index in range(count):
            write_image(root / name / f"{index}.png", [seed, offset, index], color)
    return root


def write_fashion_images(root, count, start=0, class_names=FASHION_CLASSES):
    with np.load(ROOT / "phantom_jax/data/samples/fashion_mnist.npz") as sample:
        images_by_class = dict(zip(sample["classes"], sample["train"], strict=True))
    for name in class_names:
        (root / name).mkdir(parents=True, exist_ok=True)
        for index in range(start, start + count):
            Image.fromarray(images_by_class[name][index]).save(root / name / f"{index}.png")
    return root


def make_tiny_run_arguments(data, workdir, overrides=None):
    """Returns the command-line arguments of a run that takes seconds."""
    settings = TINY_OVERRIDES | {"data.path": data} | (overrides or {})
    flags = [f"--config.{key}={value}" for key, value in settings.items()]
    return ["--config=classify", f"--workdir={workdir}", *flags]


def run_cli(*arguments):
    dispatch([str(argument) for argument in arguments])


def start_process(*arguments, devices=1, module="phantom_jax.main", environment=()):
    """Starts `module` in a subprocess with `devices` CPU devices."""
    return subprocess.Popen(
        [sys.executable, "-m", module, *map(str, arguments)],
        env=os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)} | dict(environment),
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def wait_for_checkpoint(process, run, step):
    deadline = time.monotonic() + 900
    while not any(p.name.isdigit() and int(p.name) >= step for p in run.glob("checkpoints/*")):
        assert process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.005)


def read_weight_bytes(run):
    return (run / "model" / "model.safetensors").read_bytes()


def read_training_curve(run):
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [(row["step"], row["loss"], row.get("validation_nll")) for row in rows]


def wait_for_exit(process, expected_status=0):
    output, _ = process.communicate(timeout=900)
    assert process.returncode == expected_status, output
    return output


def read_csv(path):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def read_results(directory):
    return json.loads((directory / "results.json").read_text())


def assert_close(actual, expected, tolerance=1e-4):
    """Asserts an absolute error of at most `tolerance` times the largest expected magnitude."""
    assert np.shape(actual) == np.shape(expected)
    assert np.abs(np.asarray(actual) - expected).max() <= tolerance * np.abs(expected).max()
