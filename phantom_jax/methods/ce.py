"""The cross-entropy baseline."""

from jaxtyping import Array, Int

from phantom_jax.methods.base import LossTerms, Method, cross_entropy
from phantom_jax.models.network import NetworkOutputs


class CrossEntropy(Method):
    """Softmax cross-entropy of the classifier's logits."""

    def loss(
        self, outputs: NetworkOutputs, targets: Int[Array, " batch"], progress: Array, key: Array
    ) -> LossTerms:
        return {"cross_entropy": cross_entropy(outputs.logits, targets, self.smoothing)}
