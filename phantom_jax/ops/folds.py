"""Array operations for fold assignment: deterministic hashing, grouping and stratification."""

import hashlib
from collections.abc import Iterable

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

NUM_FOLDS = 5


def assign_stratified_folds(labels: np.ndarray, sort_keys: np.ndarray) -> np.ndarray:
    """Assigns samples to cross-validation folds, round-robin within each class.

    Args:
        labels: Integer class labels, shape `[n]`.
        sort_keys: Values that order the samples within a class, shape `[n]`.

    Returns:
        Fold indices in [0, NUM_FOLDS), shape `[n]`.

    >>> assign_stratified_folds(np.array([1, 0, 0, 1, 0, 0]), np.arange(6)).tolist()
    [4, 0, 1, 0, 2, 3]
    """
    return np.lexsort((sort_keys, labels)).argsort() % NUM_FOLDS


def label_connected_components(keys: np.ndarray, *group_columns: np.ndarray) -> np.ndarray:
    """Labels the components of the graph that connects rows with an equal key or group name.

    Args:
        keys: Values such as content digests, shape `[n]`.
        *group_columns: Group names, each of shape `[n]`. An empty name connects nothing.

    Returns:
        Component indices, shape `[n]`.
    """
    _, key_nodes = np.unique(keys.astype(str), return_inverse=True)
    edge_lists = [np.zeros((2, 0), int)]
    for column_index, column in enumerate(group_columns, 1):
        has_name = column != ""
        _, group_ids = np.unique(column[has_name], return_inverse=True)
        edge_lists.append(np.stack([key_nodes[has_name], column_index * len(keys) + group_ids]))
    edges, node_count = np.concatenate(edge_lists, 1), len(keys) * len(edge_lists)
    graph = sparse.coo_array((np.ones(edges.shape[1]), tuple(edges)), shape=(node_count,) * 2)
    return csgraph.connected_components(graph, directed=False)[1][key_nodes]


def hash_to_uniform(keys: Iterable[str], seed: int, salt: str) -> np.ndarray:
    """Maps each key to a deterministic uniform sample with SHA-256.

    Args:
        keys: `n` strings to hash.
        seed: Random seed, included in the hash.
        salt: String that decorrelates different uses of one seed.

    Returns:
        Float64 array of shape `[n]` with values in [0, 1).
    """
    digests = (hashlib.sha256(f"{salt}:{seed}:{key}".encode()).digest()[:8] for key in keys)
    return (np.frombuffer(b"".join(digests), "<u8") >> 11) / 2.0**53


def group_indices_by_value(values: np.ndarray) -> list[np.ndarray]:
    """Returns the ascending indices of each distinct value, with the values in sorted order."""
    _, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.split(np.argsort(codes, kind="stable"), counts.cumsum())[:-1]
