"""`model.tuning=auto` for a classifier."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np

from phantom_jax.config.options import Options
from phantom_jax.data.dataset import Dataset
from phantom_jax.data.images.preprocessing import compute_median_size
from phantom_jax.data.table import TRAIN, VALIDATION
from phantom_jax.encoders.spec import get_encoder_spec
from phantom_jax.estimators.temperature import fit_temperature
from phantom_jax.inference.model import require_classifier
from phantom_jax.tasks import fine_tuning
from phantom_jax.tasks.base import FitResult

_MIN_EPOCHS = 3
_TRANSFORMER_EPOCHS = 8
_TRANSFORMER_BLOCKS = 4
# For thumbnails, the budget is better spent on epochs than on more pixels.
_MAX_UPSCALING = 2.4
_MIN_IMAGE_SIDE = 70


def plan_fine_tuning(
    frozen: FitResult, options: Options, explicit_keys: Collection[str]
) -> Options | str:
    """Implements `Task.plan_fine_tuning`, from the cross-validated error rate."""
    dataset = frozen.dataset
    targets = dataset.targets[dataset.get_split_indices(TRAIN)]
    if np.unique(targets).size == len(targets):
        return "one training image for each class is too few to show a gain"
    error_rate = _estimate_error_rate(frozen)
    quality = (
        f"they are right for about {1 - error_rate:.0%} of the training images, cross-validated"
    )
    validation_count = len(dataset.get_split_indices(VALIDATION))
    if reason := fine_tuning.find_reason_to_skip(error_rate, validation_count, "images"):
        return f"{quality}, {reason}"
    plan = options.override(_select_overrides(options, dataset, explicit_keys))
    affordable_count = fine_tuning.count_affordable_samples(plan)
    if affordable_count >= fine_tuning.count_requested_samples(plan, len(targets)):
        return plan
    if (epochs := int(affordable_count / len(targets))) < _MIN_EPOCHS:
        return f"{quality}, {fine_tuning.describe_exceeded_budget(len(targets))}"
    return plan.override({"train.epochs": epochs, "train.steps": 0})


def compare_fine_tuning(frozen: FitResult, tuned: FitResult) -> tuple[bool, str]:
    """Implements `Task.compare_fine_tuning`, by the accuracy on each validation image."""
    return fine_tuning.compare_paired_scores(
        _score_validation_images(frozen), _score_validation_images(tuned), "labels, fine-tuning got"
    )


def _select_overrides(
    options: Options, dataset: Dataset, explicit_keys: Collection[str]
) -> dict[str, Any]:
    """Selects the image size, tuned blocks and epochs, unless the user has set them."""
    image_size = dataset.images.preprocessing.image_size
    is_transformer = get_encoder_spec(options.model.backbone).is_transformer
    overrides: dict[str, Any] = {"model.tuning": "full", "data.image_size": image_size}
    if "data.image_size" not in explicit_keys:
        median_side = math.sqrt(math.prod(compute_median_size(dataset.table.path.tolist())))
        max_side = max(_MAX_UPSCALING * median_side, _MIN_IMAGE_SIDE)
        scale = min(max_side / math.sqrt(math.prod(image_size)), 1)
        overrides["data.image_size"] = tuple(round(scale * side) for side in image_size)
    if options.model.tuned_blocks == "auto":
        overrides["model.tuned_blocks"] = _TRANSFORMER_BLOCKS if is_transformer else 0
    if "train.epochs" not in explicit_keys and is_transformer:
        overrides["train.epochs"] = _TRANSFORMER_EPOCHS
    return overrides


def _estimate_error_rate(frozen: FitResult) -> float:
    """Returns the out-of-fold error rate, corrected for symmetric label noise."""
    indices, logits = frozen.sample_out_of_fold_logits()
    targets = frozen.dataset.targets[indices]
    class_count = logits.shape[1]
    _, noise_rate = fit_temperature(logits, targets, estimate_noise=True, regularization=0.1)
    excess_disagreement = max(np.mean(logits.argmax(1) != targets) - noise_rate, 0)
    return float(excess_disagreement / (1 - noise_rate * class_count / (class_count - 1)))


def _score_validation_images(fit_result: FitResult) -> np.ndarray:
    """Returns 1.0 for each correctly classified validation image, and 0.0 for the others."""
    validation = fit_result.dataset[fit_result.dataset.get_split_indices(VALIDATION)]
    predictions = require_classifier(fit_result.model).predict_class_indices(validation.images)
    return (predictions == validation.targets).astype(float)
