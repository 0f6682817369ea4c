"""Class-context-aware phantom uncertainty modeling. docs/methods.md lists our interpretations."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Int

from phantom_jax.config.options import Options, PhantomOptions
from phantom_jax.core.errors import UserError
from phantom_jax.methods import gaussians
from phantom_jax.methods.base import LossTerms, Method, cross_entropy
from phantom_jax.methods.mining import mine_contexts, triplet_loss
from phantom_jax.models.gaussian_head import GaussianOutputs
from phantom_jax.models.network import NetworkOutputs
from phantom_jax.ops.normalization import l2_normalize


def sample_phantom(means: Array, log_variances: Array, key: Array) -> tuple[Array, ...]:
    """Fuses `[3, batch, dimensions]` Gaussians. Returns a mean, log-variance and sample."""
    mean, log_variance = gaussians.fuse(means, log_variances)
    return mean, log_variance, gaussians.sample(mean, log_variance, key)


def phantom_loss(
    outputs: GaussianOutputs | NetworkOutputs,
    labels: ArrayLike,
    key: Array,
    *,
    mining_rate: ArrayLike = 0.5,
    margin: float = PhantomOptions.margin,
    normalize_triplet: bool = PhantomOptions.normalize_triplet,
    triplet_weight: float = PhantomOptions.triplet_weight,
    kl_weight: float = PhantomOptions.kl_weight,
    own_weight: float = PhantomOptions.own_weight,
    label_smoothing: float = 0.0,
    axis_name: str | None = None,
    sample_function: Callable[..., tuple[Array, ...]] = sample_phantom,
    return_terms: bool = False,
) -> Any:
    """Computes the phantom objective of a batch. It works under `jit`, `grad` and `pmap`.

    Each row's Gaussian is fused with those of two context rows, and a sample of the product is
    classified as all three labels. A triplet loss and a KL divergence regularize the embedding.

    Args:
        outputs: The result of `GaussianHead`, with `batch` rows.
        labels: Class indices, shape `[batch]`.
        key: A PRNG key, new for each step.
        mining_rate: The probability that a row's contexts are its hardest positive and negative,
            instead of random rows. The paper raises it from 0 to 1 over training.
        margin: The triplet loss's margin.
        normalize_triplet: Whether the triplet loss takes L2-normalized embeddings.
        triplet_weight: The weight of the triplet loss.
        kl_weight: The weight of the fused Gaussian's KL divergence from the standard normal.
        own_weight: The weight of the cross-entropy of `outputs.logits`, which the paper omits.
        label_smoothing: The fraction of each target distribution that is uniform.
        axis_name: The `pmap` axis to gather the global batch over. With the same `key` on every
            device and `lax.pmean` of the gradients, the result equals that of one device.
        sample_function: Replaces the fusion and sampling, with the signature of `sample_phantom`.
        return_terms: Whether to return the weighted terms by name, each of shape `[batch]`.

    Returns:
        The scalar loss, which is the sum of the terms' means; or the terms.

    Raises:
        ValueError: `labels` does not have one entry per row.

    Reference:
        "Class-Context-aware Phantom Uncertainty Modeling" (ICLR 2024 submission).
    """
    assert outputs.log_variance is not None
    rows = outputs.embedding, outputs.log_variance, outputs.logits, jnp.asarray(labels)
    if rows[3].shape != rows[0].shape[:1]:
        raise UserError(
            f"labels has shape {rows[3].shape}, expected {rows[0].shape[:1]}. "
            "Pass one class index per row of outputs."
        )
    if axis_name:
        rows = jax.lax.all_gather(rows, axis_name, tiled=True)
    means, log_variances, anchor_logits, targets = rows
    context_key, sample_key = jax.random.split(key)
    indices, is_present = select_contexts(means, targets, mining_rate, context_key)

    # An absent member has infinite variance, which gives it no weight in the product.
    log_variances = jnp.where(is_present[..., None], log_variances[indices], jnp.inf)
    mean, log_variance, sample = sample_function(means[indices], log_variances, sample_key)
    logits = jnp.stack([classifier(sample) for classifier in outputs.classifiers])
    logits = jnp.broadcast_to(logits, (3, *logits.shape[1:]))
    member_losses = cross_entropy(logits, targets[indices], label_smoothing)
    points = l2_normalize(means) if normalize_triplet else means
    terms = {
        "cross_entropy": (member_losses * is_present).sum(0),
        "triplet": triplet_weight * triplet_loss(points, targets, indices[1], indices[2], margin),
        "kl": kl_weight * gaussians.kl_to_standard_normal(mean, log_variance),
    }
    if own_weight:
        anchor_loss = cross_entropy(anchor_logits, targets, label_smoothing)
        terms["own_cross_entropy"] = own_weight * anchor_loss
    return terms if return_terms else sum(term.mean() for term in terms.values())


class Phantom(Method):
    """Fuses the Gaussians of an anchor and two contexts, and classifies a sample as all three."""

    gaussian = True
    sample_phantom = staticmethod(sample_phantom)

    def __init__(self, config: Options) -> None:
        super().__init__(config)
        self.classifiers = 3 if config.phantom.classifiers == "separate" else 1

    def loss(
        self, outputs: NetworkOutputs, targets: Int[Array, " batch"], progress: Array, key: Array
    ) -> LossTerms:
        options = self.config.phantom
        rate = progress if options.mining == "schedule" else float(options.mining == "always")
        return phantom_loss(
            outputs,
            targets,
            key,
            mining_rate=rate,
            margin=options.margin,
            normalize_triplet=options.normalize_triplet,
            triplet_weight=options.triplet_weight,
            kl_weight=options.kl_weight,
            own_weight=options.own_weight,
            label_smoothing=self.smoothing,
            sample_function=self.sample_phantom,
            return_terms=True,
        )


def select_contexts(
    means: Array, labels: Array, mining_rate: ArrayLike, key: Array
) -> tuple[Int[Array, "3 batch"], Bool[Array, "3 batch"]]:
    """Selects two context images for each anchor.

    Args:
        means: Embeddings, shape `[batch, dimensions]`.
        labels: Class indices, shape `[batch]`.
        mining_rate: The probability that an anchor uses its hardest positive and negative.
            Otherwise it uses its partners in two random permutations of the batch.
        key: PRNG key.

    Returns:
        The row indices of the anchors, positives and negatives, and a mask of those that are
        present, both of shape `[3, batch]`. A batch of one class has no negatives.
    """
    anchors = jnp.arange(len(labels))
    choice_key, *shuffle_keys = jax.random.split(key, 3)
    mined = jnp.stack(mine_contexts(means, labels))
    shuffled = jnp.stack([jax.random.permutation(key, anchors) for key in shuffle_keys])
    contexts = jnp.where(
        jax.random.uniform(choice_key, anchors.shape) < mining_rate, mined, shuffled
    )
    is_present = jnp.ones((3, len(labels)), bool).at[2].set(mined[1] != anchors)
    return jnp.concatenate([anchors[None], contexts]), is_present
