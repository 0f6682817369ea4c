"""The run that a corrections table belongs to, and what a new run inherits from it."""

import collections
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from phantom_jax.core.errors import UserError, format_truncated_list
from phantom_jax.data.image_matching import match_by_digest
from phantom_jax.data.sources.name_normalization import get_label_key
from phantom_jax.data.sources.table_readers import read_columns
from phantom_jax.data.splits.assignment import compute_group_ids
from phantom_jax.data.table import GALLERY, QUERY, TEST, TEST_SPLITS, TRAIN, Table
from phantom_jax.ops.folds import group_indices_by_value


class ParentRun(NamedTuple):
    """A run's directory, and its `splits.csv` with the labels that it trained on."""

    directory: Path
    table: Table


def is_run_directory(directory: Path) -> bool:
    return (directory / "splits.csv").is_file() and (directory / "config.json").is_file()


def read_split_columns(path: Path) -> dict[str, list[str]]:
    """Reads the columns of a run's `splits.csv`."""
    columns = read_columns(path)
    if missing := sorted({"label", "split", "digest", "noisy_label"} - columns.keys()):
        raise UserError(f"{path} has lost its '{missing[0]}' column. Restore the file.")
    return columns


def find_parent_run(corrections: Path) -> ParentRun | None:
    """Finds the run whose directory contains `corrections`, or else the one in its `run` column."""
    directory = corrections.parent
    if not is_run_directory(directory):
        recorded = map(Path, set(read_columns(corrections).get("run", ())) - {""})
        if len(directories := list(filter(is_run_directory, recorded))) != 1:
            return None
        [directory] = directories
    columns = read_split_columns(directory / "splits.csv")
    table = Table.from_paths(
        columns["path"],
        label=columns["noisy_label"],
        split=columns["split"],
        digest=columns["digest"],
    )
    return ParentRun(directory, table)


def get_digests(table: Table) -> dict[str, str]:
    """Returns the content digest of each path."""
    return dict(zip(table.path, table.digest, strict=True))


def match_rows(old: Table, new: Table) -> np.ndarray:
    """Returns, for each row of `old`, the index of the row of `new` with its content, or -1."""
    keys = list(zip(old.path, old.digest, strict=True))
    matches = match_by_digest(keys, get_digests(new))
    indices = {path: index for index, path in enumerate(new.path)}
    return np.array([indices.get(matches.get(key), -1) for key in keys], int)


def infer_class_renames(
    label_pairs: Iterable[tuple[str, str]], classes: Collection[str]
) -> dict[str, str]:
    """Maps each old label missing from `classes` to the new label of most of its images, if any.

    Args:
        label_pairs: The old and the new label of each image.
        classes: The current class names.

    >>> infer_class_renames([("cat", "feline"), ("cat", "feline"), ("cat", "dog")], ["dog"])
    {'cat': 'feline'}
    """
    pair_counts = collections.Counter(label_pairs)
    class_counts = collections.Counter(old for old, _ in pair_counts.elements())
    current_keys = set(map(get_label_key, classes))
    return {
        old: new
        for (old, new), count in pair_counts.items()
        if get_label_key(old) not in current_keys and 2 * count > class_counts[old]
    }


def describe_changes(old: Table, new: Table, excluded: Mapping[str, str]) -> str:
    """Describes the images that were added or removed since `old`, for a summary line.

    Args:
        old: The parent run's images.
        new: The images that the source currently has.
        excluded: The digests, by path, of the images that the parent run excluded.
    """
    excluded_table = Table.from_paths(list(excluded), digest=list(excluded.values()))
    indices = match_rows(Table.concatenate([old, excluded_table]), new)
    is_added = ~np.isin(np.arange(len(new)), indices)
    is_added &= np.array([path not in excluded for path in new.path], bool)
    is_missing = indices[: len(old)] < 0
    changes = {"new": new.path[is_added], "missing": old.path[is_missing]}
    return "; ".join(
        f"{len(paths):,} {kind} {'image' if len(paths) == 1 else 'images'} "
        f"({format_truncated_list(sorted('/'.join(Path(path).parts[-2:]) for path in paths))})"
        for kind, paths in changes.items()
        if len(paths)
    )


def inherit_splits(
    table: Table, source_splits: np.ndarray, parent: Table, by_identity: bool
) -> Table:
    """Keeps the parent run's images in their splits, and adds new images without leakage.

    Args:
        table: The images with the splits that a run without a parent would give them.
        source_splits: The split that the source assigns to each row or "", shape `[n]`. It has
            priority, except that a split which the source lacks is taken from its training rows.
        parent: The parent run's images.
        by_identity: Whether labels are held out whole, as in re-identification. Then a new or
            relabeled image takes the split of its identity.

    Returns:
        `table` with the final `split` column.
    """
    indices = match_rows(parent, table)
    old_splits, old_labels = np.full((2, len(table)), "", object)
    old_splits[indices[indices >= 0]] = parent.split[indices >= 0]
    old_labels[indices[indices >= 0]] = parent.label[indices >= 0]
    source, old, default = map(_merge_test_splits, (source_splits, old_splits, table.split))
    can_leave_training = np.isin(old, [TRAIN, ""]) | ~np.isin(old, list(set(source)))
    is_movable = (source == "") | ((source == TRAIN) & can_leave_training)
    is_inherited = is_movable & (old != "")
    # A split that the parent run lacks would consist of a few new images.
    is_new_split = is_movable & ~np.isin(default, list(set(old)))
    splits = np.where(is_inherited, old, np.where(is_new_split, TRAIN, default))
    is_anchor = is_inherited & (old_labels == table.label) if by_identity else is_inherited
    groups = group_indices_by_value(table.label if by_identity else compute_group_ids(table))
    for group in groups if (is_movable & ~is_anchor).any() else ():
        anchors = group[is_anchor[group]]
        votes = collections.Counter(splits[anchors if len(anchors) else group[is_inherited[group]]])
        if votes:
            majority = votes.most_common(1)[0][0]
            allowed = list(votes) if len(anchors) else [majority]
            keeps_split = is_inherited[group] & np.isin(splits[group], allowed)
            splits[group[is_movable[group] & ~keeps_split]] = majority
    splits = np.where(is_movable, splits, table.split)
    if by_identity:  # Old queries stay queries, so that scores are comparable.
        is_test = is_movable & (splits == TEST)
        splits[is_test] = np.where(default == TEST, table.split, GALLERY)[is_test]
        is_supplied = np.isin(source_splits, (QUERY, GALLERY))
        is_unchanged = (old == TEST) & np.isin(splits, TEST_SPLITS) & ~is_supplied
        splits[is_unchanged] = old_splits[is_unchanged]
    return table.replace(split=splits)


def _merge_test_splits(splits: np.ndarray) -> np.ndarray:
    return np.where(np.isin(splits, TEST_SPLITS), TEST, splits)
