"""Batch-hard mining and the triplet loss."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int


@jax.jit
def mine_contexts(
    means: Float[Array, "batch dimensions"], labels: Int[Array, " batch"]
) -> tuple[Int[Array, " batch"], Int[Array, " batch"]]:
    """Finds each row's farthest same-class row and its nearest row of another class.

    Distances are Euclidean, and ties go to the first row. A row alone in its class is its own
    positive; in a batch of one class, each row is its own negative.

    Args:
        means: One embedding for each row, shape `[batch, dimensions]`. No gradient flows into them.
        labels: Class indices, shape `[batch]`.

    Returns:
        The row indices of the positives and of the negatives, each of shape `[batch]`.

    Reference:
        "Class-Context-aware Phantom Uncertainty Modeling" (ICLR 2024 submission), Eq. 5.

    >>> positive, negative = mine_contexts(jnp.array([[0.0], [1.0], [5.0]]), jnp.array([0, 0, 1]))
    >>> print(positive, negative)
    [1 0 2] [2 2 1]
    """
    means = jax.lax.stop_gradient(means.astype(jnp.promote_types(means.dtype, jnp.float32)))
    rows = jnp.arange(len(labels))

    def mine_anchor(anchor: Array) -> tuple[Array, Array]:
        # The expansion |a|^2 + |b|^2 - 2ab would lose the small distances that select the negative.
        distances = jnp.square(means - means[anchor]).sum(-1)
        is_negative = labels != labels[anchor]
        is_positive = ~is_negative & (rows != anchor)
        farthest = jnp.argmax(jnp.where(is_positive, distances, -jnp.inf))
        nearest = jnp.argmin(jnp.where(is_negative, distances, jnp.inf))
        positive = jnp.where(is_positive.any(), farthest, anchor)
        return positive, jnp.where(is_negative.any(), nearest, anchor)

    return jax.vmap(mine_anchor)(rows)


def triplet_loss(
    x: Array, labels: Array, positive: Array, negative: Array, margin: float, squared: bool = True
) -> Float[Array, " batch"]:
    """Computes max(d(x, x+) - d(x, x-) + margin, 0) for each anchor.

    Args:
        x: Embeddings, shape `[batch, dimensions]`.
        labels: Class indices, shape `[batch]`.
        positive: The row index of each anchor's positive, shape `[batch]`.
        negative: The row index of each anchor's negative, shape `[batch]`.
        margin: The required gap between the two distances.
        squared: Whether d is the squared Euclidean distance or the Euclidean distance.

    Returns:
        Losses of shape `[batch]`; 0 where the positive or the negative has an invalid label.

    >>> x, labels = jnp.array([[0.0], [2.0], [1.0]]), jnp.array([0, 0, 1])
    >>> print(triplet_loss(x, labels, jnp.array([1, 2, 2]), jnp.array([2, 2, 0]), margin=1.0))
    [4. 0. 0.]
    """
    to_positive = jnp.square(x - x[positive]).sum(-1)
    to_negative = jnp.square(x - x[negative]).sum(-1)
    if not squared:
        to_positive, to_negative = jnp.sqrt(to_positive + 1e-12), jnp.sqrt(to_negative + 1e-12)
    is_valid = (labels[positive] == labels) & (labels[negative] != labels)
    return jnp.where(is_valid, jax.nn.relu(to_positive - to_negative + margin), 0)
