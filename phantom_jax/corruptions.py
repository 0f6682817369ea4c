"""Image corruptions for robustness tests. Training never uses them.

The first four follow the supplement of Dou et al. (2022), which defines them at 256x128.
"""

import functools
from collections.abc import Callable

import cv2
import numpy as np
from jaxtyping import Float, UInt8

Pixels = UInt8[np.ndarray, "height width 3"]

_REFERENCE_HEIGHT, _REFERENCE_WIDTH = 256, 128


def gaussian_noise(
    x: Float[np.ndarray, "*shape"], strength: float, rng: np.random.Generator | int
) -> Float[np.ndarray, "*shape"]:
    """Returns `x + strength * N(0, 1)` without clipping, for normalized images.

    Args:
        x: Floats of any shape.
        strength: The noise's standard deviation.
        rng: Random generator or seed.

    Returns:
        New floats of the same shape.
    """
    return x + strength * np.random.default_rng(rng).standard_normal(x.shape, np.float32)


def crop(image: Pixels, ratio: float) -> Pixels:
    """Keeps the top `ratio` of the rows, and stretches them back to the full height.

    Args:
        image: Uint8 RGB, of shape `(height, width, 3)`.
        ratio: Above 0 and at most 1.

    Returns:
        A new image of the same shape.
    """
    if not 0 < ratio <= 1:
        raise ValueError(f"ratio must be above 0 and at most 1, got {ratio}.")
    height, width, _ = image.shape
    return cv2.resize(image[: max(1, int(ratio * height))], (width, height))


def motion_blur(image: Pixels, degree: int = 30, angle: float = 10) -> Pixels:
    """Convolves with a diagonal line kernel rotated by `angle`, then min-max normalizes.

    Args:
        image: Uint8 RGB, of shape `(height, width, 3)`.
        degree: The kernel size in pixels, at least 1.
        angle: In degrees, counterclockwise.

    Returns:
        A new image of the same shape.
    """
    if degree < 1:
        raise ValueError(f"degree must be at least 1, got {degree}.")
    rotation = cv2.getRotationMatrix2D((degree / 2, degree / 2), angle, 1)
    kernel = cv2.warpAffine(np.eye(degree), rotation, (degree, degree)) / degree
    blurred = cv2.filter2D(image, -1, kernel)
    return cv2.normalize(blurred, blurred, 0, 255, cv2.NORM_MINMAX)


def fog(image: Pixels, beta: float = 0.3, size: float = 10) -> Pixels:
    """Blends toward white, most at the top center. The pattern scales with the image.

    Args:
        image: Uint8 RGB, of shape `(height, width, 3)`.
        beta: The fog's density. The transmission at depth `d` is `exp(-beta * d)`.
        size: The depth at the fog's center.

    Returns:
        A new image of the same shape.
    """
    transmission = _compute_transmission(*image.shape[:2], beta, size)
    return (255 - (255 - image) * transmission).astype(np.uint8)


@functools.lru_cache(maxsize=16)
def _compute_transmission(height: int, width: int, beta: float, size: float) -> np.ndarray:
    y = np.arange(height)[:, None] * _REFERENCE_HEIGHT / height - _REFERENCE_HEIGHT // 40
    x = np.arange(width) * _REFERENCE_WIDTH / width - _REFERENCE_WIDTH // 2
    depth = np.maximum(size - 0.04 * np.hypot(y, x), 0)
    return np.exp(-beta * depth, dtype=np.float32)[..., None].repeat(3, -1)


def jpeg(image: Pixels, quality: int) -> Pixels:
    """Compresses at a JPEG `quality` from 1 to 100.

    Args:
        image: Uint8 RGB, of shape `(height, width, 3)`.
        quality: Lower values give stronger block artifacts.

    Returns:
        A new image of the same shape.
    """
    _, encoded = cv2.imencode(".jpg", image[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, quality])
    return np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR_RGB))


def low_resolution(image: Pixels, rows: int) -> Pixels:
    """Downsamples to a height of `rows`, and upsamples to the original size.

    Args:
        image: Uint8 RGB, of shape `(height, width, 3)`.
        rows: The intermediate height. The aspect ratio is preserved.

    Returns:
        A new image of the same shape.
    """
    height, width, _ = image.shape
    size = (max(1, round(width * rows / height)), rows)
    return cv2.resize(cv2.resize(image, size, interpolation=cv2.INTER_AREA), (width, height))


def occlusion(image: Pixels, share: float, rng: np.random.Generator) -> Pixels:
    """Covers a horizontal band with smooth random colors.

    Args:
        image: Uint8 RGB, of shape `(height, width, 3)`.
        share: The fraction of rows to cover, above 0 and at most 1.
        rng: Random generator.

    Returns:
        A new image of the same shape.
    """
    height, width, _ = image.shape
    rows = max(1, round(share * height))
    top = rng.integers(height - rows + 1)
    result = image.copy()
    result[top : top + rows] = cv2.resize(rng.integers(0, 256, (3, 3, 3), np.uint8), (width, rows))
    return result


def darkness(image: Pixels, light: float) -> Pixels:
    """Multiplies every pixel by `light`.

    Args:
        image: Uint8 RGB, of shape `(height, width, 3)`.
        light: From 0, which is black, to 1.

    Returns:
        A new image of the same shape.
    """
    return (image * np.float32(light)).astype(np.uint8)


def scramble(image: Pixels, bands: int, rng: np.random.Generator) -> Pixels:
    """Shuffles row bands and column bands, and inverts, to give an out-of-distribution image.

    Args:
        image: Uint8 RGB, of shape `(height, width, 3)`.
        bands: The number of bands along each axis.
        rng: Random generator.

    Returns:
        A new image of the same shape.
    """
    for axis in (0, 1):
        parts = np.array_split(image, bands, axis)
        image = np.concatenate([parts[index] for index in rng.permutation(bands)], axis)
    return 255 - image


def degrade(
    image: Pixels,
    kind: str,
    strength: float,
    rng: np.random.Generator,
    normalize: Callable[[np.ndarray], np.ndarray],
) -> Float[np.ndarray, "height width 3"]:
    """Applies the corruption `kind` at a size-independent visual strength, and normalizes.

    Args:
        image: Uint8 RGB, of shape `(height, width, 3)`.
        kind: `noise`, `blur`, or the name of another function here.
        strength: That function's second argument.
        rng: Random generator.
        normalize: Converts pixels to the network's input, as a model's `normalize` does.

    Returns:
        Normalized floats of the same shape.
    """
    if kind == "noise":
        return gaussian_noise(normalize(image), strength, rng)
    scale = np.sqrt(image[..., 0].size / (_REFERENCE_HEIGHT * _REFERENCE_WIDTH))
    corruptions = {
        "crop": lambda: crop(image, strength),
        "blur": lambda: motion_blur(image, max(1, round(strength * scale))),
        "fog": lambda: fog(image, strength),
        "jpeg": lambda: jpeg(image, int(strength)),
        "low_resolution": lambda: low_resolution(image, int(strength)),
        "occlusion": lambda: occlusion(image, strength, rng),
        "scramble": lambda: scramble(image, int(strength), rng),
        "darkness": lambda: darkness(image, strength),
    }
    return normalize(corruptions[kind]())
