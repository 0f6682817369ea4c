"""Random image augmentation, run on the device inside the compiled training step.

Every transform maps one uint8 RGB image of shape `[height, width, 3]` to another of that shape.
"""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, UInt8

from phantom_jax.config.options import AugmentOptions

_ENLARGEMENT_FACTOR = 1.125
_MIN_ERASED_AREA = 0.02
_MAX_ERASED_ASPECT_RATIO = 3.3
_LUMA_WEIGHTS = (0.299, 0.587, 0.114)  # ITU-R BT.601.


def augment_image(
    image: UInt8[Array, "height width 3"], key: Array, options: AugmentOptions
) -> UInt8[Array, "height width 3"]:
    """Applies the enabled augmentations to one image.

    Args:
        image: Uint8 RGB pixels, shape `[height, width, 3]`.
        key: PRNG key. Each augmentation derives its own, so enabling one changes no other.
        options: The `augment` section of the config.

    Returns:
        Uint8 pixels of the same shape.
    """
    mirror_key, shift_key, erase_key, degrade_key = jax.random.split(key, 4)
    if options.mirror:
        image = jnp.where(jax.random.bernoulli(mirror_key), image[:, ::-1], image)
    if options.translate:
        image = _translate(image, shift_key, options.translate, options.padding)
    if options.enlarge:
        image = _enlarge(image, jax.random.fold_in(shift_key, 3), options.enlarge)
    if options.zoom:
        image = _zoom(image, jax.random.fold_in(shift_key, 2), options.zoom)
    if options.color_jitter:
        image = _jitter_colors(image, jax.random.fold_in(degrade_key, 3), options.color_jitter)
    if options.grayscale:
        image = _convert_to_grayscale(image, jax.random.fold_in(degrade_key, 4), options.grayscale)
    if options.repaint:
        image = _repaint(image, jax.random.fold_in(degrade_key, 2), options.repaint)
    if options.degrade:
        image = _degrade(image, degrade_key, options.degrade)
    if options.erase:
        image = random_erase(image, erase_key, options.erase, options.erase_area)
    return image


def describe_augmentation(options: AugmentOptions) -> str:
    """Returns a comma-separated description of the enabled augmentations."""
    strengths = {
        "mirror": options.mirror,
        f"translate up to {options.translate:.0%}": options.translate,
        f"enlarge and crop {options.enlarge:.0%} of images": options.enlarge,
        f"zoom up to {options.zoom:.0%}": options.zoom,
        f"color jitter of {options.color_jitter}": options.color_jitter,
        f"grayscale for {options.grayscale:.0%} of images": options.grayscale,
        f"repaint {options.repaint:.0%} of images": options.repaint,
        f"erase a patch of {options.erase:.0%} of images": options.erase,
        f"degrade {options.degrade:.0%} of images": options.degrade,
    }
    return ", ".join(text for text, strength in strengths.items() if strength) or "no augmentation"


def random_erase(image: Array, key: Array, probability: float, max_area: float = 0.25) -> Array:
    """Fills a random rectangle with gray (Zhong et al., 2020).

    Args:
        image: Uint8 RGB pixels, shape `[height, width, 3]`.
        key: PRNG key.
        probability: The probability of erasing.
        max_area: The largest fraction of the image to erase.

    Returns:
        Uint8 pixels of the same shape.
    """
    draw, area, aspect_ratio, top, left = jax.random.uniform(key, (5,))
    area = (_MIN_ERASED_AREA + area * (max_area - _MIN_ERASED_AREA)) * image[..., 0].size
    aspect_ratio = _MAX_ERASED_ASPECT_RATIO ** (2 * aspect_ratio - 1)
    rows = _make_interval_mask(image.shape[0], jnp.sqrt(area * aspect_ratio), top)
    columns = _make_interval_mask(image.shape[1], jnp.sqrt(area / aspect_ratio), left)
    return jnp.where((draw < probability) & rows[:, None, None] & columns[:, None], 128, image)


def _make_interval_mask(size: int, length: Array, relative_position: Array) -> Array:
    offsets = jnp.arange(size) + 0.5 - relative_position * (size - length)
    return (offsets >= 0) & (offsets < length)


def _translate(image: Array, key: Array, max_fraction: float, padding: str) -> Array:
    """Shifts by up to `max_fraction` of the shorter side, with `edge` or `black` padding."""
    height, width, _ = image.shape
    max_shift = round(max_fraction * min(height, width))
    row_shift, column_shift = jax.random.randint(key, (2,), -max_shift, max_shift + 1)
    rows, columns = jnp.arange(height) + row_shift, jnp.arange(width) + column_shift
    image = image.take(rows, axis=0, mode="clip").take(columns, axis=1, mode="clip")
    in_bounds = (rows % height == rows)[:, None, None] & (columns % width == columns)[:, None]
    return image if padding == "edge" else image * in_bounds


def _enlarge(image: Array, key: Array, probability: float) -> Array:
    """Scales by `_ENLARGEMENT_FACTOR` and crops at a random position."""
    draw, top, left = jax.random.uniform(key, (3,))
    center = top * (image.shape[0] - 1), left * (image.shape[1] - 1)
    return jnp.where(draw < probability, _scale(image, (_ENLARGEMENT_FACTOR,) * 2, center), image)


def _zoom(image: Array, key: Array, strength: float) -> Array:
    """Scales each axis about the center, up or down by a factor of at most `1 + strength`."""
    factors = (1 + strength) ** jax.random.uniform(key, (2,), minval=-1)
    return _scale(image, tuple(factors), tuple((size - 1) / 2 for size in image.shape[:2]))


def _scale(image: Array, factors: tuple[ArrayLike, ...], center: tuple[ArrayLike, ...]) -> Array:
    """Scales both axes about `center`, with bilinear interpolation and edge padding."""
    row_weights, column_weights = map(_make_interpolation_matrix, image.shape[:2], factors, center)
    return _round_to_uint8(jnp.einsum("ih,hwc,jw->ijc", row_weights, image, column_weights))


def _make_interpolation_matrix(size: int, factor: ArrayLike, center: ArrayLike) -> Array:
    coordinates = jnp.arange(size)
    source_coordinates = (center + (coordinates - center) / factor).clip(0, size - 1)
    return jax.nn.relu(1 - jnp.abs(source_coordinates[:, None] - coordinates))


def _jitter_colors(image: Array, key: Array, strength: float) -> Array:
    """Randomly changes brightness, contrast, saturation and hue, in that order.

    The first three factors are uniform in `1 +- strength`. The hue rotates about the gray axis by
    up to `strength` of a full turn in either direction.
    """
    brightness, contrast, saturation, hue = strength * jax.random.uniform(key, (4,), minval=-1)
    x = (image * (1 + brightness)).clip(0, 255)
    x = (x + contrast * (x - _compute_luma(x).mean())).clip(0, 255)
    x = (x + saturation * (x - _compute_luma(x))).clip(0, 255)
    gray, angle = x.mean(-1, keepdims=True), 2 * jnp.pi * hue
    orthogonal = (jnp.roll(x, 1, -1) - jnp.roll(x, -1, -1)) / 3**0.5
    x = gray + jnp.cos(angle) * (x - gray) + jnp.sin(angle) * orthogonal
    return _round_to_uint8(x.clip(0, 255))


def _convert_to_grayscale(image: Array, key: Array, probability: float) -> Array:
    gray = _round_to_uint8(_compute_luma(image))
    return jnp.where(jax.random.bernoulli(key, probability), gray, image)


def _compute_luma(image: Array) -> Float[Array, "height width 1"]:
    return (image * jnp.array(_LUMA_WEIGHTS)).sum(-1, keepdims=True)


def _repaint(image: Array, key: Array, probability: float) -> Array:
    """Changes appearance but not shape: grayscale, channel mixing, posterization or an edge map."""
    choice_key, color_key = jax.random.split(key)
    draw, choice, strength = jax.random.uniform(choice_key, (3,))
    x = image.astype(jnp.float32) / 255
    gray = jnp.broadcast_to(x.mean(-1, keepdims=True), x.shape)
    mixing = jnp.eye(3) + jax.random.normal(color_key, (3, 3))
    mixed = x[..., :1] * mixing[0] + x[..., 1:2] * mixing[1] + x[..., 2:] * mixing[2]
    num_levels = 2 + jnp.floor(3 * strength)
    edges = jnp.hypot(*jnp.gradient(gray, axis=(0, 1)))
    variants = [
        gray,
        (mixed - mixed.min()) / (jnp.ptp(mixed) + 1e-6),
        jnp.round(x * num_levels) / num_levels,
        1 - ((edges / (edges.mean() + 1e-6) - 2 * strength) / 3).clip(0, 1),
    ]
    return jnp.where(draw < probability, _select_variant(variants, choice), image)


def _degrade(image: Array, key: Array, probability: float) -> Array:
    """Applies pixelation, a gamma change, contrast loss or impulse noise, at a random strength.

    These are disjoint from the test corruptions: Gaussian noise, crop, motion blur and fog.
    """
    choice_key, noise_key = jax.random.split(key)
    draw, choice, strength, gray_level = jax.random.uniform(choice_key, (4,))
    x = image.astype(jnp.float32) / 255
    height, width, _ = x.shape
    block_size = 1 + strength * (height * width) ** 0.5 / 12
    row_weights, column_weights = (_make_pooling_matrix(size, block_size) for size in x.shape[:2])
    noise = jax.random.uniform(noise_key, (height, width, 1))
    variants = [
        jnp.einsum("ih,hwc,jw->ijc", row_weights, x, column_weights),
        x ** (3 ** (strength * jnp.sign(gray_level - 0.5))),
        x + 0.75 * strength * (gray_level - x),
        jnp.where(noise < 0.2 * strength, noise < 0.1 * strength, x),
    ]
    return jnp.where(draw < probability, _select_variant(variants, choice), image)


def _make_pooling_matrix(size: int, block_size: Array) -> Float[Array, "size size"]:
    """Returns the matrix that replaces each of `size` values by the mean of its block."""
    block_indices = jnp.arange(size) // block_size
    is_same_block = block_indices[:, None] == block_indices
    return is_same_block / is_same_block.sum(1, keepdims=True)


def _select_variant(variants: list[Array], choice: Array) -> Array:
    """Selects one of the images in [0, 1] by a uniform `choice`, and converts it to uint8."""
    return _round_to_uint8(255 * jax.lax.select_n((choice * len(variants)).astype(int), *variants))


def _round_to_uint8(x: Array) -> Array:
    return jnp.round(x).astype(jnp.uint8)
