"""2D convolution, with a lowering for each backend.

Accelerators and exports use `lax.conv`. On the CPU that has no bfloat16 kernel, and its gradients
and small feature maps run far below peak speed. There, the output and both gradients are each one
row gather and one matrix product, with the large operand on the left and neither one transposed,
which is the only form that XLA multiplies at full speed.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from phantom_jax.ops import winograd
from phantom_jax.ops.backend import get_backend_policy
from phantom_jax.ops.dense import matmul, swap_last_axes
from phantom_jax.ops.windows import SlidingWindows, gather_rows, sum_rows

_Residuals = tuple[Array, Array]  # The input and the kernel, rounded for the backward pass.

# Rows with fewer channels, as in an RGB image, are slow to gather. They are zero-padded or, for
# kernels larger than 3x3, passed to `lax.conv`.
_MIN_ROW_LENGTH = 8


def convolve(
    x: Array, kernel: Array, stride: int = 1, dtype: DTypeLike = jnp.float32, portable: bool = False
) -> Float[Array, "batch new_height new_width out_channels"]:
    """Convolves with an odd square kernel, padding by `size // 2` zeros as PyTorch models do.

    Args:
        x: Feature maps, shape `[batch, height, width, in_channels]`.
        kernel: Weights, shape `[size, size, in_channels, out_channels]`.
        stride: The stride along both axes.
        dtype: The dtype that the operands are rounded to.
        portable: Whether to use only operations that an export supports.

    Returns:
        Maps of shape `[batch, ceil(height / stride), ceil(width / stride), out_channels]`. They
        have `dtype`, except from the CPU kernel: elementwise work there is fastest in float32.
    """
    if get_backend_policy().is_cpu and not portable:
        return _convolve_by_matmul(x.astype(jnp.float32), kernel.astype(jnp.float32), stride, dtype)
    return _convolve_by_lax(x.astype(dtype), kernel.astype(dtype), stride)


def _convolve_by_lax(x: Array, kernel: Array, stride: int) -> Array:
    padding = [(kernel.shape[0] // 2,) * 2] * 2
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, kernel, (stride,) * 2, padding, dimension_numbers=layout)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _convolve_by_matmul(x: Array, kernel: Array, stride: int, dtype: DTypeLike) -> Array:
    """The primal function, which runs only when no gradient is taken."""
    if dtype == jnp.float32 and winograd.is_beneficial(x, kernel, stride):
        return winograd.convolve(x, kernel)
    return _forward(x, kernel, stride, dtype)[0]


def _forward(x: Array, kernel: Array, stride: int, dtype: DTypeLike) -> tuple[Array, _Residuals]:
    x, kernel = x.astype(dtype), kernel.astype(dtype)
    batch, height, width, in_channels = x.shape
    windows = SlidingWindows(height, width, kernel.shape[0], stride)
    padding = max(_MIN_ROW_LENGTH - in_channels, 0)
    if padding and windows.size > 3:
        y = _convolve_by_lax(x.astype(jnp.float32), kernel.astype(jnp.float32), stride)
    else:
        rows = jnp.pad(x.reshape(batch, -1, in_channels), [(0, 0), (0, 0), (0, padding)])
        padded_kernel = jnp.pad(kernel, [(0, 0), (0, 0), (0, padding), (0, 0)])
        y = matmul(gather_rows(rows, windows.pixel_indices), padded_kernel)
    return y.reshape(batch, *windows.output_shape, -1), (x, kernel)


def _backward(stride: int, dtype: DTypeLike, residuals: _Residuals, dy: Array) -> tuple:
    x, kernel = residuals
    batch, height, width, in_channels = x.shape
    size, out_channels = kernel.shape[0], kernel.shape[-1]
    windows = SlidingWindows(height, width, size, stride)
    dy = dy.astype(dtype).reshape(batch, -1, out_channels)

    if stride == 1:  # A convolution with the taps reversed.
        taps = swap_last_axes(kernel.reshape(-1, in_channels, out_channels))
        dx = matmul(gather_rows(dy, windows.pixel_indices[:, ::-1]), taps)
    else:  # Each pixel sums the gradients from the windows that cover it.
        dpatches = matmul(dy, swap_last_axes(kernel.reshape(-1, out_channels)))
        dx = sum_rows(dpatches.reshape(batch, -1, in_channels), windows.inverse_indices)

    # With the batch as the last axis, gathering rows gives the patches already transposed.
    pixel_major = np.arange(batch * height * width).reshape(batch, -1).T
    batch_last = swap_last_axes(gather_rows(x.reshape(1, -1, in_channels), pixel_major))
    patches = gather_rows(batch_last.reshape(in_channels, -1, batch), windows.pixel_indices.T)
    dkernel = matmul(patches, dy.swapaxes(0, 1)).reshape(in_channels, size, size, out_channels)
    return dx.reshape(x.shape), dkernel.transpose(1, 2, 0, 3)


_convolve_by_matmul.defvjp(_forward, _backward)
