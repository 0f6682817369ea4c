"""Training through `phantom_jax.train`."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

import phantom_jax
from phantom_jax.config.request import make_request
from phantom_jax.core.errors import UserError
from phantom_jax.core.logging import enable_logging
from phantom_jax.pipeline.stages import train_run
from phantom_jax.storage.run_directory import RunDirectory
from tests.helpers import SMALL_VIT_OVERRIDES, TINY_OVERRIDES, read_csv, read_results

pytestmark = pytest.mark.slow

NOTEBOOK_SCRIPT = f"""
import asyncio, sys, phantom_jax
async def run_cell():
    phantom_jax.train(sys.argv[1], workdir=sys.argv[2], overrides={TINY_OVERRIDES})
asyncio.run(run_cell())
"""


def test_run_exposes_results_report_and_label_issues(frozen_run):
    assert frozen_run.results == read_results(frozen_run.path)
    assert frozen_run.report.exists()
    expected = [float(row["score"]) for row in read_csv(frozen_run.path / "label_issues.csv")]
    assert [row["score"] for row in frozen_run.label_issues] == expected


@pytest.mark.unoptimized
def test_train_works_in_an_event_loop_and_prints_nothing(image_directory, finished_run, tmp_path):
    command = [sys.executable, "-c", NOTEBOOK_SCRIPT, image_directory, tmp_path]
    process = subprocess.run(command, capture_output=True, text=True)
    assert (process.returncode, process.stdout, process.stderr) == (0, "", "")
    assert read_results(tmp_path)["train_loss"] == read_results(finished_run)["train_loss"]


@pytest.mark.unoptimized
def test_stages_work_in_a_thread_and_print_no_summary(image_directory, tmp_path, capsys):
    request = make_request("classify", TINY_OVERRIDES | {"data.path": image_directory})
    setups = []

    def train_with_logging():
        with enable_logging():
            return train_run(request, RunDirectory(tmp_path), on_start=setups.append)

    with ThreadPoolExecutor(1) as executor:
        result = executor.submit(train_with_logging).result()
    assert result.results["accuracy"] == 1
    assert [setup.config for setup in setups] == [result.config]
    assert capsys.readouterr().out == ""


def test_tables_and_arrays_train_like_their_directory(
    frozen_run, fashion_directory, tmp_path, capsys
):
    def train(*data, workdir, verbose=False):
        options = {"overrides": SMALL_VIT_OVERRIDES, "verbose": verbose}
        return phantom_jax.train(*data, workdir=tmp_path / workdir, **options)

    paths = sorted(fashion_directory.glob("*/*"))
    labels = [path.parent.name for path in paths]
    table = {"Path": paths, "label": labels, "group": [np.nan] * len(paths)}
    assert train(table, workdir="table", verbose=True).results["nll"] == frozen_run.results["nll"]
    assert "accuracy" in capsys.readouterr().out

    images = np.stack([np.asarray(Image.open(path)) for path in paths])
    _, targets = np.unique(labels, return_inverse=True)
    run = train(images, targets, workdir="arrays")
    # Folds follow the files' digests, so the reference is a directory of the stored files.
    stored_paths = sorted(run.path.glob("inputs/*.png"))
    for path, image, target in zip(stored_paths, images, targets, strict=True):
        np.testing.assert_array_equal(Image.open(path).convert("L"), image)
        (directory := tmp_path / "stored" / str(target)).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, directory)
    expected = train(tmp_path / "stored", workdir="directory").model.predict(paths)
    np.testing.assert_array_equal(run.model.predict(images).probabilities, expected.probabilities)
    assert train((images, targets), workdir="arrays").results == run.results
    with pytest.raises(UserError, match="relabeled"):
        train(images, targets[::-1], workdir="arrays")
    with pytest.raises(UserError, match=r"240.*239|239.*240"):
        train(images, targets[1:], workdir="mismatched")
