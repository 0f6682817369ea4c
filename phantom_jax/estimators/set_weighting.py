"""Weights and averages the images of a query set."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float


def compute_ual_weights(*uncertainties: np.ndarray, min_weight: float = 0.5) -> np.ndarray:
    """Computes UAL's weights for one query set.

    Args:
        *uncertainties: Arrays of shape `[images]`. Each is mapped linearly onto `[min_weight, 1]`,
            with its lowest value at 1.
        min_weight: The factor of the most uncertain image.

    Returns:
        The product of the mapped arrays, shape `[images]`.

    >>> compute_ual_weights(np.array([1.0, 2.0, 3.0]), np.array([5.0, 5.0, 5.0]))
    array([1.  , 0.75, 0.5 ])
    """
    weights = np.ones(len(uncertainties[0]))
    for values in uncertainties:
        if np.ptp(values) > 0:  # False for constant values, and for the NaN of an absent signal.
            weights *= 1 - (1 - min_weight) * (values - values.min()) / np.ptp(values)
    return weights


def average_set_embeddings(
    embeddings: np.ndarray, sets: Sequence[np.ndarray], weights: Sequence[np.ndarray]
) -> Float[np.ndarray, "sets dimensions"]:
    """Averages each set's embeddings. The result ranks a gallery as the mean similarity does.

    Args:
        embeddings: L2-normalized embeddings, shape `[images, dimensions]`.
        sets: The row indices of each set.
        weights: The weights of each set's rows.

    Returns:
        The weighted means, which are not normalized again.
    """
    means = [w / w.sum() @ embeddings[rows] for rows, w in zip(sets, weights, strict=True)]
    return np.array(means, embeddings.dtype)
