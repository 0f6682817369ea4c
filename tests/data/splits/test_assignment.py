import collections

import numpy as np
import pytest

from phantom_jax.data.splits.assignment import complete_splits
from phantom_jax.data.table import Table


def assign_splits(labels, seed=0, **columns):
    names = [f"image{index}" for index in range(len(labels))]
    table = Table.from_paths(names, **{"label": labels, "digest": names} | columns)
    return complete_splits(table, seed, validation_fraction=0.1, test_fraction=0.1).split


@pytest.mark.parametrize("seed", range(10))
def test_split_is_stratified_by_class(seed):
    sizes = {"a": 1, "b": 2, "c": 3, "d": 10, "e": 100, "f": 1000}
    labels = [label for label, size in sizes.items() for _ in range(size)]
    counts = collections.Counter(zip(labels, assign_splits(labels, seed), strict=True))
    assert all(counts[label, "train"] for label in sizes)
    for name in ("validation", "test"):
        assert counts["c", name] == counts["d", name] == 1
        assert 8 <= counts["e", name] <= 12 and 80 <= counts["f", name] <= 120


@pytest.mark.parametrize(
    ("class_sizes", "holds_out"),
    [
        ([3] * 6, False),
        ([300] * 3, False),
        ([6] * 400, False),
        ([3000, 15], False),
        ([300] * 4, True),
    ],
)
def test_auto_holds_out_only_from_large_classes_of_a_large_set(class_sizes, holds_out):
    labels = np.arange(len(class_sizes)).repeat(class_sizes).astype(str)
    names = np.arange(len(labels)).astype(str)
    table = Table.from_paths(names, label=labels, digest=names)
    expected = complete_splits(table, 0, 0.1, 0.1).split if holds_out else "train"
    assert (complete_splits(table, 0, "auto", "auto").split == expected).all()


def test_auto_keeps_supplied_splits_and_explicit_fractions():
    names, supplied = np.arange(100).astype(str), ["test"] * 20 + [""] * 80
    table = Table.from_paths(names, label=list("ab" * 50), digest=names, split=supplied)
    assert (
        complete_splits(table, 0, "auto", "auto").split.tolist() == ["test"] * 20 + ["train"] * 80
    )
    assert 16 <= np.sum(complete_splits(table, 0, 0.25, "auto").split == "validation") <= 24


def test_split_is_deterministic_per_seed_and_differs_between_seeds():
    labels = list("ab" * 100)
    assert (assign_splits(labels, 1) == assign_splits(labels, 1)).all()
    assert (assign_splits(labels, 1) != assign_splits(labels, 2)).mean() > 0.2


@pytest.mark.parametrize(("class_size", "max_moved_fraction"), [(50, 0.04), (3000, 0)])
@pytest.mark.parametrize("seed", range(4))
def test_splits_are_stable_when_images_are_added_or_relabeled(seed, class_size, max_moved_fraction):
    labels = list("abcd" * class_size)
    before = assign_splits(labels, seed)
    extended = assign_splits(labels + list("abcd" * (class_size // 10)), seed)[: len(labels)]
    relabeled = assign_splits(["a" if i % 19 == 0 else x for i, x in enumerate(labels)], seed)
    for after in (extended, relabeled):
        assert (after != before).mean() <= max_moved_fraction
        assert not ((before == "train") & (after == "test")).any()


@pytest.mark.parametrize("seed", range(5))
def test_transitively_linked_groups_and_duplicates_share_a_split(seed):
    rng = np.random.default_rng(seed)
    group = [f"g{n}" if n < 200 else "" for n in rng.integers(0, 400, 600)]
    digest = [f"d{n}" for n in rng.integers(0, 1500, 600)]
    splits = assign_splits(list(rng.choice(list("abc"), 600)), seed, group=group, digest=digest)
    assert set(splits) == {"train", "validation", "test"}
    for keys in (group, digest):
        pairs = {(key, name) for key, name in zip(keys, splits, strict=True) if key}
        assert len(pairs) == len(dict(pairs))


def test_only_missing_splits_are_assigned():
    splits = assign_splits(list("ab" * 60), split=["train"] * 100 + ["test"] * 20)
    assert set(splits[:100]) == {"train", "validation"} and set(splits[100:]) == {"test"}
