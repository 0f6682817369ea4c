import colorsys

import jax
import numpy as np
import pytest
from PIL import Image

from phantom_jax.config.options import AugmentOptions
from phantom_jax.ops.augmentation import augment_image

IMAGE = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
VERTICAL_RAMP = np.broadcast_to(np.arange(41, dtype=np.uint8)[:, None, None] * 6, (41, 9, 3))
VIEW_COUNT = 400
RATE_TOLERANCE = 3 * 0.5 / VIEW_COUNT**0.5  # Three standard errors at a probability of 0.5.


def sample_views(image, **values):
    options = AugmentOptions(**{"mirror": False} | values)

    @jax.jit
    def augment_batch(image):
        keys = jax.random.split(jax.random.key(0), VIEW_COUNT)
        return jax.vmap(lambda key: augment_image(image, key, options))(keys)

    return np.asarray(augment_batch(image))


def get_distinct_images(images):
    return {image.tobytes() for image in images}


@pytest.mark.parametrize(
    ("mirror", "expected"), [(False, [IMAGE]), (True, [IMAGE, IMAGE[:, ::-1]])]
)
def test_mirror_produces_only_the_image_and_its_horizontal_flip(mirror, expected):
    assert get_distinct_images(sample_views(IMAGE, mirror=mirror)) == get_distinct_images(expected)


@pytest.mark.parametrize(("padding", "numpy_mode"), [("edge", "edge"), ("black", "constant")])
def test_translate_produces_exactly_the_allowed_shifts(padding, numpy_mode):
    padded = np.pad(IMAGE, [(1, 1), (1, 1), (0, 0)], numpy_mode)
    expected = [padded[y : y + 6, x : x + 8] for y in range(3) for x in range(3)]
    views = sample_views(IMAGE, translate=0.2, padding=padding)
    assert get_distinct_images(views) == get_distinct_images(expected)


def test_enlarge_scales_and_crops_at_its_probability():
    columns = sample_views(VERTICAL_RAMP, enlarge=0.5)[:, :, 0, 0].astype(int)
    spans = columns[:, -1] - columns[:, 0]
    assert (spans == 240).mean() == pytest.approx(0.5, abs=RATE_TOLERANCE)
    assert np.abs(spans[spans < 240] - 240 / 1.125).max() < 1 and columns[:, 0].max() > 20


def test_erase_covers_a_bounded_area_at_its_probability():
    areas = (sample_views(np.zeros((40, 40, 3), np.uint8), erase=0.5) > 0).mean((1, 2, 3))
    assert (areas > 0).mean() == pytest.approx(0.5, abs=RATE_TOLERANCE)
    assert areas[areas > 0].min() > 0.01 and 0.2 < areas.max() < 0.28


def test_zoom_scales_about_the_center():
    columns = sample_views(VERTICAL_RAMP, zoom=0.25)[:, :, 0, 0].astype(float)
    factors = 20 * 6 / (columns[:, 30] - columns[:, 10])
    assert (columns[:, 20] == 120).all()
    assert (factors.min(), factors.max()) == pytest.approx((0.8, 1.25), abs=0.02)


def test_repaint_changes_colors_at_its_probability_and_preserves_regions():
    image = np.full((12, 12, 3), (200, 60, 20), np.uint8)
    image[:, 6:] = (10, 30, 240)
    image[6:] //= 4
    views = sample_views(image, repaint=0.5)
    assert (views != image).any((1, 2, 3)).mean() == pytest.approx(0.5, abs=RATE_TOLERANCE)
    assert (views[:, :5, :5] == views[:, :1, :1]).all()
    assert (views[:, 0, 0] != views[:, 6, 0]).any(1).mean() > 0.95


def test_grayscale_matches_pillow_at_its_probability():
    views = sample_views(IMAGE, grayscale=0.5)
    is_converted = (views != IMAGE).any((1, 2, 3))
    expected = np.asarray(Image.fromarray(IMAGE).convert("L").convert("RGB"), int)
    assert np.abs(views[is_converted] - expected).max() <= 1
    assert is_converted.mean() == pytest.approx(0.5, abs=RATE_TOLERANCE)


def test_color_jitter_spans_its_brightness_and_hue_ranges():
    gray = sample_views(np.full((4, 4, 3), 100, np.uint8), color_jitter=0.2)
    assert not np.ptp(gray, axis=-1).any()
    assert (gray.min(), gray.max()) == pytest.approx((80, 120), abs=1)
    cyan = sample_views(np.tile(np.uint8([60, 120, 120]), (4, 4, 1)), color_jitter=0.2)
    hues = [colorsys.rgb_to_hsv(*pixel / 255)[0] for pixel in cyan[:, 0, 0]]
    assert (min(hues), max(hues)) == pytest.approx((0.3, 0.7), abs=0.02)
