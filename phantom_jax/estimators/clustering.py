"""Clusters unlabeled images by identity, with average linkage and a hubness correction."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int
from scipy.cluster import hierarchy
from scipy.spatial import distance

from phantom_jax.estimators.open_set_validation import IdentityFold

_NUM_NEIGHBORS, _NUM_CANDIDATES = 20, 40
_DISTANCE_OFFSET = 4  # Distance is this minus the corrected similarity, so it is always positive.


def cluster_embeddings(
    embeddings: Float[np.ndarray, "images dimensions"], parameters: Float[np.ndarray, " 3"]
) -> Int[np.ndarray, " images"]:
    """Assigns each embedding to a cluster.

    Args:
        embeddings: L2-normalized embeddings.
        parameters: The result of `fit_clustering_parameters`.

    Returns:
        Cluster IDs from 1, by descending cluster size. Singletons get 0.
    """
    if len(embeddings) < 2:
        return np.zeros(len(embeddings), int)
    threshold, *density_range = parameters
    cluster_ids = cut_linkage(compute_linkage(embeddings @ embeddings.T, *density_range), threshold)
    sizes = np.bincount(cluster_ids)
    size_ranks = np.argsort(-sizes, kind="stable").argsort()
    return np.where(sizes[cluster_ids] > 1, size_ranks[cluster_ids] + 1, 0)


def pool_similarities(folds: Sequence[IdentityFold], identity_ids: np.ndarray) -> np.ndarray:
    """Computes each pair's similarity in the folds that hold out the pair's identities.

    A single fold has too few identities to contain the hard negatives that a threshold must
    separate.

    Args:
        folds: From `iterate_identity_folds`, or a single fold that holds out every image.
        identity_ids: The identity of each image, shape `[images]`.

    Returns:
        A symmetric matrix, shape `[images, images]`.
    """
    similarities = np.zeros((len(identity_ids), len(identity_ids)), folds[0][0].features.dtype)
    for held_out, rest in folds:
        mask = np.isin(identity_ids, held_out.identity_ids)
        similarities[np.ix_(mask, mask)] = held_out.features @ held_out.features.T
        if not mask.all():
            similarities[np.ix_(mask, ~mask)] = held_out.features @ rest.features.T
    return (similarities + similarities.T) / 2


def fit_clustering_parameters(similarities: np.ndarray, identity_ids: np.ndarray) -> np.ndarray:
    """Selects the linkage threshold by the pairwise F1 score.

    Args:
        similarities: Cosine similarities, shape `[images, images]`.
        identity_ids: The true identity of each image, shape `[images]`.

    Returns:
        The threshold, and the `min_density` and `max_density` of `compute_linkage`. They are NaN
        unless there are both genuine and impostor pairs.
    """
    from sklearn.metrics import pair_confusion_matrix  # Slow to import; inference does not need it.

    genuine_similarities = similarities[np.triu(identity_ids[:, None] == identity_ids, 1)]
    if not len(genuine_similarities) or len(set(identity_ids)) < 2:
        return np.full(3, np.nan)
    min_density = np.quantile(_compute_local_density(similarities), 0.1)
    max_density = max(np.median(genuine_similarities), min_density)
    linkage = compute_linkage(similarities.copy(), min_density, max_density)
    quantiles = np.linspace(0, 1, _NUM_CANDIDATES)
    candidates = np.quantile(_DISTANCE_OFFSET - linkage[:, 2], quantiles) - 1e-6
    counts = [pair_confusion_matrix(identity_ids, cut_linkage(linkage, x)) for x in candidates]
    f1_scores = np.array([2 * tp / (2 * tp + fp + fn) for (_, fp), (fn, tp) in counts])
    # The midpoint of the near-optimal candidates, including the gap above the highest of them.
    near_optimal = np.flatnonzero(f1_scores >= 0.97 * f1_scores.max())
    upper = candidates[min(near_optimal[-1] + 1, _NUM_CANDIDATES - 1)]
    return np.array([(candidates[near_optimal[0]] + upper) / 2, min_density, max_density])


def compute_linkage(similarities: np.ndarray, min_density: float, max_density: float) -> np.ndarray:
    """Returns SciPy's average linkage matrix, and overwrites `similarities`.

    Each pair's mean local density is subtracted first, which discounts hubs. The density is
    clipped to the given range, because an image's neighbors may have its own identity.
    """
    correction = _compute_local_density(similarities).clip(min_density, max_density) / 2
    similarities -= correction
    similarities -= correction[:, None]
    condensed = distance.squareform(similarities, checks=False)
    return hierarchy.linkage(_DISTANCE_OFFSET - condensed.astype(float), "average")


def cut_linkage(linkage: np.ndarray, threshold: float) -> np.ndarray:
    """Returns flat cluster IDs, merging while the corrected similarity is at least `threshold`."""
    return hierarchy.fcluster(linkage, _DISTANCE_OFFSET - threshold, "distance")


def _compute_local_density(similarities: np.ndarray) -> np.ndarray:
    """Returns each image's mean similarity to its nearest neighbors, excluding itself."""
    k = min(_NUM_NEIGHBORS + 1, len(similarities))
    return np.array([(np.partition(x, -k)[-k:].sum() - x.max()) / (k - 1) for x in similarities])
