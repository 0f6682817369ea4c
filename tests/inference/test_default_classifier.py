"""The default frozen classifier in use: input types, threads and export."""

import io
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image

import phantom_jax
from phantom_jax.core.errors import UserError
from phantom_jax.encoders.pretrained import read_weights
from tests.helpers import run_cli, write_fashion_images

pytestmark = pytest.mark.slow

EXIF_ORIENTATION = 274


@pytest.fixture(scope="module")
def held_out_paths(tmp_path_factory):
    directory = write_fashion_images(tmp_path_factory.mktemp("held_out"), 40, start=100)
    return sorted(directory.glob("*/*"))


def test_all_input_types_give_the_same_prediction(frozen_run, fashion_directory, tmp_path):
    model, path = frozen_run.model, tmp_path / "rotated.png"
    upright = Image.open(fashion_directory / "sneaker" / "0.png")
    exif = Image.Exif()
    exif[EXIF_ORIENTATION] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif)
    buffer = io.BytesIO()
    upright.save(buffer, "PNG")
    with path.open("rb") as file, Image.open(path) as rotated:
        inputs = [path, path.read_bytes(), file, file, buffer, rotated, upright, np.array(upright)]
        batched = model.predict(inputs).probabilities
        unbatched = np.concatenate([model.predict(image).probabilities for image in inputs])
        assert rotated.size == (28, 28)
        assert rotated.getexif()[EXIF_ORIENTATION] == 6
    assert (batched == batched[0]).all()
    assert (unbatched == unbatched[0]).all()
    np.testing.assert_allclose(unbatched, batched, atol=0.02)
    for invalid, message in [(b"text", "image 0"), (io.StringIO(), "'rb'"), (None, "Pass a path")]:
        with pytest.raises(UserError, match=message):
            model.predict(invalid)


def test_predict_is_thread_safe(frozen_run, fashion_directory):
    model, paths = phantom_jax.load(frozen_run.path), sorted(fashion_directory.glob("*/?.png"))
    batches = [paths[start : start + 1 + start % 3] for start in range(36)]
    with ThreadPoolExecutor(8) as executor:
        predictions = list(executor.map(model.predict, batches))
    for batch, actual in zip(batches, predictions, strict=True):
        np.testing.assert_array_equal(actual.probabilities, model.predict(batch).probabilities)


def test_export_matches_the_published_backbone_and_the_predictions(
    frozen_run, held_out_paths, tmp_path
):
    cache_directory = Path(os.environ["JAX_COMPILATION_CACHE_DIR"])
    earlier_entries = set(cache_directory.glob("*"))
    run_cli("export", f"--workdir={frozen_run.path}", f"--output={tmp_path}")
    for entry in set(cache_directory.glob("*")) - earlier_entries:
        assert entry.stat().st_size < 40 * 2**20  # The weights have 84 MiB.
    published_weights = read_weights("timm/vit_small_patch14_dinov2.lvd142m")
    np.testing.assert_equal(read_weights(str(tmp_path / "backbone.safetensors")), published_weights)
    model = phantom_jax.load(tmp_path)
    images = np.stack([model.preprocessing.read(path) for path in held_out_paths])
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    [expected] = session.run(["probabilities"], {"images": images})
    # The documented tolerance between bfloat16 inference and a float32 export.
    differences = np.abs(model.predict(held_out_paths).probabilities - expected).max(1)
    assert differences.mean() < 0.005
    assert differences.max() < 0.1


def test_corrupted_images_are_atypical_and_clean_images_are_not(frozen_run, held_out_paths):
    model = frozen_run.model
    images = [model.preprocessing.read(path) for path in held_out_paths]
    # The target is 1%, and the threshold is fitted on 48 images. The bound adds three
    # Agresti-Coull standard errors.
    assert model.predict(images).atypical.mean() < 0.01 + 0.089
    assert model.predict(map(phantom_jax.corruptions.fog, images)).atypical.mean() > 0.9
