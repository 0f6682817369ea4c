"""Finds the labels of a classification run that are likely to be wrong."""

from collections.abc import Callable

import numpy as np

from phantom_jax.data.dataset import Dataset
from phantom_jax.data.table import TEST, TRAIN
from phantom_jax.estimators.label_noise import LabelIssues, fit_label_noise
from phantom_jax.estimators.temperature import get_max_fit_images
from phantom_jax.inference.model import Classifier
from phantom_jax.ops.folds import group_indices_by_value, label_connected_components
from phantom_jax.tasks.base import Results
from phantom_jax.tasks.label_issue_table import make_issue_columns

_REFERENCE_QUANTILE = 0.8


def list_label_issues(
    model: Classifier,
    dataset: Dataset,
    out_of_fold: Callable[[np.ndarray], np.ndarray] | None,
    self_confidence: np.ndarray | None,
) -> tuple[dict[str, np.ndarray], Results]:
    """Scores every label of `dataset`.

    Args:
        model: The trained classifier, which scores the held-out labels.
        dataset: Its data.
        out_of_fold: Scores the training labels of a frozen model. See `FitResult`.
        self_confidence: Scores the training labels of a fine-tuned network, which memorizes wrong
            labels only late in training. See `FitResult`.

    Returns:
        The columns of `label_issues.csv`, and entries for `results.json`.
    """
    table, labels = dataset.table, dataset.targets
    is_training = table.split == TRAIN
    is_test = table.split == TEST

    def compute_logits(indices: np.ndarray) -> np.ndarray:
        logits = np.empty((len(indices), len(model.classes)), np.float32)
        is_out_of_fold = is_training[indices] & bool(out_of_fold)
        images = dataset.images[indices[~is_out_of_fold]]
        logits[~is_out_of_fold] = model.compute_raw_outputs(images).logits
        if out_of_fold:
            logits[is_out_of_fold] = out_of_fold(indices[is_out_of_fold])
        return logits

    is_eligible = ~is_test
    if not out_of_fold and (is_eligible & ~is_training).any():
        is_eligible &= ~is_training
    duplicate_ids = label_connected_components(table.digest, table.duplicate_group)
    _, distinct = np.unique(duplicate_ids, return_index=True)
    max_images = get_max_fit_images(len(model.classes))
    # Rows are sorted by digest, so a prefix is a random sample.
    sample = np.intersect1d(np.flatnonzero(is_eligible), distinct)[:max_images]
    noise = fit_label_noise(compute_logits(sample), labels[sample])
    score, flagged, suggested = noise.find_issues(compute_logits, labels)
    if self_confidence is not None:
        visited = np.flatnonzero(is_training & ~np.isnan(self_confidence))
        # Relative to its class, or every image of a rare or hard class would be flagged.
        for members in group_indices_by_value(labels[visited]):
            confidence = self_confidence[visited[members]]
            reference = np.quantile(confidence, _REFERENCE_QUANTILE) + 1e-12
            score[visited[members]] = (1 - confidence / reference).clip(0, 1)
        top_indices = visited[np.argsort(-score[visited])[: round(noise.rate * len(visited))]]
        flagged[visited] = False
        flagged[top_indices] = score[top_indices] > 0.5
        for indices in np.array_split(np.flatnonzero(flagged), flagged.sum() // max_images + 1):
            logits = compute_logits(indices)
            logits[np.arange(len(indices)), labels[indices]] = -np.inf
            suggested[indices] = logits.argmax(1)
        issues = LabelIssues(score, flagged, suggested)
        score, flagged, _ = noise.unflag_rare_classes(issues, labels)

    names = np.array(dataset.classes, object)
    issues = LabelIssues(score, flagged, names[suggested])
    columns, results = make_issue_columns(table.replace(label=names[labels]), issues)
    estimate = {"estimated_label_noise": noise.rate, "label_noise_is_rough": noise.is_unreliable}
    return columns, estimate | results
