import math

import cv2
import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from phantom_jax import corruptions
from phantom_jax.tasks.reid.multiquery import EXTRA_DEGRADATIONS, PAPER_DEGRADATIONS


@pytest.fixture(scope="module")
def image():
    rng = np.random.default_rng(0)
    coarse = Image.fromarray(rng.integers(0, 226, (8, 4, 3), np.uint8))
    return np.asarray(coarse.resize((128, 256))).clip(0, 225) + rng.integers(
        0, 30, (256, 128, 3), np.uint8
    )


def assert_within_one_gray_level(actual, expected):
    assert actual.dtype == np.uint8 and actual.shape == expected.shape
    assert np.abs(actual.astype(int) - expected).max() <= 1


@pytest.mark.parametrize(("beta", "size"), [(0.3, 10), (0.1, 8)])
def test_fog_matches_its_definition_pixel_by_pixel(image, beta, size):
    expected = np.empty(image.shape, int)
    for y, x in np.ndindex(256, 128):
        transmission = math.exp(-beta * max(size - 0.04 * math.dist((y, x), (6, 64)), 0))
        expected[y, x] = image[y, x] * transmission + 255 * (1 - transmission)
    assert_within_one_gray_level(corruptions.fog(image, beta, size), expected)
    assert_within_one_gray_level(corruptions.fog(image[::2, ::2], beta, size), expected[::2, ::2])


@pytest.mark.parametrize(("degree", "angle"), [(30, 10), (15, 10), (20, -45)])
def test_blur_matches_scipy(image, degree, angle):
    cos, sin = math.cos(math.radians(angle)), math.sin(math.radians(angle))
    rotation, center = np.array([[cos, sin], [-sin, cos]]), np.full(2, degree / 2)
    line = ndimage.affine_transform(
        np.eye(degree), rotation, center - rotation @ center, order=1, mode="grid-constant"
    )
    # The definition rotates the line with OpenCV, which interpolates in steps of 1/32 of a pixel.
    kernel = cv2.warpAffine(np.eye(degree), cv2.getRotationMatrix2D(center, angle, 1), line.shape)
    np.testing.assert_allclose(kernel, line, atol=0.04)
    blurred = ndimage.correlate(
        np.float64(image), kernel[..., None] / degree, mode="mirror"
    ).round()
    expected = (255 * (blurred - blurred.min()) / np.ptp(blurred)).round()
    difference = np.abs(corruptions.motion_blur(image, degree, angle) - expected)
    # A sum that ends in a half may round either way, and normalization magnifies that.
    assert (difference == 0).mean() > 0.99 and difference.max() <= 2


@pytest.mark.parametrize("ratio", [0.3, 0.5, 1.0])
def test_crop_stretches_top_rows_to_full_height(image, ratio):
    top = Image.fromarray(image[: int(256 * ratio)]).resize((128, 256), Image.Resampling.BILINEAR)
    assert_within_one_gray_level(corruptions.crop(image, ratio), np.asarray(top))


def test_noise_is_unclipped_with_std_equal_to_strength():
    noise = (
        corruptions.gaussian_noise(np.ones(100_000, np.float32), 0.7, np.random.default_rng(0)) - 1
    )
    assert (noise.mean(), noise.std()) == pytest.approx((0, 0.7), abs=0.01) and noise.max() > 2


@pytest.mark.parametrize("kind", PAPER_DEGRADATIONS | EXTRA_DEGRADATIONS)
def test_degrade_is_deterministic_and_does_not_modify_input(kind, image):
    small = image[:64, :32].copy()
    strength = (PAPER_DEGRADATIONS | EXTRA_DEGRADATIONS)[kind].main_strength
    first, second = (
        corruptions.degrade(small, kind, strength, np.random.default_rng(1), np.float32)
        for _ in range(2)
    )
    np.testing.assert_array_equal(first, second)
    np.testing.assert_array_equal(small, image[:64, :32])
    assert first.shape == small.shape and np.abs(first - small).mean() > 0.5


def test_scramble_permutes_and_inverts_pixels():
    image = np.arange(60, dtype=np.uint8).reshape(4, 5, 3)
    restored = 255 - corruptions.scramble(image, 4, np.random.default_rng(0))
    assert sorted(restored.ravel()) == list(range(60)) and (restored != image).any()
