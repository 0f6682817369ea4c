"""Selects the rows that a classifier's scores are computed from."""

from typing import NamedTuple

import numpy as np

from phantom_jax.data.dataset import Dataset
from phantom_jax.data.splits.assignment import compute_group_ids
from phantom_jax.data.table import TEST, TRAIN, VALIDATION
from phantom_jax.storage.out_of_fold import OutOfFoldOutputs


class ScoredRows(NamedTuple):
    """The rows to score, and the outputs that replace the final model's on training rows."""

    rows: np.ndarray
    out_of_fold: OutOfFoldOutputs | None = None


def select_scored_rows(
    dataset: Dataset,
    out_of_fold: OutOfFoldOutputs | None,
    test_only: bool,
    used_for_selection: bool,
) -> ScoredRows:
    """Returns every row that has a prediction from a model that was not fitted on it.

    A model without `out_of_fold` outputs is calibrated on its validation split alone, so that split
    is scored only if there is no test split.

    Args:
        dataset: The run's data.
        out_of_fold: Cross-validated outputs of training rows, if the run has any.
        test_only: Whether the user supplied the test split. It may then come from another
            distribution, so it is not pooled with other rows.
        used_for_selection: Whether the validation split selected the checkpoint or the model,
            which biases its score.
    """
    if (test_only or out_of_fold is None) and len(dataset.get_split_indices(TEST)):
        return ScoredRows(dataset.get_split_indices(TEST))
    held_out_splits = [TEST] if used_for_selection else [VALIDATION, TEST]
    held_out = dataset.get_split_indices(*held_out_splits)
    if out_of_fold is None:
        return ScoredRows(held_out)
    # The stored outputs have one row for each digest, which byte-identical files share.
    index_by_digest = {x: i for i, x in enumerate(dataset.table.digest[out_of_fold.rows])}
    rows = _find_cross_validated_rows(dataset)
    indices = np.array([index_by_digest.get(x, -1) for x in dataset.table.digest[rows]], int)
    rows, indices = rows[indices >= 0], indices[indices >= 0]
    outputs = OutOfFoldOutputs(rows, out_of_fold.logits[indices], out_of_fold.familiarity[indices])
    return ScoredRows(np.union1d(held_out, rows), outputs)


def _find_cross_validated_rows(dataset: Dataset) -> np.ndarray:
    """Returns the training rows whose class keeps an example when their own group is left out."""
    rows = dataset.get_split_indices(TRAIN)
    targets = dataset.targets[rows]
    group_ids = compute_group_ids(dataset.table)[rows]
    group_classes, _ = np.unique(np.stack([targets, group_ids]), axis=1)
    return rows[np.bincount(group_classes)[targets] > 1]
