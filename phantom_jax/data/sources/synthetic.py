"""Generates seeded synthetic figures, to try re-identification without personal data."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

_HEIGHT, _WIDTH = 64, 32
_TRAIN_IDENTITY_COUNT, _TEST_IDENTITY_COUNT, _CAMERA_COUNT, _FRAME_COUNT = 150, 50, 3, 6


def write_synthetic_reid_dataset(directory: Path) -> None:
    """Writes the sample in Market-1501's layout. Each camera has its own background and tint."""
    rng = np.random.default_rng(0)
    backgrounds, tints = (
        rng.uniform(60, 200, (_CAMERA_COUNT, 3)),
        rng.uniform(0.7, 1.2, (_CAMERA_COUNT, 3)),
    )
    for identity in range(1, _TRAIN_IDENTITY_COUNT + _TEST_IDENTITY_COUNT + 1):
        colors, style = rng.integers(20, 236, (5, 3)), rng.random(3)
        for camera, frame in np.ndindex(_CAMERA_COUNT, _FRAME_COUNT):
            pixels = _draw_figure(colors, style, backgrounds[camera], rng) * tints[camera]
            pixels = pixels * rng.uniform(0.75, 1.15) + rng.normal(0, 6, pixels.shape)
            split = "bounding_box_test" if frame else "query"
            split = "bounding_box_train" if identity <= _TRAIN_IDENTITY_COUNT else split
            path = directory / split / f"{identity:04}_c{camera + 1}s1_{frame:06}_00.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path, compress_level=1)


def _draw_figure(
    colors: np.ndarray, style: np.ndarray, background: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Draws a random pose with the given clothing, as uint8 `[height, width, 3]`."""
    texture = (background + rng.normal(0, 25, (4, 2, 3))).clip(0, 255).astype(np.uint8)
    image = Image.fromarray(texture).resize((_WIDTH, _HEIGHT), Image.Resampling.BILINEAR)
    draw = ImageDraw.Draw(image)
    hat, shirt, trousers, stripes, bag = map(tuple, colors.tolist())
    x, y, stride = rng.uniform((13, 0, 0), (19, 5, 5))
    half_width = 5 + 3 * style[0]
    for side in (-1, 1):
        draw.line([(x + 3 * side, y + 32), (x + (3 + stride) * side, y + 58)], trousers, 5)
    draw.rectangle([x - half_width, y + 11, x + half_width, y + 33], shirt)
    for line in range(int(4 * style[1])):
        draw.line(
            [(x - half_width, y + 15 + 6 * line), (x + half_width, y + 15 + 6 * line)], stripes, 2
        )
    draw.ellipse([x - 4, y + 1, x + 4, y + 10], hat)
    if style[2] < 0.5:
        edge = x + half_width * rng.choice([-1, 1])
        draw.rectangle([edge - 3, y + 24, edge + 3, y + 36], bag)
    return np.asarray(image)
