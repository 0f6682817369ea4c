"""Sliding windows over feature maps, as index tables and row gathers.

XLA's CPU backend gathers whole rows at memory speed, whereas padding, slicing and concatenating
take three passes. The CPU kernels for convolution and pooling are built on these gathers.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jaxtyping import Array, Int, Shaped

PADDING_INDEX = -1


@dataclasses.dataclass(frozen=True)
class SlidingWindows:
    """Square windows of odd `size` on a feature map, centered on every `stride`-th pixel.

    A tap is one of the `size**2` positions in a window.
    """

    height: int
    width: int
    size: int
    stride: int

    @property
    def output_shape(self) -> tuple[int, int]:
        """The number of windows along the height and along the width."""
        return -(-self.height // self.stride), -(-self.width // self.stride)

    @property
    def pixel_indices(self) -> Int[np.ndarray, "windows taps"]:
        """The flat pixel index at each tap of each window, or `PADDING_INDEX`."""
        indices = np.arange(self.height * self.width, dtype=np.int32).reshape(self.height, -1)
        padded = np.pad(indices, self.size // 2, constant_values=PADDING_INDEX)
        views = np.lib.stride_tricks.sliding_window_view(padded, (self.size, self.size))
        return views[:: self.stride, :: self.stride].reshape(-1, self.size**2)

    @property
    def inverse_indices(self) -> Int[np.ndarray, "pixels max_taps"]:
        """The flat (window, tap) indices that read each pixel, padded with `PADDING_INDEX`."""
        pixels = self.pixel_indices.ravel()
        order = np.argsort(pixels, kind="stable")[np.count_nonzero(pixels == PADDING_INDEX) :]
        rank = np.arange(len(order)) - np.searchsorted(pixels[order], pixels[order])
        indices = np.full((self.height * self.width, rank.max() + 1), PADDING_INDEX, np.int32)
        indices[pixels[order], rank] = order
        return indices


def prevent_fusion(function: Callable[..., Array]) -> Callable[..., Array]:
    """Wraps `function` so that XLA does not fuse it with adjacent operations.

    A gather fused with the reshape after it, or with the arithmetic before it, is not vectorized
    and takes three to ten times as long.
    """
    return lambda *args: set_xla_metadata(jax.jit(function)(*args), inlineable="false")


def bitcast_to_uint(x: Array) -> Array:
    """Reinterprets `x` as integers: XLA would convert bfloat16 to float32 and back to copy it."""
    return lax.bitcast_convert_type(x, jnp.dtype(f"uint{8 * x.dtype.itemsize}"))


def take_rows(x: Shaped[Array, "maps rows length"], indices: Int[np.ndarray, " n"]) -> Array:
    """Takes the same rows from every map.

    Args:
        x: Flattened feature maps, shape `[maps, rows, length]`.
        indices: Row indices, shape `[n]`. `PADDING_INDEX` selects a row of zeros.

    Returns:
        The rows of all maps, shape `[maps * n, length]`.
    """
    map_count, row_count, length = x.shape
    flat_indices = (jnp.arange(map_count)[:, None] * row_count + np.maximum(indices, 0)).ravel()
    bits = bitcast_to_uint(x).reshape(-1, length)
    rows = bits.at[flat_indices].get(mode="promise_in_bounds", wrap_negative_indices=False)
    if (indices == PADDING_INDEX).any():
        rows = jnp.where(jnp.tile(indices == PADDING_INDEX, map_count)[:, None], 0, rows)
    return lax.bitcast_convert_type(rows, x.dtype)


def gather_rows(x: Shaped[Array, "maps rows length"], indices: np.ndarray) -> Array:
    """Runs `take_rows` on the flattened `indices` as an unfused pass, to feed a matrix product."""
    if np.array_equal(indices.ravel(), np.arange(x.shape[1])):  # Any 1x1 kernel at stride 1.
        return x.reshape(-1, x.shape[-1])
    return prevent_fusion(lambda maps: take_rows(maps, indices.ravel()))(x)


def sum_rows(x: Shaped[Array, "maps rows length"], indices: Int[np.ndarray, "n terms"]) -> Array:
    """Sums the rows that each row of `indices` selects, unfused, into `[maps * n, length]`."""

    def compute_sum(maps: Array) -> Array:
        return functools.reduce(jnp.add, (take_rows(maps, column) for column in indices.T))

    return prevent_fusion(compute_sum)(x)
