"""k-reciprocal re-ranking (Zhong et al., 2017) on sparse matrices, with no full distance matrix."""

from collections.abc import Iterator

import numpy as np
from scipy import sparse

from phantom_jax.metrics.similarity import iterate_cosine_similarities, top_k_indices
from phantom_jax.ops.normalization import l2_normalize

_K1, _K2, _ORIGINAL_WEIGHT = 20, 6, 0.3  # The paper's k1, k2 and lambda.


def iterate_reranked_scores(query: np.ndarray, gallery: np.ndarray) -> Iterator[np.ndarray]:
    """Re-ranks the gallery by a mixture of the Jaccard distance and the original distance.

    The original distance is the squared Euclidean distance between unit vectors, divided by the
    row's maximum.

    Args:
        query: Embeddings of shape `[queries, dimensions]`.
        gallery: Embeddings of shape `[images, dimensions]`.

    Yields:
        Each query's negated re-ranked distances, shape `[images]`.
    """
    points = l2_normalize(np.concatenate([query, gallery]))
    neighbors = np.empty((len(points), min(_K1 + 1, len(points))), np.int32)
    max_distances = np.empty(len(points), points.dtype)
    for index, row in enumerate(iterate_cosine_similarities(points, points)):
        max_distances[index] = max(1 - row.min(), 1e-6)
        row[index] = np.inf  # A point is its own nearest neighbor, even among duplicates.
        top = top_k_indices(row, _K1 + 2)
        # Neighbors that tie with the first excluded one depend on row order, so they are dropped.
        threshold = row[top[-1]] if len(top) > neighbors.shape[1] else -np.inf
        neighbors[index] = np.where(row[top] > threshold, top, index)[: neighbors.shape[1]]

    encoding = _expand_reciprocal_sets(neighbors).astype(points.dtype)
    for index, point in enumerate(points):
        entries = slice(*encoding.indptr[index : index + 2])
        weights = np.exp((points[encoding.indices[entries]] @ point - 1) / max_distances[index])
        encoding.data[entries] = weights / weights.sum()
    closest = neighbors[:, :_K2]
    encoding = (_make_adjacency(closest) @ encoding / closest.shape[1]).astype(points.dtype)

    inverted_index = encoding[len(query) :].tocsc()
    for index, row in enumerate(iterate_cosine_similarities(query, gallery)):
        entries = slice(*encoding.indptr[index : index + 2])
        shared = inverted_index[:, encoding.indices[entries]]
        minima = np.minimum(shared.data, encoding.data[entries].repeat(np.diff(shared.indptr)))
        overlap = np.bincount(shared.indices, minima, len(gallery))
        jaccard_term = (1 - _ORIGINAL_WEIGHT) * (1 - overlap / (2 - overlap))
        yield -(jaccard_term + _ORIGINAL_WEIGHT * (1 - row) / max_distances[index])


def _expand_reciprocal_sets(neighbors: np.ndarray) -> sparse.csr_array:
    """Adds to each k1-reciprocal set its members' k1/2-reciprocal sets that overlap by over 2/3."""
    full, half = _find_reciprocal(neighbors), _find_reciprocal(neighbors[:, : _K1 // 2 + 1])
    overlap = (full @ half.T).multiply(full).tocsr()
    overlap.data = (3 * overlap.data > 2 * half.sum(1)[overlap.indices]).astype(np.int32)
    return ((full + overlap @ half) > 0).tocsr()


def _find_reciprocal(neighbors: np.ndarray) -> sparse.csr_array:
    adjacency = _make_adjacency(neighbors)
    return (adjacency.multiply(adjacency.T) > 0).astype(np.int32).tocsr()


def _make_adjacency(neighbors: np.ndarray) -> sparse.csr_array:
    point_count, k = neighbors.shape
    edges = np.ones(neighbors.size, np.int32), neighbors.flatten(), np.arange(point_count + 1) * k
    return sparse.csr_array(edges, shape=(point_count, point_count))
