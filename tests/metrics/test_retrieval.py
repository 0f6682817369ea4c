import tracemalloc

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from phantom_jax import evaluate_retrieval
from phantom_jax.metrics import neighbors, similarity
from phantom_jax.metrics.reranking import iterate_reranked_scores


def sample_embeddings(rng, identity_count, count, dimensions=8, std=0.7):
    means = rng.standard_normal((identity_count, dimensions))
    ids = rng.integers(0, identity_count, count)
    return (
        means[ids] + std * rng.standard_normal((count, dimensions)),
        ids,
        rng.integers(0, 3, count),
    )


def make_query_and_gallery(seed, dtype=np.float64):
    x, ids, cameras = sample_embeddings(np.random.default_rng(seed), 25, 130)
    return [
        column[part]
        for part in (slice(30), slice(30, None))
        for column in (x.astype(dtype), ids, cameras)
    ]


def score_by_sorting(distances, query_ids, query_cameras, gallery_ids, gallery_cameras):
    """Returns the first rank, AP and INP of each matched query. Negatives win ties."""
    rows = []
    for row, identity, camera in zip(distances, query_ids, query_cameras, strict=True):
        entries = zip(row, gallery_ids, gallery_cameras, strict=True)
        ranking = sorted((d, i == identity) for d, i, c in entries if (i, c) != (identity, camera))
        if ranks := [rank for rank, (_, is_match) in enumerate(ranking, 1) if is_match]:
            precision = np.mean([count / rank for count, rank in enumerate(ranks, 1)])
            rows.append((ranks[0], precision, len(ranks) / ranks[-1]))
    return np.array(rows).T


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("seed", range(6))
def test_scores_match_a_full_sort(seed, dtype, monkeypatch):
    monkeypatch.setattr(similarity, "_MAX_ROWS", 7)
    arguments = make_query_and_gallery(seed, dtype)
    query, query_ids, query_cameras, gallery, gallery_ids, gallery_cameras = arguments
    if seed % 2:
        gallery[50:] = gallery[:50]  # Ties, mostly between identities.
    distances = cdist(query, gallery, "cosine")
    first_ranks, precision, penalty = score_by_sorting(
        distances, query_ids, query_cameras, gallery_ids, gallery_cameras
    )
    scores = evaluate_retrieval(*arguments)
    assert (scores.map, scores.minp) == pytest.approx((precision.mean(), penalty.mean()))
    assert scores.cmc == pytest.approx([(first_ranks <= rank).mean() for rank in range(1, 51)])
    assert (scores.rank1, scores.skipped) == ((first_ranks == 1).mean(), 30 - len(first_ranks))


@pytest.mark.parametrize("value", [0.0, 0.3])
@pytest.mark.parametrize("rerank", [False, True])
def test_collapsed_embeddings_get_the_worst_scores(value, rerank):
    ids = np.repeat(["a", "b", "c", "d"], 25)
    query, gallery = np.full((1, 64), value, np.float32), np.full((100, 64), value, np.float32)
    scores = evaluate_retrieval(query, ["a"], None, gallery, ids, None, rerank)
    assert scores.rank1 == 0 and scores.minp == 0.25


def test_invalid_input_raises_value_error():
    with pytest.raises(ValueError, match="No query"):
        evaluate_retrieval([[1.0]], [0], [0], [[1.0]], [0], [0])
    with pytest.raises(ValueError, match="finite"):
        evaluate_retrieval([[np.nan]], [0], [0], [[1.0]], [0], [1])
    with pytest.raises(ValueError, match=r"query_ids has shape \(2,\), expected \(1,\)"):
        evaluate_retrieval([[1.0]], [0, 1], [0], [[1.0]], [0], [1])


@pytest.mark.slow
def test_memory_is_bounded_by_the_block_size(monkeypatch):
    monkeypatch.setattr(similarity, "_BLOCK_ELEMENTS", 100_000)
    x, ids, cameras = sample_embeddings(np.random.default_rng(0), 100, 20_200, dimensions=64)
    tracemalloc.start()
    evaluate_retrieval(x[:200], ids[:200], cameras[:200], x[200:], ids[200:], cameras[200:])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 4


def test_select_most_confident_drops_the_uncertain_queries():
    scores = evaluate_retrieval(*make_query_and_gallery(0))
    assert scores.rank1 < 0.9
    assert scores.select_most_confident(1.0, np.zeros(30)).map == pytest.approx(scores.map)
    assert scores.select_most_confident(scores.rank1, 1.0 * scores.first_rank).rank1 == 1


def rerank_densely(query, gallery, k1=20, k2=6, weight=0.3):
    points = np.concatenate([query, gallery])
    distance = cdist(points, points, "cosine")
    distance /= distance.max(1, keepdims=True)
    order = distance.argsort(1)

    def find_reciprocal_set(i, k):
        return {j for j in order[i, : k + 1] if i in order[j, : k + 1]}

    encoding = np.zeros_like(distance)
    for i in range(len(points)):
        full_set = find_reciprocal_set(i, k1)
        half_sets = [find_reciprocal_set(j, round(k1 / 2)) for j in full_set]
        members = list(
            full_set.union(*(s for s in half_sets if len(s & full_set) > 2 / 3 * len(s)))
        )
        encoding[i, members] = np.exp(-distance[i, members]) / np.exp(-distance[i, members]).sum()
    encoding = encoding[order[:, :k2]].mean(1)
    left, right = encoding[: len(query), None], encoding[len(query) :]
    jaccard = 1 - np.minimum(left, right).sum(-1) / np.maximum(left, right).sum(-1)
    return (1 - weight) * jaccard + weight * distance[: len(query), len(query) :]


@pytest.mark.parametrize(("seed", "image_count"), [(0, 100), (1, 100), (2, 3)])
def test_reranking_equals_the_dense_algorithm(seed, image_count):
    query, _, _, gallery, _, _ = make_query_and_gallery(seed)
    query, gallery = query[:image_count], gallery[:image_count]
    np.testing.assert_allclose(
        -np.array(list(iterate_reranked_scores(query, gallery))),
        rerank_densely(query, gallery),
        atol=1e-9,
    )


@pytest.mark.parametrize("count", [1, 5, 50])
def test_top_k_indices_matches_a_stable_sort(count):
    row = np.random.default_rng(0).integers(0, 9, 37).astype(float)
    np.testing.assert_array_equal(
        similarity.top_k_indices(row, count), np.argsort(-row, kind="stable")[:count]
    )


@pytest.mark.parametrize(
    ("query_count", "image_count", "count"), [(29, 3000, 10), (3, 2100, 1500), (2, 4, 9)]
)
def test_nearest_equals_a_full_sort_even_with_ties(query_count, image_count, count, monkeypatch):
    monkeypatch.setattr(neighbors, "_CHUNK_SIZE", 1000)
    monkeypatch.setattr(neighbors, "_MAX_QUERIES", 20)
    rng = np.random.default_rng(0)
    query, gallery = rng.integers(-5, 6, (query_count, 4)), rng.integers(-5, 6, (image_count, 4))
    result, scores = neighbors.nearest(query, gallery, count), query @ gallery.T
    np.testing.assert_array_equal(result.rows, np.argsort(-scores, kind="stable")[:, :count])
    np.testing.assert_array_equal(result.similarity, np.take_along_axis(scores, result.rows, 1))
    assert neighbors.nearest(query[:0], gallery, 3).rows.shape == (0, 3)
    with pytest.raises(ValueError, match="finite"):
        neighbors.nearest(query, np.r_[gallery, [[np.nan] * 4]])
    with pytest.raises(ValueError, match="shape"):
        neighbors.nearest(query[0], gallery)


@pytest.mark.slow
@pytest.mark.parametrize(("offset", "large_query_count"), [(0, 5), (3, 5), (12, 5), (3, 4)])
@pytest.mark.parametrize("image_count", [2500, 3001])
def test_nearest_is_exact_for_any_memory_alignment(
    offset, large_query_count, image_count, monkeypatch
):
    monkeypatch.setattr(neighbors, "_CHUNK_SIZE", 1000)
    monkeypatch.setattr(neighbors, "_LARGE_QUERY_COUNT", large_query_count)
    buffer = np.random.default_rng(0).integers(-9, 10, image_count * 21 + offset).astype(np.float32)
    gallery = buffer[offset:].reshape(image_count, 21)
    query = gallery[[0, 999, 1000, -1]]
    result = neighbors.nearest(query, gallery, 5)
    np.testing.assert_array_equal(result.rows, np.argsort(-query @ gallery.T, kind="stable")[:, :5])
