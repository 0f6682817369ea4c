"""Retrieval metrics for re-identification: CMC, mAP and mINP."""

import dataclasses
from collections.abc import Iterable

import numpy as np
from jaxtyping import Float, Int, Shaped
from numpy.typing import ArrayLike

from phantom_jax.metrics.reranking import iterate_reranked_scores
from phantom_jax.metrics.similarity import as_float_array, iterate_cosine_similarities

_CMC_RANKS = 50
_TIE_TOLERANCE = 2  # In machine epsilons: the scores of equal embeddings can differ by this much.


@dataclasses.dataclass(frozen=True)
class RetrievalScores:
    """Per-query scores. A query without a match has rank 0, and is excluded from every average.

    For matches at ranks r_1..r_G, AP = mean(j / r_j) and INP = G / r_G.
    """

    first_rank: Int[np.ndarray, " queries"]
    average_precision: Float[np.ndarray, " queries"]
    inverse_negative_penalty: Float[np.ndarray, " queries"]
    identity: Shaped[np.ndarray, " queries"]

    @property
    def skipped(self) -> int:
        """The number of queries without a match."""
        return int((self.first_rank == 0).sum())

    @property
    def cmc(self) -> Float[np.ndarray, " ranks"]:
        """The fraction of queries with a match within rank 1, 2, ... 50."""
        ranks = self.first_rank[self.first_rank > 0]
        return (ranks[:, None] <= np.arange(1, _CMC_RANKS + 1)).mean(0)

    @property
    def rank1(self) -> float:
        """The fraction of queries whose top result is a match."""
        return float(self.cmc[0])

    @property
    def map(self) -> float:
        """The mean average precision."""
        return float(np.nanmean(self.average_precision))

    @property
    def minp(self) -> float:
        """The mean inverse negative penalty."""
        return float(np.nanmean(self.inverse_negative_penalty))

    def select_most_confident(self, fraction: float, uncertainty: np.ndarray) -> "RetrievalScores":
        """Returns the scores of the `fraction` of matched queries with the lowest `uncertainty`."""
        order = np.argsort(uncertainty, kind="stable")
        order = order[self.first_rank[order] > 0]
        selected = order[: max(1, round(fraction * len(order)))]
        return RetrievalScores(*(values[selected] for values in vars(self).values()))


def evaluate_retrieval(
    query: ArrayLike,
    query_ids: ArrayLike,
    query_cameras: ArrayLike | None,
    gallery: ArrayLike,
    gallery_ids: ArrayLike,
    gallery_cameras: ArrayLike | None,
    rerank: bool = False,
) -> RetrievalScores:
    """Ranks the gallery by cosine similarity to each query embedding, and scores the rankings.

    Gallery images with the query's identity and camera are excluded, unless the cameras are None.
    A non-match that ties with a match ranks ahead of it, so collapsed embeddings get the worst
    possible scores. For G matches at the ranks r_1 to r_G, AP = mean(j / r_j) and INP = G / r_G.

    Args:
        query: Embeddings of shape `[queries, dimensions]`. They need not be normalized.
        query_ids: Each query's identity, as a name or a number.
        query_cameras: Each query's camera, or None.
        gallery: Embeddings of shape `[images, dimensions]`.
        gallery_ids: Each gallery image's identity.
        gallery_cameras: Each gallery image's camera, or None.
        rerank: Whether to apply k-reciprocal re-ranking (Zhong et al., 2017) first.

    Returns:
        `RetrievalScores`, with `rank1`, `map`, `minp` and `cmc`. Queries without a match are
        excluded, and counted in `skipped`.

    Raises:
        ValueError: The lengths differ, an embedding is not finite, or no query has a match.

    >>> gallery = [[9, 1], [1, 1], [1, 0]]
    >>> scores = evaluate_retrieval([[1, 0]], [7], [0], gallery, [3, 7, 7], [1, 1, 0])
    >>> scores.rank1, scores.map
    (0.0, 0.5)
    """
    query, gallery = as_float_array(query), as_float_array(gallery)
    if query_cameras is None or gallery_cameras is None:
        query_cameras, gallery_cameras = np.zeros(len(query)), np.ones(len(gallery))
    iterate_scores = iterate_reranked_scores if rerank else iterate_cosine_similarities
    scores = _score_rankings(
        iterate_scores(query, gallery),
        _validate_column("query_ids", query_ids, len(query)),
        _validate_column("query_cameras", query_cameras, len(query)),
        _validate_column("gallery_ids", gallery_ids, len(gallery)),
        _validate_column("gallery_cameras", gallery_cameras, len(gallery)),
    )
    if scores.skipped == len(query):
        raise ValueError(
            "No query has its identity in gallery_ids with a different camera. Check the IDs, or "
            "pass query_cameras=None to count matches from the same camera."
        )
    return scores


def _validate_column(name: str, values: ArrayLike, row_count: int) -> np.ndarray:
    if (shape := np.shape(values)) != (row_count,):
        raise ValueError(f"{name} has shape {shape}, expected ({row_count},): one per embedding.")
    return np.asarray(values)


def _score_rankings(
    score_rows: Iterable[np.ndarray],
    query_ids: np.ndarray,
    query_cameras: np.ndarray,
    gallery_ids: np.ndarray,
    gallery_cameras: np.ndarray,
) -> RetrievalScores:
    """Ranks the matches by counting negatives. It sorts only those that reach the lowest match."""
    gallery_order = np.argsort(gallery_ids, kind="stable")
    starts = np.searchsorted(gallery_ids[gallery_order], query_ids, "left")
    stops = np.searchsorted(gallery_ids[gallery_order], query_ids, "right")
    first_rank = np.zeros(len(query_ids), int)
    average_precision, inp = np.full((2, len(query_ids)), np.nan)
    for index, scores in enumerate(score_rows):
        same_identity = gallery_order[starts[index] : stops[index]]
        matches = same_identity[gallery_cameras[same_identity] != query_cameras[index]]
        if not len(matches):
            continue
        positives = np.sort(scores[matches])[::-1]
        positives -= _TIE_TOLERANCE * np.finfo(scores.dtype).eps * np.abs(positives)
        scores[same_identity] = -np.inf
        negatives = np.sort(scores.compress(scores >= positives[-1]))
        match_counts = np.arange(1, len(matches) + 1)
        ranks = match_counts + len(negatives) - negatives.searchsorted(positives)
        first_rank[index], inp[index] = ranks[0], len(ranks) / ranks[-1]
        average_precision[index] = (match_counts / ranks).mean()
    return RetrievalScores(first_rank, average_precision, inp, query_ids)
