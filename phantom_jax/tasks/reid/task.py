"""`ReidTask`: the model embeds images, and is tested on identities that it was not trained on."""

import dataclasses
import shlex
from pathlib import Path

import numpy as np

from phantom_jax.config.options import Options
from phantom_jax.core.errors import UserError
from phantom_jax.data.dataset import Dataset
from phantom_jax.data.splits.near_duplicates import assign_duplicate_groups
from phantom_jax.data.splits.sampling import BatchSampler
from phantom_jax.data.table import TEST_SPLITS, TRAIN, Table
from phantom_jax.inference.model import Model
from phantom_jax.storage.run_directory import RunDirectory
from phantom_jax.tasks.base import (
    EvaluationResult,
    FitResult,
    NextStep,
    Results,
    Task,
    TrainingDefaults,
    make_review_step,
)
from phantom_jax.tasks.intervals import has_wide_interval
from phantom_jax.tasks.reference_statistics import add_typicality
from phantom_jax.tasks.reid import evaluation, fine_tuning, report_content, splits
from phantom_jax.tasks.reid.calibration import fit_impostor_scores
from phantom_jax.tasks.reid.label_issues import list_identity_issues
from phantom_jax.tasks.reid.sampling import IdentityBatchSampler


class ReidTask(Task):
    """Open-set re-identification. See `Task` for the methods."""

    name = "reid"
    label_noun = "identities"
    training_label_noun = "training identities"
    headline_metrics = {"rank-1": "rank1", "mAP": "map"}  # noqa: RUF012
    has_identity_labels = True
    corrects_before_splitting = True
    supports_cross_validation = False

    complete_splits = staticmethod(splits.complete_reid_splits)
    prepare_test = staticmethod(splits.assign_queries_and_gallery)
    validate = staticmethod(evaluation.validate_embedder)
    plan_fine_tuning = staticmethod(fine_tuning.plan_fine_tuning)
    compare_fine_tuning = staticmethod(fine_tuning.compare_fine_tuning)
    compare_runs = staticmethod(evaluation.compare_runs)
    describe_scores = staticmethod(evaluation.describe_scores)
    build_report = staticmethod(report_content.build_report)

    def select_classes(self, table: Table) -> list[str]:
        return sorted(set(table.label[table.split == TRAIN]))

    def get_model_classes(self, classes: list[str]) -> list[str]:
        return []  # A saved model does not disclose the names of its training identities.

    def group_evaluation_data(self, dataset: Dataset) -> Dataset:
        table = assign_duplicate_groups(dataset.table, dataset.images, include_bursts=True)
        return dataclasses.replace(dataset, table=table)

    def make_sampler(
        self, options: Options, indices: np.ndarray, targets: np.ndarray
    ) -> BatchSampler:
        batch_size = options.train.batch_size
        images_per_identity = options.reid.images_per_identity
        return IdentityBatchSampler(indices, targets, batch_size, images_per_identity, options.seed)

    def supports_frozen(self, options: Options) -> bool:
        # No other method has a frozen form with useful accuracy.
        return options.method == "ce" and not options.model.masked

    def select_head(self, options: Options) -> str:
        is_frozen = options.model.tuning != "full"
        return "whitened" if is_frozen and self.supports_frozen(options) else "neck"

    def get_training_defaults(self, image_size: tuple[int, int]) -> TrainingDefaults:
        # A standing person is roughly symmetric, whereas an animal's flanks differ. Learning rates
        # are higher than a classifier's, since early blocks must learn individuals too.
        height, width = image_size
        return TrainingDefaults(7e-4, 5e-5, weight_decay=5e-4, mirror=height >= 1.5 * width)

    def fit_statistics(
        self, fit_result: FitResult, run_directory: RunDirectory
    ) -> tuple[Model, Results]:
        dataset = fit_result.dataset
        model = add_typicality(fit_result.model, dataset)
        model = model.replace_fitted(match_thresholds=fit_impostor_scores(model, dataset))
        columns, results = list_identity_issues(model, dataset)
        run_directory.write_label_issues(columns, dataset.table)
        return model, results

    def check_recalibration(self) -> None:
        raise UserError("calibrate is for classifiers. For re-ID, identify has --false-match-rate.")

    def evaluate(
        self, model: Model, dataset: Dataset, output_directory: Path, rerank: bool = False
    ) -> EvaluationResult:
        indices = dataset.get_split_indices(*TEST_SPLITS)
        return evaluation.evaluate_embedder(model, dataset, indices, output_directory, rerank)

    def choose_next_step(self, results: Results, run_directory: RunDirectory) -> NextStep:
        if not results["queries"] or has_wide_interval(results, "rank1"):
            return NextStep("add identities with several images each, for a more precise score")
        return make_review_step(results, run_directory) or NextStep(
            "identify new images",
            f"phantom-jax identify --model={shlex.quote(str(run_directory.path))} "
            "--gallery=KNOWN --input=IMAGES --output=matches.csv",
        )
