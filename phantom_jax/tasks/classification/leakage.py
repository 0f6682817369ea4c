"""Detects leakage: scored images that show the same object as a training image.

Duplicate grouping finds near-duplicates, but not every other image of one object. Low accuracy far
from the training images is no evidence of those, since unusual images are harder in any data. The
evidence is a nearest neighbor that is much closer than the distances of the next neighbors predict.
"""

import numpy as np

from phantom_jax.data.dataset import Dataset
from phantom_jax.data.splits.assignment import compute_group_ids
from phantom_jax.data.table import TRAIN, Table
from phantom_jax.inference.model import Model
from phantom_jax.ops.folds import group_indices_by_value
from phantom_jax.tasks.base import EvaluationResult, Results
from phantom_jax.tasks.intervals import format_score, score_rate

_MIN_SCORED_IMAGES, _MAX_SCORED_IMAGES = 20, 2000
_MAX_TRAINING_IMAGES = 20_000
_CHUNK_SIZE = 256
_REFERENCE_RANK = 10
_MIN_NEIGHBORS, _MAX_NEIGHBORS = 20, 40
_MIN_DISTANCE = 1e-6  # The float32 rounding error of a cosine.
_SIGNIFICANCE = 0.05
_MAX_REPEAT_RATE = 3 * _SIGNIFICANCE  # Real features only approximate the Poisson model.


def score_leakage(model: Model, dataset: Dataset, evaluation: EvaluationResult) -> Results:
    """Compares a sample of the images in `evaluation` with the training images of `dataset`.

    Returns:
        `least_similar`, the accuracy on each class's quarter that is farthest from any training
        image, and `repeats`, the rate of `find_repeats`. Each is absent with too few images.
    """
    if not evaluation.dataset or len(evaluation.dataset.table) < _MIN_SCORED_IMAGES:
        return {}
    sample = np.argsort(evaluation.dataset.table.digest, kind="stable")[:_MAX_SCORED_IMAGES]
    scored = evaluation.dataset[sample]
    training = dataset[dataset.get_split_indices(TRAIN)[:_MAX_TRAINING_IMAGES]]
    group_ids, training_group_ids = np.split(
        compute_group_ids(Table.concatenate([scored.table, training.table])), [len(sample)]
    )
    # An out-of-fold prediction saw no image of its own group, but a supplied test split may have.
    excluded_group_ids = np.where(scored.table.split == TRAIN, group_ids, -1)
    features = model.compute_normalized_features(scored.images)
    training_features = model.compute_normalized_features(training.images)
    nearest_distances = np.empty(len(sample), features.dtype)
    same_class_distances = []
    for start in range(0, len(sample), _CHUNK_SIZE):
        chunk = slice(start, start + _CHUNK_SIZE)
        distances = 1 - features[chunk] @ training_features.T
        distances[excluded_group_ids[chunk, None] == training_group_ids] = np.inf
        nearest_distances[chunk] = distances.min(1)
        distances[scored.targets[chunk, None] != training.targets] = np.inf
        same_class_distances.append(np.sort(distances, axis=1)[:, :_MAX_NEIGHBORS].copy())

    scores = {}
    farthest_by_class = [
        indices[np.argsort(-nearest_distances[indices])[: (len(indices) + 2) // 4]]
        for indices in group_indices_by_value(scored.targets)
    ]
    if len(farthest := np.concatenate(farthest_by_class)):
        is_correct = ~evaluation.outputs.calibrated.is_error[sample[farthest]]
        accuracy = score_rate("accuracy", is_correct, group_ids[farthest])
        scores["least_similar"] = accuracy | {"images": len(farthest)}
    testable, is_repeat = find_repeats(np.concatenate(same_class_distances))
    if len(testable) >= _MIN_SCORED_IMAGES:
        rate = score_rate("rate", is_repeat, group_ids[testable])
        scores["repeats"] = rate | {"images": len(testable)}
    return scores


def find_repeats(distances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Tests whether each image's nearest neighbor is too close to be an independent sample.

    Independent samples are locally a Poisson process: the expected count within the distance `r`
    is `k * (r / r_k) ** dimension`, where `r_k` is the distance of neighbor `k`. The dimension is
    estimated from the farther neighbors. Objects with over 10 training images go undetected.

    Args:
        distances: Ascending distances to training images of the image's own class, padded with
            infinity, shape `[n, neighbors]`. Across classes, a small class would look like one
            object.

    Returns:
        The indices of the images that have enough neighbors, and whether each is a repeat.
    """
    counts = np.isfinite(distances).sum(1)
    indices = np.flatnonzero(counts >= _MIN_NEIGHBORS)
    if not len(indices):
        return indices, np.zeros(0, bool)
    first, reference, last = (
        np.log(distances[indices, rank - 1].clip(_MIN_DISTANCE))
        for rank in (1, _REFERENCE_RANK, counts[indices])
    )
    inverse_dimension = np.median((last - reference) / np.log(counts[indices] / _REFERENCE_RANK))
    return indices, first - reference < inverse_dimension * np.log(_SIGNIFICANCE / _REFERENCE_RANK)


def describe_leakage(results: Results) -> str:
    """Returns a warning if the interval of the repeat rate is above the chance level, else ""."""
    repeats = results.get("repeats")
    if not repeats or repeats["rate_interval"][0] <= _MAX_REPEAT_RATE:
        return ""
    return (
        f"{format_score(repeats, 'rate', '.0%')} of the scored images are unusually close to a "
        "training image. If they show the same objects, leakage inflates the accuracy"
    )
