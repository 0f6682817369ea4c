"""Image collections and the pixel cache."""

import os
import shutil
import types
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from phantom_jax.core import cache
from phantom_jax.core.errors import UserError
from phantom_jax.data.images import preprocessing
from phantom_jax.data.images.collection import ImageCollection, decode_images
from phantom_jax.data.images.preprocessing import Preprocessing
from tests.helpers import write_image

PREPROCESSING = Preprocessing((6, 8), "stretch")


@pytest.fixture
def paths(tmp_path, monkeypatch):
    """Six image files of equal size, and an empty cache."""
    monkeypatch.setenv("PHANTOM_JAX_CACHE", str(tmp_path / "cache"))
    return [str(write_image(tmp_path / f"{index}.bmp", index)) for index in range(6)]


def load_images(paths):
    return ImageCollection.from_paths(paths, PREPROCESSING)


def assert_matches_files(images, paths):
    np.testing.assert_array_equal(images.read(slice(None)), list(map(PREPROCESSING.read, paths)))


def test_from_paths_preserves_order_and_repeats_and_accepts_path_objects(paths):
    paths = [paths[3], paths[0], paths[3]]
    images = load_images(map(Path, paths))
    assert images.paths.tolist() == paths
    assert images.digests[0] == images.digests[2] != images.digests[1]
    assert_matches_files(images, paths)


def test_from_paths_accepts_no_paths(paths):
    assert list(load_images([])) == []


def test_unreadable_file_raises_in_from_paths_and_is_reported_by_decode_images(paths):
    Path(paths[1]).write_text("not an image")
    with pytest.raises(UserError, match=r"1\.bmp: not an image"):
        load_images(paths)
    images, errors = decode_images(paths, PREPROCESSING)
    assert np.flatnonzero(errors).tolist() == np.flatnonzero(images.digests == "").tolist() == [1]


def test_cache_keys_are_stable_across_releases(paths, tmp_path):
    Path(paths[0]).write_bytes(b"P5 1 1 255 \x80")
    images = load_images([paths[0], f"{paths[0]}#xywh=0,0,1,1"])
    assert images.digests.tolist() == ["af35d67c5af706e216bbaf63", "0980d85c3962c5eae4d08b1f"]
    [shard] = (tmp_path / "cache" / "images").iterdir()
    assert shard.name.startswith("55f373e00822cf72-")
    assert (shard / "digests").read_text().split() == images.digests.tolist()


def test_cache_decodes_only_new_content_regardless_of_path(paths, tmp_path, monkeypatch):
    first = load_images(paths[:5])
    original_pixels = first.read(slice(None))
    shutil.copy2(paths[4], paths[0])  # The size is equal, and the mtime is old.
    decode_image = mock.Mock(wraps=preprocessing.decode_image)
    monkeypatch.setattr(preprocessing, "decode_image", decode_image)
    (tmp_path / "moved").mkdir()
    load_images([shutil.copy(path, tmp_path / "moved") for path in paths[:5]])
    second = load_images(paths)
    assert [call.args[0] for call in decode_image.call_args_list] == [paths[5]]
    assert second.digests[0] == second.digests[4] != first.digests[0]
    assert_matches_files(second, paths)
    shutil.rmtree(tmp_path / "cache")  # An open collection outlives its cache files.
    np.testing.assert_array_equal(first.read(slice(None)), original_pixels)


@pytest.mark.parametrize("name", ["pixels", "digests", "digests.sqlite"])
@pytest.mark.parametrize("size_change", [-30, 30])
def test_cache_recovers_from_partially_written_file(name, size_change, paths, tmp_path):
    load_images(paths[:4])
    [file] = [path for path in (tmp_path / "cache").rglob(name) if path.is_file()]
    os.truncate(file, 100 if name.endswith("sqlite") else file.stat().st_size + size_change)
    assert_matches_files(load_images(paths), paths)


def test_cache_evicts_least_recently_used_shards(paths, tmp_path, monkeypatch):
    monkeypatch.setitem(cache.MAX_CACHE_BYTES, "images", 15_000)  # Enough for one shard.
    for path in paths[:3]:
        load_images([path])
    shards = sorted((tmp_path / "cache" / "images").iterdir(), key=os.path.getmtime)
    for timestamp, shard in enumerate(shards):
        os.utime(shard, (timestamp, timestamp))
    load_images(paths[:1] + paths[3:])
    assert [shard.exists() for shard in shards] == [True, False, False]


def test_images_are_decoded_on_demand_when_disk_space_is_low(paths, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=1000))
    images = load_images(paths)
    assert not images.cache_entries
    assert_matches_files(images, paths)
