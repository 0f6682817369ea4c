"""Heads that map feature maps to embeddings, and embeddings to logits."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Key

from phantom_jax.encoders.mode import Phase
from phantom_jax.encoders.normalization import BatchNorm

# The default initializer of PyTorch's linear and convolutional layers.
TORCH_UNIFORM = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")


class LinearClassifier(NamedTuple):
    """A linear layer as a pytree, so that a loss can apply it to sampled or mixed embeddings."""

    kernel: Float[Array, "dimensions classes"]
    bias: Float[Array, " classes"] | None

    def __call__(self, embedding: Float[Array, "*n dimensions"]) -> Float[Array, "*n classes"]:
        logits = embedding @ self.kernel
        return logits if self.bias is None else logits + self.bias


class ProjectionHead(nn.Module):
    """BatchNorm, dropout, a linear layer and BatchNorm, on the flattened or the pooled map."""

    phase: Phase
    size: int
    use_pooling: bool
    dropout: float

    @nn.compact
    def __call__(self, features: Array, keys: Key[Array, " batch"] | None) -> Array:
        """Maps `[..., height, width, channels]` to `[..., size]`. `keys` enable dropout."""
        x = features.mean((-3, -2)) if self.use_pooling else features
        x = BatchNorm(self.phase, name="input_norm")(x)
        x = x.reshape(*features.shape[:-3], -1)
        if keys is not None and self.dropout:
            x = jax.vmap(_apply_dropout, (0, 0, None))(x, keys, self.dropout)
        x = nn.Dense(self.size, use_bias=False, name="linear")(x)
        return BatchNorm(self.phase, name="output_norm")(x)


def _apply_dropout(x: Float[Array, " size"], key: Array, rate: float) -> Float[Array, " size"]:
    """Applies dropout with one random byte per element, so `rate` is rounded to a 256th."""
    words = jax.random.bits(key, (-(-len(x) // 4),), jnp.uint32)
    random_bytes = (words >> jnp.arange(0, 32, 8, jnp.uint32)[:, None]).ravel()[: len(x)] & 255
    threshold = round(256 * rate)
    return jnp.where(random_bytes < threshold, 0, x * (256 / (256 - threshold)))


class LinearClassifiers(nn.Module):
    """Creates the parameters of `count` linear classifiers."""

    count: int
    num_classes: int
    use_bias: bool

    @nn.compact
    def __call__(self, dimensions: int) -> tuple[LinearClassifier, ...]:
        classifiers, zeros = [], nn.initializers.zeros
        for index in range(self.count):
            kernel = self.param(f"kernel{index}", TORCH_UNIFORM, (dimensions, self.num_classes))
            bias = self.param(f"bias{index}", zeros, (self.num_classes,)) if self.use_bias else None
            classifiers.append(LinearClassifier(kernel, bias))
        return tuple(classifiers)
