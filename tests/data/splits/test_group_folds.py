import numpy as np

from phantom_jax.data.splits.assignment import assign_group_folds
from phantom_jax.data.table import Table


def test_folds_are_stratified_and_keep_groups_and_duplicates_together():
    indices = np.arange(100)
    table = Table.from_paths(
        indices.astype(str),
        digest=[str(index % 90) for index in indices],
        group=["g"] * 5 + [""] * 95,
    )
    fold_ids = assign_group_folds(table, indices % 2, seed=0)
    assert len({*fold_ids[:5], *fold_ids[90:95]}) == 1 and (fold_ids[:10] == fold_ids[90:]).all()
    assert all(set(fold_ids[label::2]) == set(range(5)) for label in (0, 1))
    one_group_per_class = table.replace(group=(indices % 2).astype(str))
    assert set(assign_group_folds(one_group_per_class, indices % 2, seed=0)[::2]) == set(range(5))
