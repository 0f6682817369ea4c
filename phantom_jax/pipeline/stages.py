"""Runs the stages in order: load the data, fit a model, then calibrate, evaluate and report."""

import dataclasses
import shutil
from collections.abc import Callable

import jax
import numpy as np

from phantom_jax.config.options import Options
from phantom_jax.config.request import Request
from phantom_jax.core.errors import UserError
from phantom_jax.core.logging import log_info
from phantom_jax.data.dataset import Dataset
from phantom_jax.data.loading import load_training_data
from phantom_jax.data.table import Table
from phantom_jax.encoders.spec import get_encoder_spec
from phantom_jax.inference.model import load
from phantom_jax.pipeline import finalization, resumption
from phantom_jax.pipeline.auto_config import (
    resolve_auto_config,
    resolve_data_paths,
    resolve_image_size,
    resolve_model_config,
)
from phantom_jax.pipeline.encoder_candidates import plan_encoding
from phantom_jax.pipeline.encoder_selection import FrozenModel, fit_selected_probe
from phantom_jax.pipeline.fitting import fit_frozen, fit_network
from phantom_jax.pipeline.results import RunResult, RunSetup
from phantom_jax.pipeline.reviewed_runs import read_parent_splits
from phantom_jax.report import summary
from phantom_jax.storage.run_directory import RunDirectory
from phantom_jax.storage.run_record import RunRecord, write_record
from phantom_jax.storage.training_log import remove_log
from phantom_jax.tasks.base import FitResult
from phantom_jax.tasks.registry import get_task
from phantom_jax.training import devices, distributed
from phantom_jax.training.initial_weights import (
    InitialWeights,
    load_initial_weights,
    resolve_backbone_path,
    resolve_pretrained_path,
)

_HOST_SPECIFIC_KEYS = ("data.path", "data.corrections", "data.trusted_path", "data.parent_run")


def train_run(
    request: Request,
    run_directory: RunDirectory,
    on_start: Callable[[RunSetup], None] | None = None,
) -> RunResult:
    """Starts or resumes a run, and completes all of its remaining stages.

    A finished run is not trained again. It is recalibrated if its calibration settings changed.

    Args:
        request: The requested options, in which `auto` is not yet resolved.
        run_directory: An empty or missing directory, or that of a run with the same options.
        on_start: Called once the data is loaded and checked, before any training.

    Returns:
        The results, with the data and the resolved options.

    Raises:
        RunMismatchError: `run_directory` has unrelated files, or a run with other options or data.
        TrainingInterrupted: A signal stopped the training, after a checkpoint was saved.
    """
    config = resolve_data_paths(request.config)
    config = config.override({"model.pretrained": resolve_pretrained_path(config.model.pretrained)})
    config = config.override({"model.backbone": resolve_backbone_path(config.model.backbone)})
    request = request._replace(config=config)
    _check_settings_across_processes(config)
    stored_record = resumption.load_resumable_record(run_directory, request)
    if stored_record:
        record, initial_weights = stored_record, None
    else:
        initial_weights = load_initial_weights(config.model)
        request = resolve_image_size(request, initial_weights)
        record = RunRecord(request, resolve_model_config(request.config, initial_weights))
    config = record.settings
    if config.model.tuning == "full":  # Fails before the slow decoding.
        devices.check_batch_size(config.train.batch_size)
    distributed.broadcast_json(config.to_flat_dict())  # Received by `run_worker_process`.
    stored_table = run_directory.read_splits() if stored_record else None
    dataset = load_dataset(config, stored_table)
    config = resolve_auto_config(config, dataset)
    record = record._replace(settings=config)
    if config.model.tuning == "full":
        devices.check_memory(config.train.batch_size, dataset.images.preprocessing.image_size)

    with run_directory.lock():
        if not stored_record and run_directory.config.exists():
            raise UserError(f"Another process has started a run in {run_directory.path}.")
        resumption.record_data(run_directory, dataset, stored_table)
        is_unfinished, plan = not run_directory.is_finished(), None
        if is_unfinished and config.model.tuning != "full":
            plan = plan_encoding(resumption.pin_encoder(record.request, request), config, dataset)
        setup = RunSetup(dataset, config, plan)
        if on_start:
            on_start(setup)
        if distributed.all_reduce_max(is_unfinished):
            write_record(record, run_directory.config)
            finalization.write_data_tables(dataset, run_directory)
            fit_result, record = _fit_model(record, setup, initial_weights, run_directory)
            return finalization.finalize_run(fit_result, record, run_directory)
        result = RunResult(run_directory.read_results(), dataset, config, run_directory)
        if _needs_recalibration(result, request):
            result = finalization.calibrate_and_score(load(run_directory.path), result)
        elif not run_directory.report.exists():
            finalization.rebuild_report(load(run_directory.path), result)
        write_record(record, run_directory.config)
        return result


def run_worker_process(config: Options) -> None:
    """Takes part in `train_run` as a process other than the leader. It writes no files."""
    from phantom_jax.training.loop import TrainingCallbacks, run_training_loop
    from phantom_jax.training.trainer import Trainer

    _check_settings_across_processes(config)
    local_paths = {key: config.to_flat_dict()[key] for key in _HOST_SPECIFIC_KEYS}
    config = Options.from_flat_dict(distributed.broadcast_json({}) | local_paths)
    dataset = load_dataset(config)
    if distributed.all_reduce_max(False):  # False if the leader finds the run finished.
        trainer = Trainer(resolve_auto_config(config, dataset), dataset)
        placeholder = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), trainer.get_state_shapes())
        run_training_loop(trainer, placeholder, TrainingCallbacks())


def load_dataset(config: Options, stored_table: Table | None = None) -> Dataset:
    """Reads, decodes and splits the training data.

    Args:
        config: Options after `resolve_model_config`.
        stored_table: The content of `splits.csv`, when a run is resumed.

    Returns:
        The dataset, which is checked to be equal in all processes.
    """
    if config.model.tuning != "full" and distributed.is_multi_process():
        raise UserError(f"model.tuning={config.model.tuning} uses one host. Omit --coordinator.")
    make_preprocessing = get_encoder_spec(config.model.backbone).make_preprocessing
    task, parent_table = get_task(config.task), read_parent_splits(config)
    dataset = load_training_data(config, task, make_preprocessing, stored_table, parent_table)
    table = dataset.table
    distributed.check_equal_across_processes("data", table.digest, table.split, dataset.targets)
    return dataset


def _check_settings_across_processes(config: Options) -> None:
    settings = resumption.get_training_settings(config)
    distributed.check_equal_across_processes("settings", settings.items())


def _needs_recalibration(result: RunResult, request: Request) -> bool:
    """Returns whether the command changed, or sets a value that `calibrate` has since replaced."""
    if not (calibration := result.results.get("calibration")):
        return False
    requested = resumption.get_calibration_settings(result.config)
    recorded = resumption.get_calibration_settings(result.directory.read_record().settings)
    return requested != recorded or any(
        key in request.explicit_keys and requested[key] != value
        for key, value in calibration["settings"].items()
    )


def _fit_model(
    record: RunRecord,
    setup: RunSetup,
    initial_weights: InitialWeights | None,
    run_directory: RunDirectory,
) -> tuple[FitResult, RunRecord]:
    """Returns the model, and the record with its encoder and `model.tuning` resolved."""
    config, dataset, plan = record.settings, setup.dataset, setup.encoding_plan
    if not plan:
        if not run_directory.has_checkpoint():
            initial_weights = initial_weights or load_initial_weights(config.model)
        return fit_network(config, dataset, initial_weights, run_directory), record
    if config.model.head == "probe":
        frozen = fit_selected_probe(plan, config, dataset, initial_weights)
    else:
        initial_weights = initial_weights or load_initial_weights(config.model)
        # With `auto`, the run's checkpoints and logs are reserved for the fine-tuning trial.
        directory = None if record.request.config.model.tuning == "auto" else run_directory
        fit_result = fit_frozen(config, dataset, initial_weights, directory)
        frozen = FrozenModel(fit_result, config, config.model.backbone)
    selected, record = frozen.fit_result, record._replace(settings=frozen.config)
    if config.model.tuning == "auto":
        selected, record = _try_fine_tuning(frozen, record, initial_weights, run_directory)
    write_record(record, run_directory.config)
    if config.model.tuning == "auto" and selected is frozen.fit_result:
        shutil.rmtree(run_directory.checkpoints, ignore_errors=True)
        remove_log(run_directory.path)
    return selected, record


def _try_fine_tuning(
    frozen_model: FrozenModel,
    record: RunRecord,
    initial_weights: InitialWeights | None,
    run_directory: RunDirectory,
) -> tuple[FitResult, RunRecord]:
    """Fine-tunes if the task expects a gain, and returns the better model with its record."""
    request, task = record.request, get_task(record.settings.task)
    frozen, frozen_config, backbone, reason_not_to_tune = frozen_model
    frozen_config = frozen_config.override({"model.tuning": "frozen"})
    backbone = record.trial.model.backbone if record.trial else backbone
    if not initial_weights or initial_weights.backbone != backbone:
        options = request.config.override({"model.backbone": backbone})
        initial_weights = load_initial_weights(options.model)
    trial = record.trial or task.plan_fine_tuning(
        frozen, resolve_model_config(request.config, initial_weights), request.explicit_keys
    )
    if isinstance(trial, str):
        return frozen, RunRecord(request, frozen_config, reason=trial)
    if reason_not_to_tune and not record.trial and "model.tuning" not in request.explicit_keys:
        return frozen, RunRecord(request, frozen_config, reason=reason_not_to_tune)
    encoder = get_encoder_spec(trial.model.backbone)
    size = encoder.make_preprocessing(trial.data.image_size, trial.data.resize).image_size
    preprocessing = dataclasses.replace(frozen.dataset.images.preprocessing, image_size=size)
    dataset = frozen.dataset.with_preprocessing(preprocessing)
    trial = resolve_auto_config(trial, dataset)
    write_record(record._replace(trial=trial), run_directory.config)
    description = summary.describe_model(trial, devices.describe_devices())
    log_info(f"Trying fine-tuning, at {size[0]}x{size[1]}: {description}.")
    tuned = fit_network(trial, dataset, initial_weights, run_directory)
    is_better, reason = task.compare_fine_tuning(frozen, tuned)
    if is_better:
        return tuned, RunRecord(request, trial, trial, reason)
    return frozen, RunRecord(request, frozen_config, trial, reason)
