"""The interface between a training objective and the trainer."""

import abc

import jax
from jaxtyping import Array, Float, Int, UInt8

from phantom_jax.config.options import Options
from phantom_jax.methods.mining import mine_contexts, triplet_loss
from phantom_jax.models.network import NetworkOutputs
from phantom_jax.ops.normalization import l2_normalize

LossTerms = dict[str, Float[Array, " batch"]]


class Method(abc.ABC):
    """A training objective, and the network outputs that it requires.

    Attributes:
        gaussian: Whether the network predicts a log-variance for each embedding.
        gated: Whether it predicts a weight in (0, 1) that scales the logits.
        classifiers: The number of linear classifiers. Inference uses the first.
        head: A head that the method requires, which overrides `model.head`.
        masked: Whether the method requires the weight-masked module, overriding `model.masked`.
        config: The run's options.
        smoothing: The task's label smoothing.
    """

    gaussian: bool = False
    gated: bool = False
    classifiers: int = 1
    head: str | None = None
    masked: bool = False

    def __init__(self, config: Options) -> None:
        self.config = config
        self.smoothing = config.reid.label_smoothing if config.task == "reid" else 0.0

    def views(self, image: UInt8[Array, "height width 3"], key: Array) -> Array:
        """Makes the network's inputs from one augmented image.

        Args:
            image: Uint8 RGB pixels, shape `[height, width, 3]`.
            key: PRNG key.

        Returns:
            Uint8 views, shape `[views, height, width, 3]`. They are adjacent rows of `outputs`.
        """
        return image[None]

    def feature_views(self, features: Float[Array, " channels"], key: Array) -> Array:
        """Replaces `views` for a frozen backbone. Returns shape `[views, channels]`."""
        return features[None]

    @abc.abstractmethod
    def loss(
        self, outputs: NetworkOutputs, targets: Int[Array, " batch"], progress: Array, key: Array
    ) -> LossTerms:
        """Computes the loss terms of the global batch. This must be a pure function.

        Args:
            outputs: The network's outputs, with `batch * views` rows.
            targets: Class indices, shape `[batch]`.
            progress: A scalar that runs from 0 at the first step to 1 at the last.
            key: PRNG key.

        Returns:
            Weighted terms by name, each of shape `[batch]`. The loss is the sum of their means.
        """

    def relabel(self, logits: Array, targets: Int[Array, " batch"], epoch: Array) -> Array:
        """Corrects labels during training.

        Args:
            logits: The current predictions, shape `[batch, classes]`.
            targets: The current class indices, shape `[batch]`.
            epoch: The current epoch, counted from 0.

        Returns:
            The class indices to use for these images from now on, shape `[batch]`.
        """
        return targets

    def task_loss(self, outputs: NetworkOutputs, targets: Int[Array, " batch"]) -> LossTerms:
        """Returns the terms that the task adds to `loss`: for re-ID, a batch-hard triplet loss."""
        if self.config.task != "reid":
            return {}
        embeddings = outputs.embedding if outputs.pooled is None else outputs.pooled
        embeddings = embeddings[:: len(embeddings) // len(targets)]  # The first view of each image.
        reid = self.config.reid
        if squared := reid.triplet == "cosine":
            embeddings = l2_normalize(embeddings, epsilon=1e-12)
        positive, negative = mine_contexts(embeddings, targets)
        loss = triplet_loss(embeddings, targets, positive, negative, reid.margin, squared)
        return {"identity_triplet": loss}


def cross_entropy(logits: Array, targets: Array, smoothing: float) -> Array:
    """Computes softmax cross-entropy with label smoothing.

    Args:
        logits: Unnormalized log-probabilities, shape `[..., classes]`.
        targets: Class indices, shape `[...]`.
        smoothing: The fraction of the target distribution that is uniform over all classes.

    Returns:
        Losses of shape `[...]`.

    >>> import jax.numpy as jnp
    >>> print(f"{cross_entropy(jnp.log(jnp.array([0.5, 0.25, 0.25])), jnp.array(0), 0.3):.3f}")
    0.832
    """
    import optax  # Slow to import, and inference imports this package.

    labels = optax.smooth_labels(jax.nn.one_hot(targets, logits.shape[-1]), smoothing)
    return optax.softmax_cross_entropy(logits, labels)
