"""Independent references and sampling margins for the open-set identification tests."""

import numpy as np
from scipy import stats
from scipy.cluster import hierarchy
from sklearn.metrics import adjusted_rand_score
from sklearn.preprocessing import normalize

FALSE_MATCH_RATE = 0.05
MAX_GALLERY_FALSE_MATCH_RATE = 0.12  # The target for a single gallery.
MIN_IDENTIFIED_RATIO, MIN_RAND_RATIO = 0.7, 0.75  # Targets, relative to the best threshold.


def get_lower_limit(probability, sample_count):
    """The 1% quantile of a share of `sample_count` trials that succeed with `probability`."""
    return stats.binom.ppf(0.01, sample_count, probability) / sample_count


def get_upper_limit(probability, sample_count):
    return 1 - get_lower_limit(1 - probability, sample_count)


def classify_by_nearest_mean(model, gallery_paths, gallery_labels, query_paths):
    """Returns each query's nearest identity mean in the model's embedding, and its cosine."""
    embeddings, labels = model.embed(gallery_paths).embeddings, np.array(gallery_labels)
    identities = np.unique(labels)
    means = normalize([embeddings[labels == identity].mean(0) for identity in identities])
    similarity = model.embed(query_paths).embeddings @ means.T
    return identities[similarity.argmax(1)], similarity.max(1)


def compute_reference_scores(scores):
    """The best similarity, less 0.75 of the mean of the next four."""
    ranked = np.sort(scores)
    return ranked[:, -1] - 0.75 * ranked[:, -5:-1].mean(1)


def mark_identified_at_best_threshold(is_correct, scores, is_stranger):
    """Marks the correct queries above the threshold that the true strangers would set."""
    return is_correct & (scores > np.quantile(scores[is_stranger], 1 - FALSE_MATCH_RATE))


def compute_best_rand_index(embeddings, labels):
    """The adjusted Rand index of the best cut of plain average linkage."""
    tree = hierarchy.linkage(embeddings, "average", "cosine")
    return max(
        adjusted_rand_score(labels, hierarchy.fcluster(tree, height, "distance"))
        for height in tree[len(tree) // 2 :, 2]
    )
