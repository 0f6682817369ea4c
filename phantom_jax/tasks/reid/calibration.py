"""Fits a re-identification model's match thresholds on impostor scores."""

import numpy as np

from phantom_jax.data.dataset import Dataset
from phantom_jax.data.splits.assignment import compute_group_ids
from phantom_jax.data.table import TRAIN, VALIDATION
from phantom_jax.estimators.match_thresholds import MatchThresholds, fit_match_thresholds
from phantom_jax.estimators.open_set_validation import (
    MAX_FIT_IMAGES,
    IdentityFeatures,
    iterate_identity_folds,
)
from phantom_jax.inference.model import Model
from phantom_jax.ops.folds import hash_to_uniform
from phantom_jax.tasks.reid.enrollment import (
    assign_identity_ids,
    compute_image_weights,
    get_matching_output_name,
    get_refit_function,
)
from phantom_jax.tasks.reid.splits import get_non_distractor_mask

_MIN_VALIDATION_IDENTITIES = 10
_MIN_CROSS_VALIDATED_IDENTITIES = 4


def extract_identity_features(model: Model, data: Dataset) -> tuple[IdentityFeatures, np.ndarray]:
    """Returns the features of `data` as a gallery holds them, and the label of each identity ID."""
    output_name = get_matching_output_name(model)
    features, atypicality = model.compute_outputs(data.images, output_name, "atypicality")
    identity_ids, names = assign_identity_ids(data.table.label)
    weights = compute_image_weights(atypicality)
    return IdentityFeatures(features, identity_ids, weights, compute_group_ids(data.table)), names


def sample_identities(dataset: Dataset, indices: np.ndarray) -> np.ndarray:
    """Returns up to `MAX_FIT_IMAGES` of the rows `indices`, sampled by whole identities."""
    sort_keys = hash_to_uniform(dataset.table.label[indices], 0, "gallery")
    return np.sort(indices[np.argsort(sort_keys, kind="stable")[:MAX_FIT_IMAGES]])


def fit_impostor_scores(model: Model, dataset: Dataset) -> MatchThresholds | None:
    """Fits match thresholds, or returns None if `dataset` has too few identities.

    A whitened model is cross-validated by identity. Any other needs held-out identities.
    """

    def extract_sample(indices: np.ndarray) -> IdentityFeatures:
        return extract_identity_features(model, dataset[sample_identities(dataset, indices)])[0]

    refit = get_refit_function(model)
    if model.architecture.uses_stripes:
        features = extract_sample(dataset.get_split_indices(TRAIN, VALIDATION))
        if features.identity_ids.max() + 1 < _MIN_CROSS_VALIDATED_IDENTITIES:
            return None
        return fit_match_thresholds(list(iterate_identity_folds(features, refit)), features, refit)
    table = dataset.table
    is_held_out = (dataset.targets < 0) & (table.split == VALIDATION)
    if len(set(table.label[is_held_out])) < _MIN_VALIDATION_IDENTITIES:
        # Test identities may be used, since no test score depends on a threshold.
        is_held_out = (dataset.targets < 0) & get_non_distractor_mask(table)
    if len(set(table.label[is_held_out])) < 2:
        return None
    held_out = extract_sample(np.flatnonzero(is_held_out))
    training = extract_sample(dataset.get_split_indices(TRAIN))
    id_offset = held_out.identity_ids.max() + 1
    training = training._replace(identity_ids=training.identity_ids + id_offset)
    return fit_match_thresholds([(held_out, training)], held_out, refit)
