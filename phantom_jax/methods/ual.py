"""Uncertainty-aware learning (Dou et al., 2022). docs/methods.md lists our interpretations."""

import jax.numpy as jnp
from jaxtyping import Array, Int

from phantom_jax.methods.base import LossTerms, Method, cross_entropy
from phantom_jax.models.network import NetworkOutputs


class UncertaintyAware(Method):
    """CE / s + log s, which is minimal when the data uncertainty s equals the cross-losses CE.

    Label smoothing keeps CE above 0. Without it, log s could decrease without bound.
    """

    head = "weighted"
    masked = True

    def loss(
        self, outputs: NetworkOutputs, targets: Int[Array, " batch"], progress: Array, key: Array
    ) -> LossTerms:
        uncertainty = outputs.data_uncertainty
        assert uncertainty is not None
        losses = cross_entropy(outputs.logits, targets, self.config.ual.label_smoothing)
        return {"cross_entropy": losses / uncertainty, "log_uncertainty": jnp.log(uncertainty)}
