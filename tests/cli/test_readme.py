"""Runs the README's commands from a built wheel, outside the checkout, on miniature data."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest

from tests.helpers import ROOT, read_csv, write_class_directories, write_image

# The default configs keep their encoder. Only the configs that train on pixels are shortened.
DEFAULT_CONFIG_FLAGS = ("--config=classify", "--config=reid")
DEFAULT_CONFIG_OVERRIDES = {"data.image_size": "28,28"}
PIXEL_TRAINING_OVERRIDES = {
    "model.backbone": "convnet",
    "model.pretrained": "none",
    "data.image_size": "16,16",
    "train.steps": 4,
}
RUNNER_SCRIPT = """
import shlex, sys, phantom_jax.main
assert phantom_jax.main.__file__.startswith(sys.argv[1])
for line in sys.argv[2:]:
    phantom_jax.main.dispatch(shlex.split(line))
"""


def build_and_unpack_wheel(directory):
    source_directory = directory / "source"
    for name in ("phantom_jax", "configs"):
        shutil.copytree(ROOT / name, source_directory / name)
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source_directory)
    command = [sys.executable, "-c", "from setuptools import build_meta as b; b.build_wheel('..')"]
    subprocess.run(command, cwd=source_directory, check=True, capture_output=True)
    [wheel_path] = directory.glob("*.whl")
    with zipfile.ZipFile(wheel_path) as archive:
        archive.extractall(directory / "site")
    return directory / "site"


def iterate_readme_commands():
    text = (ROOT / "README.md").read_text().replace("\\\n", "")
    [quick_start] = re.findall(r"set -- (.*)", (ROOT / "launch" / "run.sh").read_text())
    for line in re.findall(r"^launch/run\.sh([^#\n]*)", text, re.MULTILINE):
        arguments = shlex.split(line.strip() or quick_start)
        if arguments[0].startswith("--config"):
            is_default = arguments[0] in DEFAULT_CONFIG_FLAGS
            overrides = DEFAULT_CONFIG_OVERRIDES if is_default else PIXEL_TRAINING_OVERRIDES
            arguments += [f"--config.{key}={value}" for key, value in overrides.items()]
        if arguments[0] == "label":  # Without these flags, it would serve its page.
            arguments += ["--count=5", "--output=next.csv", "--config.model.backbone=dinov2_small"]
            arguments += [f"--config.{key}={x}" for key, x in DEFAULT_CONFIG_OVERRIDES.items()]
        if arguments[0] != "review":  # It runs until it is stopped; tests/web covers it.
            yield shlex.join(arguments)


@pytest.mark.slow
def test_readme_commands_run_from_a_wheel(tmp_path):
    site_directory = build_and_unpack_wheel(tmp_path)
    # With fewer than 67 correct predictions, `classify` would download its second encoder too.
    for seed, (name, count) in enumerate({"photos": 25, "new_photos": 10, "unlabeled": 10}.items()):
        write_class_directories(tmp_path / name, count, seed)
    for identity, color in enumerate(50 + 150 * np.array(list(np.ndindex(2, 2, 2)))):
        for index in range(5):
            directory = tmp_path / "cows" / str(identity) if index else tmp_path / "today"
            write_image(directory / f"{identity}-{index}.jpg", [identity, index], color)

    command = [sys.executable, "-c", RUNNER_SCRIPT, site_directory, *iterate_readme_commands()]
    environment = os.environ | {"PYTHONPATH": site_directory}
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)

    run_names = {path.parent.name for path in tmp_path.glob("runs/*/report.html")}
    assert run_names == {"quickstart", "mine", "cows"}
    for name in ("mine", "cows"):
        description = json.loads((tmp_path / "runs" / name / "model" / "model.json").read_text())
        assert description["architecture"]["backbone"] == "dinov2_small"
    outputs = ("answers.csv", "next.csv", "names.csv", "groups.csv")
    assert [len(read_csv(tmp_path / name)) for name in outputs] == [30, 5, 8, 8]
    for row in read_csv(tmp_path / "answers.csv"):
        assert f"/{row['prediction']}/" in row["path"]
    assert (tmp_path / "exported" / "model.onnx").exists()
    assert (site_directory / "phantom_jax/web/static/page.js").exists()
    assert (site_directory / "phantom_jax/storage/format_1_configs.json").exists()
