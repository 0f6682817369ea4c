"""Exact nearest-neighbor search by inner product."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from numpy.typing import ArrayLike

from phantom_jax.metrics.similarity import NOT_FINITE_MESSAGE, as_float_array

_MAX_QUERIES = 2048  # Per pass over the gallery.
_CHUNK_SIZE, _LARGE_QUERY_COUNT = 2048, 128  # Fewer queries use proportionally larger chunks.
_ALIGNMENT = 16  # In float32 elements: 64 bytes.

_xla_inner = jax.jit(functools.partial(jnp.inner, precision="highest"))


class Neighbors(NamedTuple):
    """Each query's nearest gallery rows, by descending similarity and then ascending index."""

    rows: Int[np.ndarray, "queries count"]
    similarity: Float[np.ndarray, "queries count"]


def nearest(query: ArrayLike, gallery: ArrayLike, count: int = 10) -> Neighbors:
    """Finds the largest inner products, which are cosines for the unit vectors of `embed`.

    The search is exact, and holds only one chunk of the similarities in memory at a time.

    Args:
        query: Embeddings of shape `[queries, dimensions]`.
        gallery: Embeddings of shape `[images, dimensions]`.
        count: Number of neighbors per query; clipped to the gallery size.

    Returns:
        The gallery's `rows` and their `similarity`, best first, each of shape `[queries, count]`.

    Raises:
        ValueError: The shapes do not match, a value is not finite, the gallery is empty, or
            `count` is less than 1.

    >>> nearest([[1, 0]], [[0, 1], [1, 0], [0.6, 0.8]], count=2).rows.tolist()
    [[1, 2]]
    """
    gallery = as_float_array(gallery)
    query = as_float_array(query).astype(gallery.dtype)
    if query.ndim != 2 or query.shape[1:] != gallery.shape[1:] or min(count, len(gallery)) < 1:
        raise ValueError(
            f"query has shape {query.shape}, gallery has shape {gallery.shape} and count={count}. "
            "Pass 2-D arrays of equal width, a non-empty gallery, and count >= 1."
        )
    batches = np.split(query, range(_MAX_QUERIES, len(query), _MAX_QUERIES))
    results = [_search_batch(batch, gallery, min(count, len(gallery))) for batch in batches]
    return Neighbors(*map(np.concatenate, zip(*results, strict=True)))


def _iterate_products(query: np.ndarray, gallery: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yields each gallery chunk's start index and inner products, which fit in the CPU cache."""
    size = _CHUNK_SIZE * max(_LARGE_QUERY_COUNT // max(len(query), 1), 1)
    is_large = len(query) > 1 and len(gallery) > _CHUNK_SIZE and gallery.shape[1] >= _ALIGNMENT
    if not (is_large and gallery.dtype == np.float32 and gallery.flags.c_contiguous):
        for start in range(0, len(gallery), size):
            yield start, np.inner(query, gallery[start : start + size])
        return
    pending = _dispatch_chunk(query, gallery, 0, size)
    for start in range(0, len(gallery), size):
        products = pending
        if start + size < len(gallery):  # XLA computes the next chunk while the caller reads this.
            pending = _dispatch_chunk(query, gallery, start + size, size)
        yield start, np.asarray(products)


def _dispatch_chunk(query: np.ndarray, gallery: np.ndarray, start: int, size: int) -> Array:
    """Starts the asynchronous product of `query` with `gallery[start : start + size]`.

    XLA multiplies twice as fast as NumPy, but copies an array that is not aligned to 64 bytes. With
    few queries that copy dominates, so XLA gets a view that starts at the first aligned element.
    """
    chunk, width = gallery[start : start + size], gallery.shape[1]
    if len(query) >= _LARGE_QUERY_COUNT:
        return _xla_inner(query, chunk)
    offset = -chunk.ctypes.data // chunk.itemsize % _ALIGNMENT
    # A shifted row extends into the next row, which the gallery's last row does not have.
    row_count = min(size, len(gallery) - 1 - start)
    shifted = gallery.ravel()[start * width + offset :][: row_count * width].reshape(-1, width)
    return _shifted_inner(query, chunk[0], shifted, chunk[row_count:], offset)


@functools.partial(jax.jit, static_argnums=4)
def _shifted_inner(query: Array, first: Array, shifted: Array, last: Array, offset: int) -> Array:
    """Multiplies `query` with a chunk whose rows are `shifted` left by `offset` elements.

    Each shifted row ends with the next row's prefix. `first` is the unshifted first row, and `last`
    holds the zero or one rows that follow `shifted`.
    """
    prefixes = jnp.concatenate([first[None, :offset], shifted[:, query.shape[1] - offset :]])
    products = _xla_inner(shifted, jnp.pad(query[:, offset:], [(0, 0), (0, offset)]))
    products += _xla_inner(prefixes[: len(shifted)], query[:, :offset])
    return jnp.concatenate([products, _xla_inner(last, query)]).T


def _search_batch(query: np.ndarray, gallery: np.ndarray, count: int) -> Neighbors:
    """Merges each chunk into a running top-k, sorting only the scores that reach the k-th best."""
    shape = (len(query), count)
    best = Neighbors(np.zeros(shape, int), np.full(shape, -np.inf, query.dtype))
    for start, scores in _iterate_products(query, gallery):
        if not np.isfinite(max_scores := scores.max(1)).all():
            raise ValueError(NOT_FINITE_MESSAGE)
        improved = np.flatnonzero(max_scores > best.similarity[:, -1])
        scores, thresholds = scores[improved], best.similarity[improved, -1:]
        if not start and count < scores.shape[1]:
            # At least `count` scores reach the smallest of the maxima of `count` blocks.
            block_starts = np.arange(count) * (scores.shape[1] // count)
            thresholds = np.maximum.reduceat(scores, block_starts, axis=1).min(1, keepdims=True)
        query_indices, columns = np.divmod(np.flatnonzero(scores >= thresholds), scores.shape[1])

        rows = np.r_[best.rows[improved].ravel(), start + columns]
        values = np.r_[best.similarity[improved].ravel(), scores[query_indices, columns]]
        query_indices = np.r_[np.arange(len(improved)).repeat(count), query_indices]
        order = np.lexsort((-values, query_indices))
        offsets = query_indices[order].searchsorted(np.arange(len(improved)))
        selected = order[offsets[:, None] + np.arange(count)]
        best.rows[improved], best.similarity[improved] = rows[selected], values[selected]
    return best
