"""Scores a re-identification model on queries and a gallery."""

import tempfile
from pathlib import Path

import numpy as np

from phantom_jax.core.outputs import rewrite_csv
from phantom_jax.data.dataset import Dataset
from phantom_jax.data.table import GALLERY, QUERY, TEST_SPLITS, VALIDATION, Table
from phantom_jax.inference.model import Model, load
from phantom_jax.inference.prediction_columns import round_significant
from phantom_jax.metrics.retrieval import RetrievalScores, evaluate_retrieval
from phantom_jax.storage.run_directory import RunDirectory
from phantom_jax.tasks.base import NOT_COMPARABLE, EvaluationResult, Results
from phantom_jax.tasks.intervals import format_score, score_rate
from phantom_jax.tasks.reid.splits import (
    compute_view_ids,
    get_gallery_mask,
    get_matchable_query_mask,
    has_cameras,
    select_queries,
)

_COVERAGES = (1.0, 0.9, 0.8, 0.7, 0.5)


def validate_embedder(model: Model, dataset: Dataset) -> dict[str, float]:
    """Implements `Task.validate`."""
    scores = compute_validation_scores(model, dataset)
    return {"validation_rank1": scores.rank1, "validation_map": scores.map} if scores else {}


def compute_validation_scores(model: Model, dataset: Dataset) -> RetrievalScores | None:
    """Scores retrieval within the validation split. Returns None if it has no matchable query."""
    validation = dataset[dataset.get_split_indices(VALIDATION)]
    table = validation.table
    if not len(table) or not (is_query := select_queries(table, seed=0)).any():
        return None
    return _score_retrieval(model.embed_preprocessed(validation.images).embeddings, table, is_query)


def evaluate_embedder(
    model: Model,
    dataset: Dataset,
    indices: np.ndarray,
    output_directory: Path,
    rerank: bool = False,
) -> EvaluationResult:
    """Ranks the gallery for each query.

    Args:
        model: The model.
        dataset: Labeled images.
        indices: The query and gallery rows, shape `[n]`.
        output_directory: Receives `predictions.csv`, with one row per query.
        rerank: Whether to apply k-reciprocal re-ranking.

    Returns:
        The result, with the `Embeddings` of queries and gallery as its `outputs`.
    """
    if not len(indices):
        return EvaluationResult({"queries": 0})
    indices = np.union1d(indices, np.flatnonzero(get_gallery_mask(dataset.table)))
    dataset = dataset[indices[np.argsort(dataset.table.path[indices])]]
    table = dataset.table
    outputs = model.embed_preprocessed(dataset.images)
    is_query = table.split == QUERY
    queries = outputs[is_query]
    scores = _score_retrieval(outputs.embeddings, table, is_query, rerank)
    columns = {
        "path": table.path[is_query],
        "label": table.label[is_query],
        "first_match_rank": [rank or "" for rank in scores.first_rank],
        "average_precision": round_significant(scores.average_precision),
        "reliability": round_significant(queries.reliability),
    }
    rewrite_csv(output_directory / "predictions.csv", columns)
    results = {
        **summarize_retrieval(scores),
        "cmc": scores.cmc.tolist(),
        "coverage": score_by_coverage(scores, queries.atypicality),
        "queries": int(is_query.sum()) - scores.skipped,
        "queries_without_match": scores.skipped,
        "gallery": int((~is_query).sum()),
        "across_cameras": has_cameras(table),
        "closed_set": GALLERY not in table.split,
        "reranked": rerank,
    }
    return EvaluationResult(results, dataset, outputs)


def compare_runs(old_run: RunDirectory, new_run: RunDirectory, dataset: Dataset) -> dict[str, str]:
    """Implements `Task.compare_runs`, without the test images that `old_run` was trained on."""
    training_digests = old_run.read_training_digests()
    is_leaked = np.array([digest in training_digests for digest in dataset.table.digest])
    is_test = np.isin(dataset.table.split, TEST_SPLITS)
    dataset = dataset[(is_test | get_gallery_mask(dataset.table)) & ~(is_test & is_leaked)]
    is_query = dataset.table.split == QUERY
    if not is_query.any() or not get_matchable_query_mask(dataset.table, is_query).any():
        return {"compared": NOT_COMPARABLE}
    indices = dataset.get_split_indices(*TEST_SPLITS)
    lines = {}
    for name, run in (("before", old_run), ("now", new_run)):
        model = load(run.path)
        resized = dataset.with_preprocessing(model.preprocessing)
        with tempfile.TemporaryDirectory() as output_directory:
            result = evaluate_embedder(model, resized, indices, Path(output_directory))
        lines[name] = describe_scores(result.scores)
    identity_count = len(set(dataset.table.label[is_query]))
    return lines | {
        "compared": f"on the same queries of {identity_count:,} identities and the same gallery, "
        "with their reviewed labels"
    }


def summarize_retrieval(scores: RetrievalScores) -> Results:
    """Returns rank-1, mAP and mINP, with intervals that treat an identity as one cluster."""
    has_match = scores.first_rank > 0
    identities = scores.identity[has_match]
    return {
        **score_rate("rank1", scores.first_rank[has_match] == 1, identities),
        **score_rate("map", scores.average_precision[has_match], identities),
        **score_rate("minp", scores.inverse_negative_penalty[has_match], identities),
    }


def score_by_coverage(scores: RetrievalScores, atypicality: np.ndarray) -> list[Results]:
    """Returns the scores at several coverages, rejecting queries by `atypicality` `[queries]`."""
    subsets = {value: scores.select_most_confident(value, atypicality) for value in _COVERAGES}
    return [{"coverage": value, **summarize_retrieval(subset)} for value, subset in subsets.items()]


def describe_scores(results: Results) -> str:
    """Formats the headline scores with their intervals."""
    if not results["queries"]:
        return "no queries, so no scores"
    text = (
        f"rank-1 {format_score(results, 'rank1').replace('(', '(95% interval ')}, "
        f"mAP {format_score(results, 'map')}, mINP {format_score(results, 'minp')} "
        f"for {results['queries']:,} queries among {results['gallery']:,} "
        f"{'training images' if results.get('closed_set') else 'images'}"
    )
    if unmatched_count := results["queries_without_match"]:
        text += f"; {unmatched_count:,} queries have no match and are not scored"
    if not results["across_cameras"]:
        text += "; optimistic, since without cameras a match may be from its query's session"
    return text


def _score_retrieval(
    embeddings: np.ndarray, table: Table, is_query: np.ndarray, rerank: bool = False
) -> RetrievalScores:
    columns = embeddings, table.label, compute_view_ids(table)
    arguments = [column[mask] for mask in (is_query, ~is_query) for column in columns]
    return evaluate_retrieval(*arguments, rerank=rerank)  # type: ignore[misc]
