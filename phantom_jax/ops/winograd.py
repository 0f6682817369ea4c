"""Float32 3x3 convolution for CPU inference, by Winograd's algorithm (Lavin and Gray, 2016).

A 4x4 output tile takes 36 multiplications for each pair of channels instead of 144. The rounding
error is 2e-6 of the largest output; in bfloat16 it would be prohibitive.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from phantom_jax.ops.windows import PADDING_INDEX, gather_rows

_TILE_SIZE, _PATCH_SIZE = 4, 6  # Of an output tile, and of the input patch that determines it.
_MIN_TILES, _MIN_CHANNELS = 32, 32  # Below these, the transforms cost more than they save.

# Evaluating polynomials at these points and at infinity makes a convolution a pointwise product.
_POINTS = np.array([0, 1, -1, 2, -0.5])


def _make_vandermonde(num_terms: int) -> np.ndarray:
    return np.vstack([_POINTS[:, None] ** np.arange(num_terms), np.eye(num_terms)[-1]])


# These are one-dimensional; `_transform` applies them along both spatial axes.
_INPUT_TRANSFORM = np.linalg.inv(_make_vandermonde(_PATCH_SIZE)).T
_KERNEL_TRANSFORM = _make_vandermonde(3)
_OUTPUT_TRANSFORM = _make_vandermonde(_TILE_SIZE).T


def is_beneficial(x: Array, kernel: Array, stride: int) -> bool:
    """Returns whether `convolve` supports these operands and is faster than direct convolution."""
    batch, height, width, channels = x.shape
    is_large = batch * height * width >= _MIN_TILES * _TILE_SIZE**2 and channels >= _MIN_CHANNELS
    return is_large and (len(kernel), stride) == (3, 1) and min(height, width) >= _TILE_SIZE


def convolve(x: Array, kernel: Array) -> Array:
    """Convolves at stride 1, with one pixel of zero padding.

    Args:
        x: Float32 feature maps, shape `[batch, height, width, in_channels]`.
        kernel: Float32 weights, shape `[3, 3, in_channels, out_channels]`.

    Returns:
        Feature maps of shape `[batch, height, width, out_channels]`.
    """
    batch, height, width, in_channels = x.shape
    rows, columns = -(-height // _TILE_SIZE), -(-width // _TILE_SIZE)  # Of tiles.
    padding = [(0, 0), (1, rows * _TILE_SIZE - height + 1), (1, columns * _TILE_SIZE - width + 1)]
    indices = np.arange(batch * height * width, dtype=np.int32).reshape(batch, height, width)
    indices = np.pad(indices, padding, constant_values=PADDING_INDEX)
    indices = np.lib.stride_tricks.sliding_window_view(indices, (_PATCH_SIZE,) * 2, (1, 2))
    indices = indices[:, ::_TILE_SIZE, ::_TILE_SIZE].transpose(3, 4, 0, 1, 2)

    patches = _transform(_INPUT_TRANSFORM, gather_rows(x.reshape(1, -1, in_channels), indices))
    tiles = _transform(_OUTPUT_TRANSFORM, patches @ _transform(_KERNEL_TRANSFORM, kernel))
    tiles = tiles.reshape(1, -1, kernel.shape[-1])

    indices = np.arange(tiles.shape[1], dtype=np.int32).reshape(_TILE_SIZE, _TILE_SIZE, -1, columns)
    indices = indices.transpose(2, 0, 3, 1).reshape(batch, rows * _TILE_SIZE, -1)
    return gather_rows(tiles, indices[:, :height, :width]).reshape(batch, height, width, -1)


def _transform(matrix: np.ndarray, x: Array) -> Float[Array, "points rows channels"]:
    matrix = np.kron(matrix, matrix).astype(np.float32)
    return jnp.dot(matrix, x.reshape(matrix.shape[1], -1)).reshape(len(matrix), -1, x.shape[-1])
