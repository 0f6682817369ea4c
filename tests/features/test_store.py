"""The feature cache, on unlabeled images."""

import shutil

import numpy as np
import pytest

import phantom_jax
from phantom_jax.core.errors import UserError
from phantom_jax.data.images.collection import ImageCollection
from phantom_jax.data.images.preprocessing import Preprocessing
from phantom_jax.features.store import FeatureStore
from tests.helpers import FIXTURES

PATHS = sorted(FIXTURES.glob("format_1/photos/red/*.png"))


class PixelExtractor:
    """Uses pixels as features, and counts the images that it receives."""

    fingerprint = "pixels"
    image_count = 0

    def iterate_batches(self, images):
        pixels = np.float32([np.ravel(image) for image in images])
        self.image_count += len(pixels)
        yield {"pooled": pixels, "statistics": pixels[:, 0]}


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("PHANTOM_JAX_CACHE", str(tmp_path / "cache"))
    return FeatureStore(PixelExtractor())


def load_images(paths):
    return ImageCollection.from_paths(paths, Preprocessing((4, 4), "stretch"))


def test_features_are_computed_once_per_content_and_returned_in_order(store, tmp_path):
    store.add(load_images(PATHS[:4]))
    renamed_path = shutil.copy(PATHS[0], tmp_path / "renamed.png")
    images = load_images([*PATHS[::-1], renamed_path, PATHS[7]])
    features = FeatureStore(store.extractor).get_features(images)
    assert store.extractor.image_count == len(PATHS)
    expected = np.float32([image.ravel() for image in images])
    np.testing.assert_equal(features, {"pooled": expected, "statistics": expected[:, 0]})
    assert list(store.read(images.digests, include_statistics=False)) == ["pooled"]


def test_reading_an_absent_key_raises(store):
    store.add(load_images(PATHS[:1]))
    with pytest.raises(UserError, match="rows are missing"):
        store.read(np.array(["absent"]))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("format_1/export", "17712cb2bd3387b2fa8e4888"),
        ("format_1/reid_export", "77a99c906e840b850d8bb362"),
        ("format_2/run", "676bdc854154458d8854dbe0"),
    ],
)
def test_cache_fingerprint_is_pinned(name, expected):
    assert phantom_jax.load(FIXTURES / name).extractor.fingerprint == expected
