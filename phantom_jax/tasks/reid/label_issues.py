"""Finds mislabeled images, and identities that are listed under two names."""

import dataclasses

import numpy as np
from scipy import special

from phantom_jax.data.dataset import Dataset
from phantom_jax.estimators.label_noise import LabelIssues
from phantom_jax.estimators.logistic import fit_logistic
from phantom_jax.estimators.open_set_validation import iterate_image_folds
from phantom_jax.inference.model import Model
from phantom_jax.ops.folds import group_indices_by_value
from phantom_jax.tasks.base import Results
from phantom_jax.tasks.label_issue_table import make_issue_columns
from phantom_jax.tasks.reid.calibration import extract_identity_features
from phantom_jax.tasks.reid.enrollment import get_refit_function
from phantom_jax.tasks.reid.splits import get_non_distractor_mask

_PRIOR_MISLABEL_RATE = 0.05
_FLAG_THRESHOLD = 0.2
_MIN_DUPLICATE_SCORE = 0.6
_MIN_DUPLICATE_SIMILARITY_RATIO = 0.75
_MIN_DUPLICATE_CONFUSION_RATE = 0.2


def list_identity_issues(model: Model, dataset: Dataset) -> tuple[dict[str, np.ndarray], Results]:
    """Scores each label by comparing its image, held out, with the template of every identity.

    Returns:
        The columns of `label_issues.csv`, and entries for `results.json`.
    """
    data = dataset[get_non_distractor_mask(dataset.table)]
    table = data.table.replace(label=data.get_training_labels())
    features, names = extract_identity_features(model, dataclasses.replace(data, table=table))
    ids = features.identity_ids
    rng = np.random.default_rng(0)
    # The similarity to the image's identity, to the best other one, and to a random other one.
    genuine, best_impostor, random_impostor = np.full((3, len(ids)), np.nan)
    impostor_ids = ids.copy()
    folds = iterate_image_folds(features, get_refit_function(model)) if len(names) > 1 else ()
    for indices, similarity in folds:
        rows = np.arange(len(indices))
        random_ids = (ids[indices] + rng.integers(1, len(names), len(indices))) % len(names)
        random_impostor[indices] = similarity[rows, random_ids]
        genuine[indices] = similarity[rows, ids[indices]]
        similarity[rows, ids[indices]] = -np.inf
        impostor_ids[indices] = similarity.argmax(1)
        best_impostor[indices] = similarity.max(1)
    score = _estimate_mislabel_probability(
        best_impostor - genuine, np.maximum(genuine, best_impostor) - random_impostor
    )
    suggested = np.where(best_impostor > genuine, impostor_ids, ids)
    duplicates = _find_duplicate_identities(ids, impostor_ids, genuine, best_impostor)
    for smaller_id, larger_id in duplicates:
        # All of the smaller identity moves to the larger one, and nothing moves back.
        is_moved = ids == smaller_id
        is_retained = (ids == larger_id) & (suggested == smaller_id)
        score[is_moved] = score[is_moved].clip(_MIN_DUPLICATE_SCORE)
        score[is_retained] = 0
        suggested[is_moved | is_retained] = larger_id
    flagged = (score > _FLAG_THRESHOLD) & (suggested != ids)
    columns, results = make_issue_columns(table, LabelIssues(score, flagged, names[suggested]))
    results["duplicate_identities"] = sorted(names[list(pair)].tolist() for pair in duplicates)
    return columns, results


def _estimate_mislabel_probability(margin: np.ndarray, null_margin: np.ndarray) -> np.ndarray:
    """Fits a logistic model that separates the observed margins from those under random labels.

    Args:
        margin: The best impostor similarity minus the genuine one `[n]`; NaN if undefined.
        null_margin: What `margin` would be if each image had a random wrong label, shape `[n]`.

    Returns:
        Probabilities `[n]`, which are 0 where `margin` is NaN.
    """
    probability = np.zeros(len(margin))
    if (is_defined := ~np.isnan(margin)).any():
        margins = np.r_[margin[is_defined], null_margin[is_defined]]
        slope, intercept = fit_logistic(margins, np.arange(len(margins)) >= is_defined.sum())
        logits = slope * margin[is_defined] + intercept + special.logit(_PRIOR_MISLABEL_RATE)
        probability[is_defined] = special.expit(logits)
    return probability


def _find_duplicate_identities(
    ids: np.ndarray, impostor_ids: np.ndarray, genuine: np.ndarray, best_impostor: np.ndarray
) -> list[tuple[int, int]]:
    """Finds mutually nearest identities whose images match each other nearly as well as their own.

    Args:
        ids: The identity of each image, shape `[n]`.
        impostor_ids: The most similar other identity of each image, shape `[n]`.
        genuine: The similarity to `ids`, shape `[n]`; NaN if undefined.
        best_impostor: The similarity to `impostor_ids`, shape `[n]`.

    Returns:
        Pairs of identity IDs, the one with fewer images first.
    """
    members = group_indices_by_value(ids)
    nearest_ids = [np.bincount(impostor_ids[indices]).argmax() for indices in members]
    pairs = []
    for first, second in enumerate(nearest_ids):
        indices = np.r_[members[first], members[second]]
        indices = indices[~np.isnan(genuine[indices])]
        if first >= second or nearest_ids[second] != first or not len(indices):
            continue
        cross_similarity = best_impostor[indices] * np.isin(impostor_ids[indices], (first, second))
        median_genuine = max(np.median(genuine[indices]), np.nanmedian(genuine))
        is_confused = np.mean(cross_similarity > genuine[indices]) >= _MIN_DUPLICATE_CONFUSION_RATE
        min_similarity = _MIN_DUPLICATE_SIMILARITY_RATIO * median_genuine
        if is_confused and np.median(cross_similarity) > min_similarity:
            is_first_smaller = len(members[first]) <= len(members[second])
            pairs.append((first, second) if is_first_smaller else (second, first))
    return pairs
