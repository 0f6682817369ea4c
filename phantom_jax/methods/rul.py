"""Relative uncertainty learning (Zhang et al., 2021), without its unreleased relabeling."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from phantom_jax.methods.base import LossTerms, Method, cross_entropy
from phantom_jax.models.network import NetworkOutputs


class RelativeUncertainty(Method):
    """Mixes pairs of embeddings in proportion to their variances, and predicts both labels."""

    gaussian = True

    def loss(
        self, outputs: NetworkOutputs, targets: Int[Array, " batch"], progress: Array, key: Array
    ) -> LossTerms:
        assert outputs.log_variance is not None
        pairs = jnp.stack([jnp.arange(len(targets)), jax.random.permutation(key, len(targets))])
        weights = jax.nn.softmax(jax.nn.logsumexp(outputs.log_variance, -1)[pairs], axis=0)
        logits = outputs.classifiers[0]((weights[..., None] * outputs.embedding[pairs]).sum(0))
        losses = cross_entropy(jnp.stack([logits] * 2), targets[pairs], self.smoothing)
        return {"cross_entropy": losses.mean(0)}
