"""Estimates the probability that a cluster of images contains a single identity."""

import numpy as np
from jaxtyping import Float, Int

from phantom_jax.estimators.match_thresholds import compute_match_probability
from phantom_jax.estimators.open_set_validation import compute_cohort_normalized_score
from phantom_jax.ops.folds import group_indices_by_value
from phantom_jax.ops.normalization import l2_normalize

LOW_CONFIDENCE_THRESHOLD = 0.5


def estimate_confidence(
    embeddings: Float[np.ndarray, "images dimensions"],
    cluster_ids: Int[np.ndarray, " images"],
    logistic_coefficients: Float[np.ndarray, " 2"],
) -> Float[np.ndarray, " images"]:
    """Scores each image against the rest of its cluster, with the other clusters as the cohort.

    Args:
        embeddings: L2-normalized embeddings.
        cluster_ids: The result of `cluster_embeddings`.
        logistic_coefficients: The model's `MatchThresholds.logistic_coefficients`.

    Returns:
        For each image, the mean match probability of its cluster; NaN for cluster ID 0.
    """
    confidence = np.full(len(cluster_ids), np.nan)
    clusters = [rows for rows in group_indices_by_value(cluster_ids) if cluster_ids[rows].any()]
    if not clusters:
        return confidence
    means = l2_normalize(np.array([embeddings[rows].mean(0) for rows in clusters]))
    for index, rows in enumerate(clusters):
        members = embeddings[rows]
        leave_one_out_similarity = np.sum(members * l2_normalize(members.sum(0) - members), 1)
        similarities = members @ means.T
        similarities[:, index] = 1  # Ranks first, so the normalized score - 1 is the cohort term.
        scores = leave_one_out_similarity + compute_cohort_normalized_score(similarities) - 1
        confidence[rows] = compute_match_probability(scores, logistic_coefficients).mean()
    return confidence
