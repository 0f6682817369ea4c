"""Scores a classifier against the labels that its data had before `data.corrections`."""

import numpy as np

from phantom_jax.data.dataset import Dataset, encode_labels
from phantom_jax.data.parent_run import infer_class_renames, match_rows
from phantom_jax.data.splits.assignment import compute_group_ids
from phantom_jax.data.table import TRAIN
from phantom_jax.estimators.confidence_bounds import compute_clustered_interval
from phantom_jax.inference.model import Classifier
from phantom_jax.tasks.base import Results
from phantom_jax.tasks.classification.row_selection import ScoredRows


def score_before_review(model: Classifier, dataset: Dataset, scored: ScoredRows) -> Results:
    """Returns the `before_review` entry of `results.json`, or {} if no scored label changed.

    Args:
        model: The classifier that was trained with the corrections.
        dataset: The corrected data.
        scored: The rows of the run's accuracy. Images that were dropped from the same splits are
            scored too, unless the model trained on a near-duplicate or a member of their group.
    """
    if not (original := dataset.before_review):
        return {}
    table = original.table
    group_ids = compute_group_ids(table)
    indices = match_rows(table, dataset.table)
    is_dropped = indices < 0
    is_leaked = np.isin(group_ids, group_ids[~is_dropped & (table.split == TRAIN)])
    is_in_scored_split = np.isin(table.split, list(set(dataset.table.split[scored.rows])))
    is_scored = np.isin(indices, scored.rows) | (is_dropped & is_in_scored_split & ~is_leaked)
    old_labels = table.label
    new_labels = np.append(dataset.table.label, "")[indices]
    if (old_labels == new_labels)[is_scored].all():
        return {}

    predictions = np.full(len(dataset.table) + 1, -1)  # The last entry is for dropped rows.
    if scored.out_of_fold:
        predictions[scored.out_of_fold.rows] = scored.out_of_fold.logits.argmax(1)
    predictions = predictions[indices]
    if (is_pending := is_scored & (predictions < 0)).any():
        images = original[is_pending].with_preprocessing(dataset.images.preprocessing).images
        predictions[is_pending] = model.predict_class_indices(images)
    label_pairs = zip(old_labels[~is_dropped], new_labels[~is_dropped], strict=True)
    renames = infer_class_renames(label_pairs, model.classes)
    targets = encode_labels(np.array([renames.get(x, x) for x in old_labels]), model.classes)
    is_correct = (predictions == targets)[is_scored]
    scores = {
        "accuracy": float(is_correct.mean()),
        "accuracy_interval": compute_clustered_interval(is_correct, group_ids[is_scored]),
        "images": len(is_correct),
    }
    return {"before_review": scores}
