"""Scores of each class, for `results.json` and `per_class.csv`."""

from pathlib import Path
from typing import Any

import numpy as np

from phantom_jax.core.outputs import rewrite_csv
from phantom_jax.ops.folds import group_indices_by_value
from phantom_jax.tasks.intervals import score_rate

ClassScores = dict[str, dict[str, Any]]

RATE_NAMES = ("precision", "recall", "answered", "answered_error")


def score_classes(
    predicted: np.ndarray,
    targets: np.ndarray,
    abstain: np.ndarray,
    clusters: np.ndarray,
    classes: list[str],
) -> ClassScores:
    """Computes each class's count of `images` and its `RATE_NAMES`, with their intervals.

    Precision and recall count every prediction, abstained on or not. `answered` and
    `answered_error` are over the images that have the class as their label.

    Args:
        predicted: The predicted class indices, of shape `[n]`.
        targets: The true class indices, of shape `[n]`.
        abstain: Whether the model abstains on each image.
        clusters: The cluster of each image, within which errors may be correlated.
        classes: The class names.

    Returns:
        The scores by class name. A rate with an empty denominator is None.
    """
    rows_by_target, rows_by_prediction = (
        {int(values[rows[0]]): rows for rows in group_indices_by_value(values)}
        for values in (targets, predicted)
    )
    is_correct = predicted == targets
    no_rows = np.zeros(0, int)
    scores = {}
    for index, name in enumerate(classes):
        rows = rows_by_target.get(index, no_rows)
        predicted_rows = rows_by_prediction.get(index, no_rows)
        answered_rows = rows[~abstain[rows]]
        scores[name] = {
            "images": len(rows),
            **score_rate("recall", is_correct[rows], clusters[rows]),
            **score_rate("precision", is_correct[predicted_rows], clusters[predicted_rows]),
            **score_rate("answered", ~abstain[rows], clusters[rows]),
            **score_rate("answered_error", ~is_correct[answered_rows], clusters[answered_rows]),
        }
    return scores


def sort_by_recall(scores: ClassScores) -> list[tuple[str, dict[str, Any]]]:
    """Returns the scored classes, lowest recall first, and the larger support first in a tie."""
    scored = [(name, row) for name, row in scores.items() if row["images"]]
    return sorted(scored, key=lambda item: (item[1]["recall"], -item[1]["images"]))


def write_class_scores(scores: ClassScores, path: Path) -> None:
    """Writes one row for each class. A rate that is None becomes an empty cell."""
    columns = {"label": list(scores), "support": [row["images"] for row in scores.values()]}
    rewrite_csv(
        path, columns | {name: [row[name] for row in scores.values()] for name in RATE_NAMES}
    )
