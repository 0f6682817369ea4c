"""Image headers, and the image cache under concurrent reads and on a full disk."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from phantom_jax.core.errors import DiskFullError
from phantom_jax.data.images.collection import decode_images
from phantom_jax.data.images.digests import compute_digests
from phantom_jax.data.images.image_files import decode_image, read_image_header
from phantom_jax.data.images.preprocessing import Preprocessing
from tests.core.helpers import limit_file_size
from tests.helpers import write_image


@pytest.mark.slow
def test_concurrent_cache_reads_return_requested_images(image_directory):
    paths = sorted(map(str, image_directory.glob("*/*")))
    preprocessing = Preprocessing((64, 64), "stretch")
    images = decode_images(paths, preprocessing).images
    expected = np.stack([preprocessing.read(path) for path in paths])
    batches = np.random.default_rng(0).integers(len(paths), size=(64, 32))
    with ThreadPoolExecutor(8) as pool:
        for indices, actual in zip(batches, pool.map(images.read, batches), strict=True):
            np.testing.assert_array_equal(actual, expected[indices])


def test_full_disk_error_names_image_cache_and_retry_succeeds(tmp_path, monkeypatch):
    monkeypatch.setenv("PHANTOM_JAX_CACHE", str(tmp_path))
    paths, preprocessing = [str(write_image(tmp_path / "a.png", 0))], Preprocessing((8, 8), "crop")
    with limit_file_size(100):
        assert all(compute_digests(paths))
        with pytest.raises(DiskFullError, match=re.escape(str(tmp_path / "images"))):
            decode_images(paths, preprocessing)
    [actual] = decode_images(paths, preprocessing).images
    np.testing.assert_array_equal(actual, preprocessing.read(paths[0]))


@pytest.mark.parametrize("suffix", ["jpg", "mpo", "png", "webp", "tif", "avif", "heic"])
@pytest.mark.parametrize("orientation", [1, 3, 5, 6, 8])
def test_header_size_equals_upright_size(suffix, orientation, tmp_path):
    path, image, exif = tmp_path / f"a.{suffix}", Image.new("RGB", (48, 32)), Image.Exif()
    exif[0x0112] = orientation
    frames = {"save_all": True, "append_images": [image]} if suffix == "mpo" else {}
    image.save(path, exif=exif.tobytes(), **frames)
    expected = (32, 48) if orientation > 4 else (48, 32)
    assert read_image_header(str(path))[0] == decode_image(path).size == expected
