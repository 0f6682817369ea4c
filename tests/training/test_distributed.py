"""Training on several devices and in several processes."""

import shutil
import socket

import jax
import numpy as np
import pytest

from tests.helpers import (
    assert_close,
    make_tiny_run_arguments,
    read_results,
    read_training_curve,
    read_weight_bytes,
    run_cli,
    start_process,
    wait_for_checkpoint,
    wait_for_exit,
)
from tests.training.compute_sharded_gradients import OUTPUT_NAMES, OVERRIDES_BY_METHOD
from tests.training.helpers import make_trainer


@pytest.mark.slow
@pytest.mark.unoptimized
def test_gradients_are_equal_on_one_and_four_devices(image_directory, tmp_path):
    process = start_process(
        image_directory,
        tmp_path / "outputs.npz",
        devices=4,
        module="tests.training.compute_sharded_gradients",
    )
    wait_for_exit(process)
    outputs = dict(np.load(tmp_path / "outputs.npz"))
    for method in OVERRIDES_BY_METHOD:
        for name in OUTPUT_NAMES:
            single, sharded = outputs[f"{method} {name}"]
            assert_close(sharded, single, 1e-4)


def start_two_processes(image_directory, run_directory, overrides=None):
    """Returns the leader and the worker. The worker's `--workdir` is a sibling named `worker`."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        flags = [f"--coordinator=127.0.0.1:{server.getsockname()[1]}", "--processes=2"]
    return [
        start_process(
            *make_tiny_run_arguments(image_directory, workdir, overrides),
            *flags,
            f"--process={process_index}",
        )
        for process_index, workdir in enumerate([run_directory, run_directory.with_name("worker")])
    ]


@pytest.mark.slow
@pytest.mark.unoptimized
def test_two_processes_resume_after_a_kill_and_equal_one_process(image_directory, tmp_path):
    run, reference = tmp_path / "run", tmp_path / "reference"
    leader, worker = start_two_processes(image_directory, run, {"train.checkpoint_every_steps": 2})
    wait_for_checkpoint(leader, run, 4)
    worker.kill()
    worker.communicate()
    assert "Traceback" not in wait_for_exit(leader, expected_status=1)
    single_device_run = shutil.copytree(run, tmp_path / "single_device")

    leader, worker = start_two_processes(image_directory, run)
    reference_process = start_process(
        *make_tiny_run_arguments(image_directory, reference), devices=2
    )
    assert "Resuming from step" in wait_for_exit(leader)
    assert "Test" not in wait_for_exit(worker)
    assert not (tmp_path / "worker").exists()
    wait_for_exit(reference_process)
    assert read_weight_bytes(run) == read_weight_bytes(reference)
    assert read_training_curve(run) == read_training_curve(reference)

    run_cli(*make_tiny_run_arguments(image_directory, single_device_run))
    expected_loss = read_training_curve(run)[-1][1]
    assert read_results(single_device_run)["train_loss"] == pytest.approx(expected_loss, rel=0.05)


def test_each_process_reads_only_its_shard(image_directory, monkeypatch):
    trainer = make_trainer({"data.path": image_directory})
    global_batch = trainer.get_batch(3)
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr(jax, "process_index", lambda: 1)
    np.testing.assert_array_equal(trainer.get_batch(3).inputs, global_batch.inputs[:, 8:])
