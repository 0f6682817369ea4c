"""Reading public data sets, the packaged sample and TFDS."""

import collections
import dataclasses
import importlib.util
import itertools
import os
from pathlib import Path

import numpy as np
import pytest

from phantom_jax.config import load_config
from phantom_jax.config.options import Options
from phantom_jax.core.errors import UserError
from phantom_jax.core.files import write_csv
from phantom_jax.data.sources.manifest import read_manifest
from phantom_jax.data.sources.readers import read_labeled_images
from phantom_jax.data.table import ReadOptions
from tests.data.helpers import load_dataset
from tests.helpers import read_csv, write_class_directories, write_files, write_image


def test_csv_escapes_formulas_and_round_trips(tmp_path):
    labels = ["=1+1", "@x", "-a", "'=b", "-1", "it's"]
    write_csv(tmp_path / "out.csv", {"path": ["1.png"] * 6, "label": labels})
    cells = [row["label"] for row in read_csv(tmp_path / "out.csv")]
    assert cells == ["'=1+1", "'@x", "'-a", "''=b", "-1", "it's"]
    assert list(read_manifest(tmp_path / "out.csv").table.label) == labels


def test_holdout_domain_equals_the_test_split(tmp_path):
    for seed, domain in enumerate(["art", "photo", "Real World"]):
        write_class_directories(tmp_path / domain, count=6, seed=seed)
    table = load_dataset(tmp_path, holdout_domain="real world").table
    np.testing.assert_array_equal(table.split == "test", table.domain == "Real World")
    assert set(table.split) == {"train", "validation", "test"}
    with pytest.raises(UserError, match="Did you mean 'photo'"):
        load_dataset(tmp_path, holdout_domain="foto")


def test_unreadable_files_are_skipped_and_non_utf8_names_are_read(tmp_path):
    write_class_directories(tmp_path, count=4)
    (tmp_path / "red" / "empty.jpg").touch()
    write_image(tmp_path / "red" / os.fsdecode(b"caf\xe9.png"), 99)
    dataset = load_dataset(tmp_path)
    assert list(dataset.skipped) == [str(tmp_path / "red" / "empty.jpg")]
    assert len(dataset.table) == 13


@pytest.mark.slow
def test_fashion_sample_has_the_documented_splits_and_label_noise():
    dataset = load_dataset(
        **dataclasses.asdict(Options.from_config(load_config("quickstart")).data)
    )
    is_flipped = np.array(dataset.classes)[dataset.targets] != dataset.table.label
    assert collections.Counter(dataset.table.split) == {
        "train": 6000,
        "validation": 1500,
        "test": 2000,
    }
    assert collections.Counter(dataset.table.split[is_flipped]) == {
        "train": 1800,
        "validation": 450,
    }
    transition_counts = collections.Counter(
        zip(dataset.table.label[is_flipped], dataset.targets[is_flipped], strict=True)
    )
    assert len(transition_counts) == 90 and max(transition_counts.values()) < 50


def test_raf_db_reads_in_published_and_repacked_layouts(tmp_path):
    basic = write_files(
        tmp_path / "raf" / "basic",
        "Image/aligned/train_00001_aligned.jpg",
        "Image/aligned/test_0001_aligned.jpg",
    )
    (basic / "EmoLabel").mkdir()
    (basic / "EmoLabel" / "list_patition_label.txt").write_text(
        "test_0001.jpg 1\ntrain_00001.jpg 5\n"
    )
    write_files(
        tmp_path / "repack",
        "DATASET/train/5/train_00001_aligned.jpg",
        "DATASET/test/1/test_0001_aligned.jpg",
    )
    for name in ("raf", "repack"):
        table = read_labeled_images(tmp_path / name, ReadOptions()).table
        assert (list(table.label), list(table.split)) == (
            ["surprise", "sadness"],
            ["test", "train"],
        )
        assert all(Path(path).is_file() for path in table.path)


def test_pacs_split_lists_give_splits_and_domains(tmp_path):
    (tmp_path / "splits").mkdir()
    for seed, (domain, name) in enumerate(
        itertools.product(["art_painting", "photo"], ["train", "crossval"])
    ):
        files = [f"{domain}/{label}/{name}.jpg" for label in ("dog", "house")]
        for index, file in enumerate(files):
            write_image(tmp_path / "images" / file, [seed, index])
        (tmp_path / "splits" / f"{domain}_{name}_kfold.txt").write_text(
            f"{files[0]} 1\n{files[1]} 6\n"
        )
    table = load_dataset(tmp_path, holdout_domain="photo").table
    assert collections.Counter(table.domain + " " + table.split) == {
        "photo test": 4,
        "art_painting train": 2,
        "art_painting validation": 2,
    }
    assert all(f"/{label}/" in path for path, label in zip(table.path, table.label, strict=True))


@pytest.mark.slow
def test_tfds_source_equals_its_image_files(tmp_path, monkeypatch):
    import tensorflow_datasets as tfds

    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    monkeypatch.setattr(tfds.core.constants, "DATA_DIR", str(tmp_path / "tfds"))
    paths = sorted(write_class_directories(tmp_path / "files", count=5).glob("*/*.png"))

    class Colors(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            label = tfds.features.ClassLabel(names=["blue", "green", "red"])
            features = tfds.features.FeaturesDict({"image": tfds.features.Image(), "label": label})
            return tfds.core.DatasetInfo(builder=self, features=features)

        def _split_generators(self, _):
            return {
                "train": self._generate_examples(paths[1:]),
                "test": self._generate_examples(paths[:1]),
            }

        def _generate_examples(self, paths):
            for path in paths:
                yield str(path), {"image": path, "label": path.parent.name}

    if not importlib.util.find_spec("tensorflow"):
        with pytest.raises(UserError, match="tfds extra, so nothing was downloaded"):
            load_dataset("tfds:colors")
        assert not (tmp_path / "tfds" / "colors").exists()
        Colors(file_format="array_record").download_and_prepare()
    dataset, from_files = load_dataset("tfds:colors"), load_dataset(tmp_path / "files")
    assert list(dataset.table.label) == list(from_files.table.label)
    assert list(dataset.table.label[dataset.get_split_indices("test")]) == ["blue"]
    np.testing.assert_array_equal(
        dataset.images.read(slice(None)), from_files.images.read(slice(None))
    )
    with pytest.raises(UserError, match="Could not open tfds:"):
        load_dataset("tfds:colors/not a name")
