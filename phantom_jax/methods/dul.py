"""Data uncertainty learning (Chang et al., 2020)."""

from jaxtyping import Array, Int

from phantom_jax.methods import gaussians
from phantom_jax.methods.base import LossTerms, Method, cross_entropy
from phantom_jax.models.network import NetworkOutputs


class DataUncertainty(Method):
    """Cross-entropy on a sample from each image's Gaussian, with a KL penalty toward N(0, I)."""

    gaussian = True

    def loss(
        self, outputs: NetworkOutputs, targets: Int[Array, " batch"], progress: Array, key: Array
    ) -> LossTerms:
        assert outputs.log_variance is not None
        gaussian = outputs.embedding, outputs.log_variance
        logits = outputs.classifiers[0](gaussians.sample(*gaussian, key))
        return {
            "cross_entropy": cross_entropy(logits, targets, self.smoothing),
            "kl": self.config.dul.kl_weight * gaussians.kl_to_standard_normal(*gaussian),
        }
