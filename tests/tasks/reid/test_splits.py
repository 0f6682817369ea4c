"""Identity splits, view IDs, query sets and identity-balanced batches."""

import collections

import numpy as np
import pytest
from PIL import ExifTags, Image

from phantom_jax.core.errors import UserError
from phantom_jax.data.table import Table
from phantom_jax.tasks.reid.multiquery import make_query_sets
from phantom_jax.tasks.reid.sampling import IdentityBatchSampler
from phantom_jax.tasks.reid.splits import complete_reid_splits, compute_view_ids
from tests.data.helpers import load_dataset
from tests.helpers import write_image


def make_table(labels, **columns):
    names = [f"image{index}" for index in range(len(labels))]
    return Table.from_paths(names, label=list(labels), digest=names, **columns)


def make_split_table(labels, **columns):
    return complete_reid_splits(make_table(labels, **columns), 0, 0.1, 0.2)


def get_labels(table, split):
    return set(table.label[table.split == split])


@pytest.mark.parametrize("camera_count", [0, 1, 3])
@pytest.mark.parametrize("identity_count", [3, 4, 80])
def test_splits_are_disjoint_by_identity_and_every_query_can_match(camera_count, identity_count):
    rng = np.random.default_rng(identity_count)
    labels = [f"id{n}" for n in range(identity_count) for _ in range(rng.integers(3, 9))]
    labels.append("singleton")
    cameras = [str(index % camera_count) if camera_count else "" for index in range(len(labels))]
    table = make_split_table(labels, camera=cameras)
    training, validation, queries, gallery = (
        get_labels(table, split) for split in ("train", "validation", "query", "gallery")
    )
    assert queries == gallery and len(queries) >= 2 and "singleton" in training
    assert len(training) + len(validation) + len(queries) == identity_count + 1
    assert bool(validation) == (identity_count == 80)
    view_ids = compute_view_ids(table)
    for index in np.flatnonzero(table.split == "query"):
        is_match = (table.label == table.label[index]) & (view_ids != view_ids[index])
        assert "gallery" in table.split[is_match]


@pytest.mark.parametrize(
    ("labels", "columns", "message"),
    [
        ("abcd", {}, r"none of their identities \(c\)"),
        ("abccd", {"camera": list("12112")}, "shares its camera"),
        ("abcc", {"group": list("12gg")}, "shares its group"),
    ],
)
def test_supplied_split_without_a_match_is_rejected(labels, columns, message):
    splits = ["train", "train", "query", "gallery", "gallery"][: len(labels)]
    with pytest.raises(UserError, match=message):
        make_split_table(labels, split=splits, **columns)


def test_identities_with_one_image_cannot_form_a_test_split():
    with pytest.raises(UserError, match="nothing to test on"):
        make_split_table("abcd")


def test_validation_split_of_training_identities_gains_unseen_identities():
    labels = [f"id{n}" for n in range(40) for _ in range(4)]
    table = make_split_table(labels, split=["train", "train", "train", "validation"] * 40)
    assert len(get_labels(table, "validation") - get_labels(table, "train")) > 5


def test_near_duplicates_share_a_view_across_cameras():
    table = make_table("xxx", camera=list("123"), duplicate_group=["a", "a", ""])
    first, second, third = compute_view_ids(table)
    assert first == second != third


def test_exif_burst_images_share_one_duplicate_group(tmp_path):
    for identity, index in np.ndindex(6, 6):
        exif = Image.Exif()
        timestamp = f"2020:01:0{1 + index // 3} 10:0{identity}:0{index}"
        exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = timestamp
        path = write_image(tmp_path / str(identity) / f"{index}.jpg", [identity, index])
        Image.open(path).copy().save(path, exif=exif)
    table = load_dataset(tmp_path, "reid", image_size=(32, 32)).table
    assert np.unique(table.duplicate_group, return_counts=True)[1].tolist() == [3] * 12


def test_query_sets_are_half_of_each_identity_and_camera():
    labels = list("aaaaaaaab") + ["0000"] * 4
    splits = ["query"] + ["gallery"] * 7 + ["query"] + ["gallery"] * 4
    table = make_table(labels, camera=list("1111122211111"), split=splits)
    sets = make_query_sets(table, seed=0)
    assert [list(table.label[rows] + table.camera[rows]) for rows in sets] == [["a1", "a1"], ["a2"]]


@pytest.mark.parametrize("identity_count", [2, 12])
def test_batches_are_balanced_by_identity_and_cover_all_images(identity_count):
    labels = np.repeat(np.arange(identity_count), np.arange(identity_count) + 1)
    sampler = IdentityBatchSampler(
        np.arange(len(labels)), labels, batch_size=16, images_per_identity=4, seed=0
    )
    for batch in map(sampler, range(30)):
        counts = collections.Counter(labels[batch])
        assert list(counts.values()) == ([4] * 4 if identity_count > 4 else [8, 8])
        assert all(len(set(rows)) == min(4, labels[rows[0]] + 1) for rows in batch.reshape(4, 4))
    assert len({index for step in range(100) for index in sampler(step)}) == len(labels)
