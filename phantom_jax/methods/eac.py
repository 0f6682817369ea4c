"""Erasing attention consistency (Zhang et al., 2022)."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt8

from phantom_jax.methods.base import LossTerms, Method, cross_entropy
from phantom_jax.models.network import NetworkOutputs
from phantom_jax.ops.augmentation import random_erase

_FEATURE_DROPOUT_RATE = 0.135  # The mean fraction of an image that `random_erase` covers.


class ErasingConsistency(Method):
    """Classifies an erased view, and matches its class activation maps to a mirrored view's."""

    head = "linear"

    def views(self, image: UInt8[Array, "height width 3"], key: Array) -> Array:
        erase_key, mirrored_key = jax.random.split(key)
        mirrored = random_erase(image[:, ::-1], mirrored_key, 1.0)
        return jnp.stack([random_erase(image, erase_key, 1.0), mirrored])

    def feature_views(self, features: Float[Array, " channels"], key: Array) -> Array:
        """Applies dropout twice, since pooled features have no spatial axes to erase or mirror."""
        mask = jax.random.bernoulli(key, 1 - _FEATURE_DROPOUT_RATE, (2, len(features)))
        return mask * features / (1 - _FEATURE_DROPOUT_RATE)

    def loss(
        self, outputs: NetworkOutputs, targets: Int[Array, " batch"], progress: Array, key: Array
    ) -> LossTerms:
        assert outputs.feature_map is not None
        activations = outputs.feature_map @ jax.lax.stop_gradient(outputs.classifiers[0].kernel)
        difference = jnp.square(activations[::2] - activations[1::2, :, ::-1]).mean((1, 2, 3))
        return {
            "cross_entropy": cross_entropy(outputs.logits[::2], targets, self.smoothing),
            "consistency": self.config.eac.weight * difference,
        }
