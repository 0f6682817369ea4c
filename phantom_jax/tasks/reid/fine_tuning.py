"""`model.tuning=auto` for re-identification."""

from collections.abc import Collection

import numpy as np

from phantom_jax.config.options import Options
from phantom_jax.data.loading import select_image_size
from phantom_jax.data.table import TRAIN
from phantom_jax.tasks import fine_tuning
from phantom_jax.tasks.base import FitResult
from phantom_jax.tasks.reid.evaluation import compute_validation_scores

_MIN_TRAINING_IMAGES = 1000
_MIN_TRAINING_SAMPLES = 15_000  # The total size of all batches.
_BUDGET_MULTIPLIER = 2  # Relative to a classifier.


def plan_fine_tuning(
    frozen: FitResult, options: Options, explicit_keys: Collection[str]
) -> Options | str:
    """Implements `Task.plan_fine_tuning`, from the validation mAP."""
    dataset = frozen.dataset
    training_count = len(dataset.get_split_indices(TRAIN))
    if training_count < _MIN_TRAINING_IMAGES or not len(scores := _score_queries(frozen)):
        return (
            f"fine-tuning needs {_MIN_TRAINING_IMAGES:,} training images, and identities to "
            "validate on"
        )
    quality = f"their validation mAP is {scores.mean():.0%}"
    if reason := fine_tuning.find_reason_to_skip(1 - scores.mean(), len(scores), "queries"):
        return f"{quality}, {reason}"
    image_size = dataset.images.preprocessing.image_size
    if options.data.image_size == "auto":
        image_size = select_image_size(dataset.table.path.tolist(), frozen=False)
    plan = options.override({"model.tuning": "full", "data.image_size": image_size})
    if "train.steps" in explicit_keys:
        return plan
    affordable_count = _BUDGET_MULTIPLIER * fine_tuning.count_affordable_samples(plan)
    if affordable_count >= fine_tuning.count_requested_samples(plan, training_count):
        return plan
    if affordable_count < _MIN_TRAINING_SAMPLES:
        return f"{quality}, {fine_tuning.describe_exceeded_budget(training_count)}"
    return plan.override({"train.steps": int(affordable_count / plan.train.batch_size)})


def compare_fine_tuning(frozen: FitResult, tuned: FitResult) -> tuple[bool, str]:
    """Implements `Task.compare_fine_tuning`, by the average precision of each validation query."""
    return fine_tuning.compare_paired_scores(
        _score_queries(frozen), _score_queries(tuned), "queries, fine-tuning got an mAP of"
    )


def _score_queries(fit_result: FitResult) -> np.ndarray:
    scores = compute_validation_scores(fit_result.model, fit_result.dataset)
    return scores.average_precision if scores else np.zeros(0)
