"""Splits for re-identification, where whole identities are held out and queries need a match."""

import numpy as np

from phantom_jax.core.errors import UserError, format_truncated_list
from phantom_jax.data.splits.assignment import clip_to_quota, compute_group_ids
from phantom_jax.data.table import GALLERY, QUERY, TEST, TEST_SPLITS, TRAIN, VALIDATION, Table
from phantom_jax.ops.folds import (
    group_indices_by_value,
    hash_to_uniform,
    label_connected_components,
)

_MIN_IDENTITIES = 2  # In the training split, and in each held-out split.
_QUERY_FRACTION = 0.25


def has_cameras(table: Table) -> bool:
    """Returns whether `table` names at least two cameras."""
    return len(set(table.camera) - {""}) > 1


def compute_view_ids(table: Table) -> np.ndarray:
    """Returns IDs `[n]` such that two images of one identity can match only if their IDs differ.

    One camera's images of an identity share an ID, and so do near-duplicates, bursts and groups.
    """
    has_camera = (table.camera != "") & has_cameras(table)
    camera_keys = np.where(has_camera, table.label + "\n" + table.camera, "")
    return label_connected_components(compute_group_ids(table), camera_keys)


def get_gallery_mask(table: Table) -> np.ndarray:
    """Returns the mask of the gallery split, or of the training split in a closed set."""
    return table.split == (GALLERY if GALLERY in table.split else TRAIN)


def get_non_distractor_mask(table: Table) -> np.ndarray:
    """Returns the mask that excludes gallery-only labels, which may cover many individuals."""
    labels = set(table.label[table.split != GALLERY])
    return np.array([label in labels for label in table.label])


def complete_reid_splits(
    table: Table, seed: int, validation_fraction: float, test_fraction: float
) -> Table:
    """Holds out the test and validation identities that `table` lacks, and assigns queries.

    Raises:
        UserError: A test split is supplied or requested, but no query can match.
    """
    split = np.where(table.split == "", TRAIN, table.split)
    if test_fraction and not set(TEST_SPLITS) & set(split):
        split[_select_held_out(table, split == TRAIN, seed, test_fraction, TEST)] = TEST
    # Calibration needs impostors, which a validation split of training identities does not have.
    training_labels = set(table.label[split == TRAIN])
    if validation_fraction and set(table.label[split == VALIDATION]) <= training_labels:
        test_labels = set(table.label[np.isin(split, TEST_SPLITS)])
        pool = (split == TRAIN) & np.array([label not in test_labels for label in table.label])
        split[_select_held_out(table, pool, seed, validation_fraction, VALIDATION)] = VALIDATION
    table = table.replace(split=split)
    if test_fraction or set(split) - {TRAIN, VALIDATION}:
        return assign_queries_and_gallery(table, seed)
    return table


def assign_queries_and_gallery(table: Table, seed: int) -> Table:
    """Divides the test rows into queries and gallery.

    Without a supplied gallery, test rows that are mostly of training identities form a closed set.

    Raises:
        UserError: No query can match.
    """
    split = table.split.copy()
    training_labels = set(table.label[split == TRAIN])
    is_known = [label in training_labels for label in table.label[np.isin(split, TEST_SPLITS)]]
    if GALLERY not in split and 2 * sum(is_known) > len(is_known):
        split[split == TEST] = QUERY
    indices = np.flatnonzero((split == TEST) | ((split == GALLERY) & (QUERY not in split)))
    split[indices] = GALLERY
    if QUERY not in split and len(indices):
        split[indices[select_queries(table[indices], seed)]] = QUERY
    if QUERY not in split:
        raise UserError(
            "There is nothing to test on. It takes two identities to train, and another that has "
            "images from two cameras or groups. Set data.test_fraction=0 to train without a test."
        )
    table = table.replace(split=split)
    is_gallery = get_gallery_mask(table)
    query_labels = set(table.label[split == QUERY])
    if query_labels.isdisjoint(table.label[is_gallery]):
        names = format_truncated_list(sorted(query_labels))
        raise UserError(
            f"No query can match: none of their identities ({names}) is in the gallery."
        )
    test_table = table[(split == QUERY) | is_gallery]
    if not get_matchable_query_mask(test_table, test_table.split == QUERY).any():
        view = "camera" if has_cameras(test_table) else "group, burst or set of near-duplicates"
        raise UserError(
            f"No query can match: each gallery image of its identity shares its {view}."
        )
    return table


def select_queries(table: Table, seed: int) -> np.ndarray:
    """Returns a mask of matchable queries: one per camera, or a quarter of an identity's views."""
    view_ids = compute_view_ids(table)
    sort_keys = hash_to_uniform(table.digest, seed, "query")
    is_multi_camera = has_cameras(table)
    is_query = np.zeros(len(table), bool)
    for indices in group_indices_by_value(table.label):
        indices = indices[np.argsort(sort_keys[indices], kind="stable")]
        candidates = indices[np.sort(np.unique(view_ids[indices], return_index=True)[1])]
        if not (is_multi_camera and table.camera[indices[0]]):
            candidates = candidates[: max(1, round(_QUERY_FRACTION * len(candidates)))]
        is_query[candidates[: len(indices) // 2]] = True
    return get_matchable_query_mask(table, is_query)


def get_matchable_query_mask(table: Table, is_query: np.ndarray) -> np.ndarray:
    """Returns a mask of the queries whose identity has a non-query row in another view."""
    view_ids = compute_view_ids(table)
    is_matchable = np.zeros(len(table), bool)
    for indices in group_indices_by_value(table.label):
        queries = indices[is_query[indices]]
        gallery_views = set(view_ids[indices[~is_query[indices]]])
        is_matchable[queries] = [bool(gallery_views - {view}) for view in view_ids[queries]]
    return is_matchable


def _select_held_out(
    table: Table, pool: np.ndarray, seed: int, fraction: float, split: str
) -> np.ndarray:
    """Returns the mask of about `fraction` of the identities in the mask `pool`, by name hash.

    Identities with a single view cannot be scored, and those that share a file or group with
    another would leak, so both stay in training.
    """
    if not len(candidates := table[pool]):
        return pool
    view_ids = compute_view_ids(candidates)
    group_ids = compute_group_ids(candidates)
    identity_ids = np.unique(candidates.label, return_inverse=True)[1]
    is_shared_group = np.bincount(np.unique(np.stack([group_ids, identity_ids]), axis=1)[0]) > 1
    identities = group_indices_by_value(candidates.label)
    eligible = [rows for rows in identities if len(set(view_ids[rows])) > 1]
    eligible = [rows for rows in eligible if not is_shared_group[group_ids[rows]].any()] or eligible
    names = np.array([candidates.label[rows[0]] for rows in eligible], object)
    sort_keys = hash_to_uniform(names, seed, split)
    quota = fraction * len(names)
    count = max(clip_to_quota(int((sort_keys < fraction).sum()), quota), _MIN_IDENTITIES)
    count = min(count, len(identities) - _MIN_IDENTITIES)
    if split == VALIDATION and quota < _MIN_IDENTITIES:
        count = 0
    held_out = set(names[np.argsort(sort_keys)[: max(count, 0)]])
    return pool & np.array([label in held_out for label in table.label])
