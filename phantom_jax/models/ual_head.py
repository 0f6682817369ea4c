"""UAL's stacks of 1x1 convolutions: the weight-masked module, and the uncertainty-weighted head."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from phantom_jax.encoders.mode import Mode
from phantom_jax.encoders.normalization import BatchNorm
from phantom_jax.models.heads import TORCH_UNIFORM
from phantom_jax.ops.convolution import convolve


class Masking(NamedTuple):
    """The probability of keeping a weight, and the number of fixed masks used in inference."""

    keep_probability: float
    num_masks: int


def get_stack_widths(channels: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Returns the layer widths of the masked and mean modules, and of the variance module.

    They are the paper's for ResNet-50 and HRNet, and ResNet-50's scaled for smaller backbones.
    """
    if channels == 1024:
        return (512, 512, 1024), (256, 1024)
    return (channels // 2, channels // 4, channels), (channels // 2, channels)


class PointwiseStack(nn.Module):
    """1x1 convolutions, each with BatchNorm, and all but the last with ReLU.

    With `masking`, a training step zeroes weights and biases by one new mask, without rescaling.
    Inference runs all of the fixed masks, and adds a leading axis for them.
    """

    mode: Mode
    widths: tuple[int, ...]
    masking: Masking | None = None

    @nn.compact
    def __call__(self, x: Float[Array, "*masks batch height width channels"]) -> Array:
        policy = self.mode.precision_policy
        for index, width in enumerate(self.widths):
            x = nn.relu(x) if index else x
            kernel = self._get_weights(f"kernel{index}", TORCH_UNIFORM, (x.shape[-1], width))
            if kernel.ndim == 2:
                maps = x.reshape(-1, *x.shape[-3:])
                maps = convolve(maps, kernel[None, None], 1, policy.dtype, policy.portable)
                x = maps.reshape(*x.shape[:-1], width)
            else:
                x = jnp.broadcast_to(x, (len(kernel), *x.shape[-4:]))
                x = jnp.einsum("tbhwi,tio->tbhwo", x, kernel)
            if self.masking:  # Without masking, BatchNorm would cancel a bias.
                bias = self._get_weights(f"bias{index}", nn.initializers.zeros, (width,))
                x += bias[..., None, None, None, :].astype(x.dtype)
            x = BatchNorm(self.mode.phase, name=f"norm{index}")(x)
        return x

    def _get_weights(self, name: str, init: nn.initializers.Initializer, shape: tuple) -> Array:
        """Returns a masked parameter. In inference it has a leading axis for the fixed masks."""
        weights = self.param(name, init, shape)
        if not self.masking:
            return weights
        keep_probability, num_masks = self.masking

        def sample_mask(stream: str, *shape: int) -> Array:
            return jax.random.bernoulli(self.make_rng(stream), keep_probability, shape)

        if self.mode.phase.training:
            return weights * sample_mask("masks", *shape)
        masks = self.variable("masks", f"{name}_kept", sample_mask, "params", num_masks, *shape)
        return weights * masks.value


class WeightedPooling(nn.Module):
    """Average-pools a mean map divided by a positive variance map, and the variance map itself."""

    mode: Mode

    @nn.compact
    def __call__(self, x: Float[Array, "*batch height width channels"]) -> tuple[Array, Array]:
        mean_widths, variance_widths = get_stack_widths(x.shape[-1])
        mean = PointwiseStack(self.mode, mean_widths, name="mean")(x).astype(jnp.float32)
        variance = PointwiseStack(self.mode, variance_widths, name="variance")(x)
        variance = nn.softplus(variance.astype(jnp.float32)) + 1e-6
        return (mean / variance).mean((-3, -2)), variance.mean((-3, -2, -1))
