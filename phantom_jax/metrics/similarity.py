"""Top-k selection, and cosine similarities in bounded memory."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

_BLOCK_ELEMENTS = 2**26  # 256 MB in float32.
_MAX_ROWS = 512

NOT_FINITE_MESSAGE = "query and gallery must be finite. Remove the rows with NaN or infinity."


def as_float_array(embeddings: ArrayLike) -> np.ndarray:
    """Converts `embeddings` to float32, unless they are float64."""
    array = np.asarray(embeddings)
    return array.astype(np.float64 if array.dtype == np.float64 else np.float32, copy=False)


def compute_inverse_norms(x: Float[np.ndarray, "*rows dimensions"]) -> Float[np.ndarray, "*rows"]:
    """Returns the reciprocal of each row's L2 norm, or 0 for a row of zeros.

    Raises:
        ValueError: `x` contains NaN or infinity.
    """
    norms = np.sqrt(np.einsum("...d,...d->...", x, x))
    if not np.isfinite(norms).all():
        raise ValueError(NOT_FINITE_MESSAGE)
    return np.divide(1, norms, out=np.zeros_like(norms), where=norms > 0)


def iterate_cosine_similarities(
    query: Float[np.ndarray, "queries dimensions"], gallery: Float[np.ndarray, "images dimensions"]
) -> Iterator[np.ndarray]:
    """Yields each query's similarities to the gallery, shape `[images]`, without copying `gallery`.

    The rows share one buffer: the caller may modify a row, and must copy it to keep it.
    """
    inverse_norms = compute_inverse_norms(gallery)
    batch_size = min(max(_BLOCK_ELEMENTS // max(len(gallery), 1), 1), _MAX_ROWS)
    buffer = np.empty((min(batch_size, len(query)), len(gallery)), np.result_type(query, gallery))
    for start in range(0, len(query), batch_size):
        batch = query[start : start + batch_size]
        batch = batch * compute_inverse_norms(batch)[:, None]
        for row in np.matmul(batch, gallery.T, out=buffer[: len(batch)]):
            yield np.multiply(row, inverse_norms, out=row)


def top_k_indices(scores: Float[np.ndarray, " n"], k: int) -> Int[np.ndarray, " k"]:
    """Returns the indices of the `k` largest scores.

    Args:
        scores: Similarity scores, shape `[n]`.
        k: Number of indices to return; clipped to `n`.

    Returns:
        Indices of shape `[min(k, n)]`, by descending score and then ascending index.
    """
    k = min(k, len(scores))
    # At least `k` scores reach the smallest of the maxima of `k` blocks.
    threshold = scores[: len(scores) // k * k].reshape(k, -1).max(1).min()
    candidates = np.flatnonzero(scores >= threshold)
    return candidates[np.argsort(-scores[candidates], kind="stable")[:k]]
