"""The public functions on generated arrays, each beside the usual library for its job."""

import numpy as np
from scipy.special import softmax

import phantom_jax
from benchmarks.speed.retrieval import make_embeddings, score_by_sorting
from benchmarks.speed.timing import time_interleaved
from phantom_jax.ops.normalization import l2_normalize

HEADER = ["Function", "Rows", "Ours, ms", "Peer", "Peer, ms", "Speedup"]
_CLASS_COUNT = 10
_PROBE_ROW_COUNT = 30_000  # Its peer takes a minute, so it is timed once after the warm-up.


def measure_rows(context):
    for name, (make_functions, peer, row_counts) in CASES.items():
        for row_count in row_counts[:1] if context.tiny else row_counts:
            functions = make_functions(row_count, np.random.default_rng(0))
            ours, theirs = time_interleaved(functions, 1 if row_count == _PROBE_ROW_COUNT else 7)
            times = f"{1e3 * ours:,.2f}", peer, f"{1e3 * theirs:,.2f}"
            yield f"`{name}`", f"{row_count:,}", *times, f"{theirs / ours:.1f}x"


def make_features(row_count, rng):
    """Returns 384-d features of overlapping classes, and labels of which a tenth are random."""
    labels = np.arange(row_count) % _CLASS_COUNT
    latent = rng.normal(0, 0.5, (_CLASS_COUNT, 48))[labels] + rng.normal(size=(row_count, 48))
    features = latent @ rng.normal(size=(48, 384)) + rng.normal(size=(row_count, 384))
    labels = np.where(rng.random(row_count) < 0.1, rng.permutation(labels), labels)
    return features.astype(np.float32), labels


def make_probabilities(row_count, rng):
    labels = np.arange(row_count) % _CLASS_COUNT
    logits = rng.normal(size=(row_count, _CLASS_COUNT)) + 3 * np.eye(_CLASS_COUNT)[labels]
    labels = np.where(rng.random(row_count) < 0.03, rng.permutation(labels), labels)
    return softmax(3 * logits, axis=1), labels


def make_probe_functions(row_count, rng):
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import GridSearchCV

    features, labels = make_features(row_count, rng)
    search = GridSearchCV(LogisticRegression(max_iter=300), {"C": [0.1, 1, 10, 100]})
    return (
        lambda: phantom_jax.ProbeClassifier().fit(features, labels).predict_proba(features),
        lambda: search.fit(unit := l2_normalize(features), labels).predict_proba(unit),
    )


def make_feature_issue_functions(row_count, rng):
    from cleanlab.classification import CleanLearning

    features, labels = make_features(row_count, rng)
    peer = CleanLearning(find_label_issues_kwargs={"n_jobs": 1})
    return (
        lambda: phantom_jax.find_label_issues(features, labels),
        lambda: peer.find_label_issues(l2_normalize(features), labels),
    )


def make_probability_issue_functions(row_count, rng):
    from cleanlab.filter import find_label_issues

    pred_probs, labels = make_probabilities(row_count, rng)
    return (
        lambda: phantom_jax.find_label_issues(labels=labels, pred_probs=pred_probs),
        lambda: find_label_issues(labels, pred_probs, n_jobs=1),
    )


def make_calibration_functions(row_count, rng):
    from benchmarks.other_models import predict_mapie_sets

    pred_probs, labels = make_probabilities(row_count, rng)
    return (
        lambda: phantom_jax.calibrate(pred_probs, labels).apply(pred_probs),
        lambda: predict_mapie_sets(pred_probs, labels, pred_probs),
    )


def make_search_functions(row_count, rng):
    import faiss

    query, gallery = (rng.standard_normal((x, 512), np.float32) for x in (100, row_count))
    index = faiss.IndexFlatIP(512)
    index.add(gallery)
    return lambda: phantom_jax.nearest(query, gallery, 10), lambda: index.search(query, 10)


def make_retrieval_functions(row_count, _):
    arrays = make_embeddings(row_count // 5, row_count, row_count // 20)
    return lambda: phantom_jax.evaluate_retrieval(*arrays), lambda: score_by_sorting(*arrays)


def make_mining_functions(row_count, rng):
    import jax
    import torch

    arrays = rng.standard_normal((row_count, 64), np.float32), np.arange(row_count) % _CLASS_COUNT
    means, labels = map(torch.from_numpy, arrays)

    def mine_in_torch():
        distances, is_same = torch.cdist(means, means), labels[:, None] == labels
        positives = distances.masked_fill(~is_same, -1).argmax(1)
        return positives, distances.masked_fill(is_same, torch.inf).argmin(1)

    return lambda: jax.block_until_ready(phantom_jax.mine_contexts(*arrays)), mine_in_torch


def make_fusion_functions(row_count, rng):
    import jax
    import torch

    arrays = rng.standard_normal((2, 3, row_count, 64), np.float32)
    means, log_variances = torch.from_numpy(arrays)

    def fuse_in_torch():
        return ((-log_variances).softmax(0) * means).sum(0), -(-log_variances).logsumexp(0)

    device_arrays = jax.device_put(list(arrays))
    return lambda: jax.block_until_ready(phantom_jax.fuse(*device_arrays)), fuse_in_torch


CASES = {
    "ProbeClassifier": (
        make_probe_functions,
        "scikit-learn's grid search",
        (300, _PROBE_ROW_COUNT),
    ),
    "find_label_issues(features)": (
        make_feature_issue_functions,
        "cleanlab",
        (300, _PROBE_ROW_COUNT),
    ),
    "find_label_issues(pred_probs)": (make_probability_issue_functions, "cleanlab", (1000, 10**6)),
    "calibrate": (make_calibration_functions, "MAPIE", (1000, 10**6)),
    "nearest": (make_search_functions, "faiss", (1000, 300_000)),
    "evaluate_retrieval": (make_retrieval_functions, "a NumPy sort", (500, 15_000)),
    "mine_contexts": (make_mining_functions, "PyTorch", (128, 2048)),
    "fuse": (make_fusion_functions, "PyTorch", (128, 2048)),
}
