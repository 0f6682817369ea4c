"""A run that is trained with corrections keeps the splits of the reviewed run."""

import numpy as np

from phantom_jax.data.parent_run import inherit_splits
from phantom_jax.data.table import Table


def make_table(rows):
    """Parses space-separated `name:label:split` rows. The name is the path and the digest."""
    names, labels, splits = zip(*(row.split(":") for row in rows.split()), strict=True)
    return Table.from_paths(names, digest=names, label=labels, split=splits)


def test_new_image_inherits_split_of_its_group_unless_source_supplies_one():
    parent = make_table("a:x:test b:x:train c:x:train")
    table = make_table("a:x:train b:x:test c:x:validation copy:x:train new:x:validation")
    table = table.replace(group=["g", "", "", "g", ""])
    source_splits = np.array(["", "", "validation", "", ""], object)
    splits = inherit_splits(table, source_splits, parent, by_identity=False).split
    assert list(splits) == ["test", "train", "validation", "test", "train"]


def test_relabeled_or_new_image_inherits_split_of_its_identity():
    parent = make_table("a:1:query b:1:gallery c:1:query d:2:train e:2:train f:3:train")
    table = make_table("a:1:train b:1:train c:2:query d:2:gallery e:1:train f:9:query g:1:train")
    splits = inherit_splits(table, np.full(7, "", object), parent, by_identity=True).split
    assert list(splits) == ["query", "gallery", "train", "train", "gallery", "train", "gallery"]
