"""Scores a classifier on labeled images, and writes its predictions."""

from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from phantom_jax.core.errors import UserError, format_truncated_list
from phantom_jax.core.outputs import rewrite_csv
from phantom_jax.data.dataset import Dataset, encode_labels
from phantom_jax.data.splits.assignment import compute_group_ids
from phantom_jax.data.table import TEST, TRAIN, VALIDATION
from phantom_jax.estimators.calibration import Calibration, RawOutputs
from phantom_jax.estimators.temperature import softmax
from phantom_jax.inference.model import Classifier, Model, require_classifier
from phantom_jax.inference.prediction_columns import PredictionColumns
from phantom_jax.metrics.classification import PerImageScores, score_error_ranking
from phantom_jax.storage import schema
from phantom_jax.storage.out_of_fold import OutOfFoldOutputs
from phantom_jax.tasks.base import EvaluationResult, Results
from phantom_jax.tasks.classification.per_class import (
    ClassScores,
    score_classes,
    write_class_scores,
)
from phantom_jax.tasks.intervals import bootstrap_intervals, combine_intervals, score_rate

_SCORED_ON_KEYS = {TRAIN: "out_of_fold", VALIDATION: "validation", TEST: "test"}


class ScoredPredictions(NamedTuple):
    """Per-image scores and uncertainty signals, each of shape `[n]`.

    Attributes:
        calibrated: The scores of the calibrated probabilities.
        uncalibrated: The scores of the softmax at temperature 1.
        top_softmax: One minus the highest uncalibrated probability.
        covered: Whether the prediction set contains the label.
    """

    calibrated: PerImageScores
    uncalibrated: PerImageScores
    uncertainty: np.ndarray
    top_softmax: np.ndarray
    variance: np.ndarray
    abstain: np.ndarray
    atypical: np.ndarray
    covered: np.ndarray
    set_size: np.ndarray

    def get_uncertainty_scores(self) -> dict[str, np.ndarray]:
        """Returns the error-ranking signals that the model provides, by name."""
        signals = {name: getattr(self, name) for name in ("uncertainty", "top_softmax", "variance")}
        return {name: values for name, values in signals.items() if not np.isnan(values).any()}


def validate_classifier(model: Model, dataset: Dataset) -> dict[str, float]:
    """Implements `Task.validate`, against labels that include any `data.label_noise`."""
    validation = dataset[dataset.get_split_indices(VALIDATION)]
    if not len(validation.table):
        return {}

    def score_chunk(outputs: RawOutputs, chunk: slice) -> PerImageScores:
        probabilities = softmax(outputs.logits.astype(float))
        return PerImageScores.from_probabilities(probabilities, validation.targets[chunk])

    scores = require_classifier(model).map_output_batches(validation.images, score_chunk)
    return {f"validation_{name}": scores.aggregate()[name] for name in ("accuracy", "nll")}


def evaluate_classifier(
    model: Classifier,
    dataset: Dataset,
    indices: np.ndarray,
    output_directory: Path,
    out_of_fold: OutOfFoldOutputs | None = None,
) -> EvaluationResult:
    """Scores the rows whose label is one of the model's classes.

    Args:
        model: The classifier.
        dataset: Labeled images.
        indices: The rows to evaluate, shape `[n]`.
        output_directory: Receives `per_class.csv` for the scored rows, and `predictions.csv` for
            the test rows, which `predict` reproduces, or for all rows if none is a test row.
        out_of_fold: Outputs that replace the model's own on training rows.

    Returns:
        The result, with `ScoredPredictions` as its `outputs`.

    Raises:
        UserError: No label is one of the model's classes.
    """
    indices = indices[np.argsort(dataset.table.path[indices])]
    table = dataset.table[indices]
    targets = encode_labels(table.label, model.classes)
    is_known = targets >= 0
    if len(indices) and not is_known.any():
        raise UserError(
            f"The model knows none of these classes ({format_truncated_list(dataset.classes)}). "
            f"Use data with the model's classes: {format_truncated_list(model.classes)}."
        )
    predictions, scored = model.map_output_batches(
        dataset.images[indices],
        lambda outputs, chunk: _score_chunk(
            model, _substitute_out_of_fold(outputs, indices[chunk], out_of_fold), targets[chunk]
        ),
    )
    columns = {
        "path": table.path,
        **schema.to_stored(predictions, schema.PREDICTION_COLUMNS),
        "label": table.label,
    }
    listed = table.split == TEST if TEST in table.split else slice(None)
    rewrite_csv(output_directory / "predictions.csv", {k: v[listed] for k, v in columns.items()})

    scored, targets = jax.tree.map(lambda values: values[is_known], (scored, targets))
    splits = table.split[is_known]
    group_ids = compute_group_ids(table[is_known]) if len(indices) else indices
    class_scores = score_classes(
        scored.calibrated.predicted, targets, scored.abstain, group_ids, model.classes
    )
    write_class_scores(class_scores, output_directory / "per_class.csv")
    counts = {
        "images": len(targets),
        "images_of_unknown_classes": int((~is_known).sum()),
        "scored_on": {key: int(np.sum(splits == split)) for split, key in _SCORED_ON_KEYS.items()},
    }
    if not len(indices):
        return EvaluationResult(counts)
    scores = _aggregate_scores(scored, group_ids, class_scores)
    if (is_test := splits == TEST).any():
        accuracy = score_rate("accuracy", ~scored.calibrated.is_error[is_test], group_ids[is_test])
        scores["test_split"] = accuracy | {"images": int(is_test.sum())}
    return EvaluationResult(scores | counts, dataset[indices[is_known]], scored)


def _substitute_out_of_fold(
    outputs: RawOutputs, indices: np.ndarray, out_of_fold: OutOfFoldOutputs | None
) -> RawOutputs:
    """Returns the `outputs` of the rows `indices`, with out-of-fold values where those exist."""
    if out_of_fold is None:
        return outputs
    _, target, source = np.intersect1d(indices, out_of_fold.rows, return_indices=True)
    outputs = RawOutputs(*map(np.array, outputs))
    outputs.logits[target] = out_of_fold.logits[source]
    outputs.familiarity[target] = out_of_fold.familiarity[source]
    return outputs


def _score_chunk(
    model: Classifier, outputs: RawOutputs, targets: np.ndarray
) -> tuple[PredictionColumns, ScoredPredictions]:
    predictions = model.make_predictions(outputs)
    uncalibrated, one_minus_confidence, _ = Calibration().compute_probabilities_and_signals(outputs)
    return PredictionColumns.from_predictions(predictions, model.classes), ScoredPredictions(
        calibrated=PerImageScores.from_probabilities(predictions.probabilities, targets),
        uncalibrated=PerImageScores.from_probabilities(uncalibrated, targets),
        uncertainty=predictions.uncertainty,
        top_softmax=one_minus_confidence,
        variance=predictions.variance,
        abstain=predictions.abstain,
        atypical=predictions.atypical,
        covered=predictions.prediction_sets[np.arange(len(targets)), targets],
        set_size=predictions.prediction_sets.sum(1),
    )


def _aggregate_scores(
    scored: ScoredPredictions, group_ids: np.ndarray, class_scores: ClassScores
) -> Results:
    is_error = scored.calibrated.is_error
    is_answered = ~scored.abstain
    rankings = {
        name: score_error_ranking(values, is_error)
        for name, values in scored.get_uncertainty_scores().items()
    }
    supported_classes = [scores for scores in class_scores.values() if scores["images"]]
    recalls = [scores["recall"] for scores in supported_classes]
    recall_intervals = [scores["recall_interval"] for scores in supported_classes]
    return {
        **scored.calibrated.aggregate(),
        **score_rate("accuracy", ~is_error, group_ids),
        "balanced_accuracy": float(np.mean(recalls)),
        "balanced_accuracy_interval": combine_intervals(recalls, recall_intervals),
        **{name: rankings["uncertainty"][name] for name in ("error_auroc", "aurc")},
        **score_rate("answered", is_answered, group_ids),
        **score_rate("answered_error", is_error[is_answered], group_ids[is_answered]),
        **score_rate("set_coverage", scored.covered, group_ids),
        "set_size": float(scored.set_size.mean()),
        **score_rate("atypical", scored.atypical, group_ids),
        **bootstrap_intervals(scored.calibrated, scored.uncertainty, scored.set_size, group_ids),
        "uncalibrated": scored.uncalibrated.aggregate(),
        "rankings": rankings,
        "classes": class_scores,
    }
