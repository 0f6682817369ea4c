"""The sections of a classifier's report."""

import collections
from typing import Any

import numpy as np

from phantom_jax.config.options import Options
from phantom_jax.data.dataset import Dataset
from phantom_jax.data.table import TRAIN
from phantom_jax.inference.model import Model
from phantom_jax.methods.mining import mine_contexts
from phantom_jax.metrics.classification import compute_calibration_bins, compute_risk_coverage_curve
from phantom_jax.tasks.base import EvaluationResult, Results
from phantom_jax.tasks.classification.evaluation import ScoredPredictions
from phantom_jax.tasks.classification.per_class import RATE_NAMES, sort_by_recall
from phantom_jax.tasks.classification.summary import describe_error_target, describe_scored_images
from phantom_jax.tasks.sections import (
    CARDS_PER_ROW,
    MAX_PLOTTED_IMAGES,
    EmbeddingPlot,
    ImageCard,
    LineChart,
    ReportContent,
)

_CURVES = {"accuracy": "training batches", "validation_accuracy": "validation"}
_MAX_CONFUSION_CLASSES = 16
_MAX_TABLE_ROWS = 30
_MAX_TRIPLETS = 6
_MIN_BIN_FRACTION = 0.005  # The accuracy of a smaller bin is mostly sampling noise.
_MAX_REJECTED_FRACTION = 0.8


def build_report(
    model: Model, dataset: Dataset, options: Options, results: Results, evaluation: EvaluationResult
) -> ReportContent:
    """Implements `Task.build_report`."""
    values: dict[str, Any] = {"suspects": _make_issue_cards(dataset, results.get("suspects", []))}
    if "calibration" in results:
        values["error_target"] = describe_error_target(results)
    if options.method == "phantom":
        batch = dataset[dataset.get_split_indices(TRAIN)[: options.train.batch_size]]
        values["contexts"] = _make_triplet_cards(model, batch)
    if evaluation.dataset:
        values |= _build_score_sections(model, evaluation.dataset, evaluation.outputs, results)
    return ReportContent("classification.html", values, _CURVES)


def _build_score_sections(
    model: Model, dataset: Dataset, scored: ScoredPredictions, results: Results
) -> dict[str, Any]:
    labels = dataset.get_training_labels()
    predictions = np.array(model.classes, object)[scored.calibrated.predicted]

    def make_cards(indices: np.ndarray) -> list[ImageCard]:
        cards = []
        for index, pixels in zip(indices, dataset.images[indices], strict=True):
            is_correct = predictions[index] == labels[index]
            note = f"uncertainty {scored.uncertainty[index]:.2f}"
            if not is_correct:
                note += f", labeled {labels[index]}"
            path = dataset.table.path[index]
            cards.append(ImageCard(pixels, path, predictions[index], note, is_correct))
        return cards

    order = np.argsort(scored.uncertainty, kind="stable")
    # Sampled by digest, since the rows are sorted by path.
    sample = np.argsort(dataset.table.digest)[:MAX_PLOTTED_IMAGES]
    embeddings = model.embed_preprocessed(dataset.images[sample]).embeddings
    return {
        "scored_images": describe_scored_images(results),
        "class_rows": sort_by_recall(results["classes"])[:_MAX_TABLE_ROWS],
        "class_rates": RATE_NAMES,
        "calibration": _make_reliability_diagram(scored),
        "rejection": _make_rejection_chart(scored),
        "confusion": _make_confusion_matrix(labels, predictions),
        "map": EmbeddingPlot(embeddings, labels[sample], scored.calibrated.is_error[sample]),
        "least_uncertain": make_cards(order[:CARDS_PER_ROW]),
        "most_uncertain": make_cards(order[::-1][:CARDS_PER_ROW]),
    }


def _make_reliability_diagram(scored: ScoredPredictions) -> LineChart:
    lines = {}
    for name, scores in (("confidence", scored.calibrated), ("plain softmax", scored.uncalibrated)):
        fraction, confidence, accuracy = compute_calibration_bins(
            scores.confidence, scores.is_error
        )
        is_shown = fraction >= _MIN_BIN_FRACTION
        lines[name] = confidence[is_shown], accuracy[is_shown]
    return LineChart(lines, "stated probability, %", "accuracy, %", diagonal=True)


def _make_rejection_chart(scored: ScoredPredictions) -> LineChart:
    is_error = scored.calibrated.is_error
    rejected_fraction = np.arange(len(is_error)) / len(is_error)
    is_shown = rejected_fraction <= _MAX_REJECTED_FRACTION
    lines = {}
    for name, uncertainty in scored.get_uncertainty_scores().items():
        accuracy = 1 - compute_risk_coverage_curve(uncertainty, is_error)[::-1]
        lines[name.replace("_", " ")] = rejected_fraction[is_shown], accuracy[is_shown]
    return LineChart(lines, "answers rejected, %", "accuracy of the rest, %")


def _make_confusion_matrix(labels: np.ndarray, predictions: np.ndarray) -> dict[str, Any]:
    """Returns the counts among the classes that are involved in the most errors."""
    pair_counts = collections.Counter(zip(labels, predictions, strict=True))
    support = collections.Counter(labels)
    error_counts = collections.Counter[str]()
    for (label, prediction), count in pair_counts.items():
        error_counts.update(dict.fromkeys([label, prediction], 0 if label == prediction else count))
    names = sorted(name for name, _ in error_counts.most_common(_MAX_CONFUSION_CLASSES))
    rows = [(name, support[name], [pair_counts[name, other] for other in names]) for name in names]
    return {"rows": rows, "left_out": len(error_counts) - len(names)}


def _make_issue_cards(dataset: Dataset, issues: list[dict[str, Any]]) -> list[ImageCard]:
    """Locates each label issue by digest, preferring the duplicate with its file name."""
    cards = []
    paths = dataset.table.path
    for issue in issues:
        duplicates = np.flatnonzero(dataset.table.digest == issue["digest"])
        if len(duplicates):
            index = max(duplicates, key=lambda i: paths[i].endswith(issue.get("file", "")))
            [pixels] = dataset.images.read(np.array([index]))
            note = f"looks like {issue['suggested']}"
            cards.append(ImageCard(pixels, paths[index], issue["label"], note))
    return cards


def _make_triplet_cards(model: Model, batch: Dataset) -> list[list[ImageCard]]:
    """Shows some anchors of `batch` with the hardest positive and negative that training mines."""
    [means] = model.run_heads(model.extract_features(batch.images), "means")
    triplets = np.stack([np.arange(len(means)), *mine_contexts(means, batch.targets)], 1)
    pixels = list(batch.images)
    labels = batch.get_training_labels()
    roles = ("anchor", "farthest alike", "nearest other")
    return [
        [
            ImageCard(pixels[index], batch.table.path[index], labels[index], role)
            for index, role in zip(triplet, roles, strict=True)
        ]
        for triplet in triplets[:_MAX_TRIPLETS]
    ]
