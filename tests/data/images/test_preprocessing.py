"""Decoding and resizing."""

import struct

import cv2
import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from phantom_jax.data.images import image_files, preprocessing
from phantom_jax.data.images.image_files import UnreadableImageError
from phantom_jax.data.images.preprocessing import Preprocessing
from tests.helpers import write_image

GRAY = np.arange(48, dtype=np.uint8).reshape(6, 8) * 5
RGB = np.stack([GRAY] * 3, -1)
IDENTITY = Preprocessing((6, 8), "stretch")


def make_rotated_image():
    exif = Image.Exif()
    exif[0x0112] = 6
    return Image.fromarray(np.rot90(RGB)), {"exif": exif}


def make_large_png_metadata():
    metadata = PngImagePlugin.PngInfo()
    metadata.add_itxt("XML:com.adobe.xmp", "<step/>" * 200_000, zip=True)
    return metadata


@pytest.mark.parametrize(
    ("name", "image", "options"),
    [
        ("gray.png", Image.fromarray(GRAY), {}),
        ("palette.gif", Image.fromarray(GRAY).convert("P"), {}),
        ("16bit.png", Image.fromarray(GRAY.astype(np.uint16) * 257), {}),
        ("16bit.tif", Image.fromarray(GRAY.astype(np.uint16) * 257), {}),
        ("float.tif", Image.fromarray(GRAY.astype(np.float32) / 255), {}),
        ("print.tif", Image.fromarray(RGB).convert("CMYK"), {}),
        ("sketch.png", Image.fromarray(np.dstack([0 * RGB, 255 - GRAY])), {}),
        ("plain.bmp", Image.fromarray(RGB), {}),
        ("plain.webp", Image.fromarray(RGB), {"lossless": True}),
        ("misnamed.jpg", Image.fromarray(RGB), {"format": "PNG"}),
        ("rotated.png", *make_rotated_image()),
        ("rotated.tif", *make_rotated_image()),
        ("history.png", Image.fromarray(RGB), {"pnginfo": make_large_png_metadata()}),
    ],
)
def test_formats_modes_and_orientations_decode_to_equal_pixels(name, image, options, tmp_path):
    image.save(tmp_path / name, **options)
    np.testing.assert_array_equal(IDENTITY.read(tmp_path / name), RGB)


def test_truncated_and_oversized_files_are_unreadable(tmp_path, monkeypatch):
    path = write_image(tmp_path / "complete.jpg", 0, size=(64, 64))
    (tmp_path / "partial.jpg").write_bytes(path.read_bytes()[:-300])
    with pytest.raises(UnreadableImageError, match="truncated"):
        IDENTITY.read(tmp_path / "partial.jpg")
    monkeypatch.setattr(image_files, "MAX_JPEG_PIXELS", 64 * 64 - 1)
    with pytest.raises(UnreadableImageError, match="million pixels"):
        IDENTITY.read(path)


def test_exif_orientation_applies_to_heic_and_to_jpeg_with_malformed_tags(tmp_path):
    image, options = make_rotated_image()
    large = image.resize((60, 80), Image.Resampling.NEAREST)
    large.save(tmp_path / "a.heic", quality=100, exif=options["exif"].tobytes())
    # An orientation tag, and a resolution tag that is wrongly stored as text.
    tags = struct.pack("<H" + "HHI4s" * 2 + "I", 2, 274, 3, 1, b"\6", 282, 2, 3, b"72", 0)
    large.save(tmp_path / "b.jpg", quality=100, exif=b"Exif\0\0II*\0\10\0\0\0" + tags)
    for name in ("a.heic", "b.jpg"):
        assert np.abs(IDENTITY.read(tmp_path / name) - RGB.astype(int)).mean() < 3


@pytest.mark.slow
def test_large_jpeg_is_decoded_at_reduced_scale(tmp_path):
    Image.fromarray(GRAY).resize((12000, 9000), Image.Resampling.NEAREST).save(tmp_path / "a.jpg")
    assert image_files.decode_image(tmp_path / "a.jpg", IDENTITY.min_decode_side).size == (
        1500,
        1125,
    )
    cropped = IDENTITY.read(f"{tmp_path}/a.jpg#xywh=1500,3000,1500,1500")
    assert np.abs(cropped - GRAY[2, 1].astype(int)).max() < 4


def test_white_content_with_transparency_is_composited_onto_black(tmp_path):
    Image.fromarray(np.dstack([0 * RGB + 255, GRAY])).save(tmp_path / "a.png")
    np.testing.assert_array_equal(IDENTITY.read(tmp_path / "a.png"), RGB)


@pytest.mark.parametrize(
    ("suffix", "dtype", "black", "white", "channels"),
    [
        (".png", np.uint16, 0, 1023, 1),
        (".png", np.uint16, 0, 4095, 3),
        (".tif", np.uint16, 0, 65535, 3),
        (".tif", np.uint16, 29000, 31000, 1),
        (".tif", np.int32, -1000, 400, 1),
        (".tif", np.float32, 0, 255, 1),
        (".tif", np.float32, -1, 1, 3),
    ],
)
def test_high_bit_depth_images_are_rescaled_by_one_shared_range(
    suffix, dtype, black, white, channels, tmp_path
):
    pixels = np.random.default_rng(0).integers(0, 256, (40, 40, channels)).clip(5, 250) * 1.04 - 5
    paths, expected_images = (
        [str(tmp_path / f"{n}{suffix}") for n in range(2)],
        [pixels, pixels / 2],
    )
    for path, expected in zip(paths, expected_images, strict=True):
        values = black + expected.clip(0, 255) / 255 * (white - black)
        cv2.imwrite(path, values[..., ::-1].astype(dtype))
    rescaling = Preprocessing(
        (40, 40), "stretch", value_range=preprocessing.estimate_value_range(paths)
    )
    for path, expected in zip(paths, expected_images, strict=True):
        assert np.abs(rescaling.read(path) - expected).max() < 1.5


def test_resize_modes_crop_stretch_and_pad():
    wide = np.full((8, 24, 3), 200, np.uint8)
    wide[:, :6] = 100
    resized = {
        mode: Preprocessing((12, 12), mode).transform(Image.fromarray(wide))[..., 0]
        for mode in ("stretch", "pad", "crop")
    }
    assert (resized["crop"] == 200).all()
    assert (resized["stretch"][:, 0] == 100).all() and (resized["stretch"][:, -1] == 200).all()
    assert list(resized["pad"][:, -1]) == [0] * 4 + [200] * 4 + [0] * 4
