"""Assigns the validation split, the test split and cross-validation folds, without leakage."""

import math
from typing import Literal

import numpy as np

from phantom_jax.core.errors import UserError, make_unknown_name_error
from phantom_jax.data.images.image_files import split_box
from phantom_jax.data.table import TEST, TRAIN, VALIDATION, Table
from phantom_jax.ops.folds import (
    assign_stratified_folds,
    group_indices_by_value,
    hash_to_uniform,
    label_connected_components,
)

Fraction = float | Literal["auto"]

DEFAULT_FRACTION = 0.1
# Below either limit, held-out images cost accuracy and are too few to select or certify a model.
_MIN_HOLDOUT_IMAGE_COUNT, _MIN_HOLDOUT_CLASS_SIZE = 1000, 50
_QUOTA_TOLERANCE = 0.2  # Maximum relative deviation of a class's held-out count from its quota.


def hold_out_domain(table: Table, domain: str) -> Table:
    """Makes `domain` the test split, and moves the other domains' test rows to validation."""
    domains = {name.casefold(): name for name in table.domain if name}
    if not domains:
        raise UserError(
            f"data.holdout_domain={domain} needs <domain>/<class>/ directories or a domain column."
        )
    if domain not in table.domain and domain.casefold() not in domains:
        raise make_unknown_name_error("data.holdout_domain", domain, domains.values())
    domain = domain if domain in table.domain else domains[domain.casefold()]
    other_splits = np.where(table.split == TEST, VALIDATION, table.split)
    return table.replace(split=np.where(table.domain == domain, TEST, other_splits))


def complete_splits(
    table: Table, seed: int, validation_fraction: Fraction, test_fraction: Fraction
) -> Table:
    """Assigns a split to every row, and draws the splits that `table` lacks from its training rows.

    Each group (see `compute_group_ids`) is hashed to a uniform value, and is held out if that
    value is below the split's fraction. The value depends on no label and no other image, so
    splits are stable when the data changes. The threshold moves only for a class whose held-out
    count is outside the tolerance of its quota.

    Args:
        table: Images with digests. The `split` column may be partly or entirely empty.
        seed: Random seed.
        validation_fraction: Fraction to hold out, or "auto" for `choose_holdout_fraction`.
        test_fraction: The same, for the test split.

    Returns:
        `table` with a complete `split` column.
    """
    splits = table.split.copy()
    group_ids = compute_group_ids(table)
    for split in (VALIDATION, TEST):  # A row without a split follows the rest of its group.
        splits[(splits == "") & np.isin(group_ids, group_ids[splits == split])] = split
    pool = np.flatnonzero((splits == "") | (splits == TRAIN))
    auto_fraction = choose_holdout_fraction(table.label[pool])
    requested: dict[str, Fraction] = {TEST: test_fraction, VALIDATION: validation_fraction}
    fractions = {split: auto_fraction if x == "auto" else x for split, x in requested.items()}
    fractions = {split: x for split, x in fractions.items() if x and split not in splits}

    # A group is represented by its row with the lowest sort key.
    keys = np.where(table.duplicate_group == "", table.digest, table.duplicate_group)
    sort_keys = hash_to_uniform(np.where(table.group == "", keys, table.group)[pool], seed, "split")
    sorted_pool = pool[np.argsort(sort_keys)]
    first_indices = np.sort(np.unique(group_ids[sorted_pool], return_index=True)[1])
    representatives, group_keys = sorted_pool[first_indices], np.sort(sort_keys)[first_indices]

    split_by_group = np.full(group_ids.max() + 1, TRAIN, object)
    for members in group_indices_by_value(table.label[representatives]):
        start, threshold = 0, 0.0
        for split, fraction in fractions.items():
            threshold += fraction
            count = int(np.searchsorted(group_keys[members], threshold)) - start
            stop = min(start + clip_to_quota(count, fraction * len(members)), len(members) - 1)
            split_by_group[group_ids[representatives[members[start:stop]]]] = split
            start = stop
    splits[pool] = split_by_group[group_ids[pool]]
    return table.replace(split=splits)


def choose_holdout_fraction(labels: np.ndarray) -> float:
    """Returns the fraction that `auto` holds out for each split, given the training `labels`.

    It is 0, which leaves scoring and calibration to cross-validation, if the dataset is small or
    if a quarter of its classes are.
    """
    if len(labels) < _MIN_HOLDOUT_IMAGE_COUNT:
        return 0.0
    class_size = np.quantile(np.unique(labels, return_counts=True)[1], 0.25, method="lower")
    return DEFAULT_FRACTION if class_size >= _MIN_HOLDOUT_CLASS_SIZE else 0.0


def assign_group_folds(table: Table, targets: np.ndarray, seed: int) -> np.ndarray:
    """Assigns stratified cross-validation folds that keep each group in one fold.

    A class that consists of a single group is divided by content digest instead. Otherwise the
    model for that group's fold would have no training image of the class.

    Args:
        table: `n` images with digests.
        targets: Class indices, shape `[n]`.
        seed: Random seed.

    Returns:
        Fold indices, shape `[n]`.
    """
    group_ids = compute_group_ids(table)
    _, content_ids = np.unique(table.digest, return_inverse=True)
    groups_per_class = np.bincount(np.unique(np.stack([targets, group_ids]), axis=1)[0])
    group_ids = np.where(groups_per_class[targets] == 1, -1 - content_ids, group_ids)
    _, first_indices, inverse = np.unique(group_ids, return_index=True, return_inverse=True)
    sort_keys = hash_to_uniform(table.digest[first_indices], seed, "fold")
    return assign_stratified_folds(targets[first_indices], sort_keys)[inverse]


def clip_to_quota(count: int, quota: float) -> int:
    """Clips `count` to within `_QUOTA_TOLERANCE` of `quota`. The lower bound is at least 1."""
    min_count = max(1, min(math.ceil(quota * (1 - _QUOTA_TOLERANCE)), math.floor(quota)))
    max_count = max(math.floor(quota * (1 + _QUOTA_TOLERANCE)), math.ceil(quota))
    return min(max(count, min_count), max_count)


def compute_group_ids(table: Table) -> np.ndarray:
    """Returns an integer ID for each set of rows that must stay in one split, shape `[n]`.

    Rows are connected by equal content, `group` or `duplicate_group`, or as crops of one file.
    """
    crop_files = np.array([file if box else "" for file, box in map(split_box, table.path)], object)
    return label_connected_components(table.digest, table.group, table.duplicate_group, crop_files)
