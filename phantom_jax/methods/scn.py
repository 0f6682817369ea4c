"""The self-cure network (Wang et al., 2020)."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from phantom_jax.methods.base import LossTerms, Method, cross_entropy
from phantom_jax.models.network import NetworkOutputs

_HIGH_WEIGHT_FRACTION, _RANK_MARGIN = 0.7, 0.07
_FIRST_RELABELING_EPOCH, _RELABEL_MARGIN = 10, 0.2


class SelfCure(Method):
    """Scales logits by a learned sample weight, with rank regularization and relabeling."""

    gated = True

    def loss(
        self, outputs: NetworkOutputs, targets: Int[Array, " batch"], progress: Array, key: Array
    ) -> LossTerms:
        assert outputs.gate is not None
        num_high = int(_HIGH_WEIGHT_FRACTION * len(targets))
        high, low = jnp.split(jnp.sort(outputs.gate)[::-1], [num_high])
        hinge = jax.nn.relu(_RANK_MARGIN - high.mean() + low.mean())
        return {
            "cross_entropy": cross_entropy(outputs.logits, targets, self.smoothing),
            "ranking": jnp.broadcast_to(hinge, targets.shape),
        }

    def relabel(self, logits: Array, targets: Int[Array, " batch"], epoch: Array) -> Array:
        probabilities = jax.nn.softmax(logits)
        margin = probabilities.max(-1) - probabilities[jnp.arange(len(targets)), targets]
        should_relabel = (epoch + 1 >= _FIRST_RELABELING_EPOCH) & (margin > _RELABEL_MARGIN)
        return jnp.where(should_relabel, probabilities.argmax(-1), targets)
