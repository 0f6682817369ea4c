"""The sections of a re-identification model's report."""

import math

import numpy as np

from phantom_jax import corruptions
from phantom_jax.config.options import Options
from phantom_jax.data.dataset import Dataset
from phantom_jax.inference.model import Model
from phantom_jax.ops.folds import hash_to_uniform
from phantom_jax.tasks.base import EvaluationResult, Results
from phantom_jax.tasks.reid.example_searches import make_example_searches
from phantom_jax.tasks.reid.multiquery import PAPER_DEGRADATIONS
from phantom_jax.tasks.sections import (
    CARDS_PER_ROW,
    MAX_PLOTTED_IMAGES,
    EmbeddingPlot,
    ImageCard,
    LineChart,
    ReportContent,
)

_CURVES = {"validation_rank1": "validation rank-1", "validation_map": "validation mAP"}
_SIGNAL_TITLES = {
    "reliability": "Reliability",
    "data_uncertainty": "Data uncertainty",
    "model_uncertainty": "Model uncertainty",
}
_MAX_CMC_RANK = 20
# Each combination is encoded for every kind of degradation, which can dominate a small run's time.
_DEGRADED_IMAGE_COUNT, _MAX_STRENGTH_LEVELS = 4, 2


def build_report(
    model: Model, dataset: Dataset, options: Options, results: Results, evaluation: EvaluationResult
) -> ReportContent:
    """Implements `Task.build_report`."""
    if not (scored := evaluation.dataset):
        return ReportContent("reid.html", {}, _CURVES)
    outputs, table = evaluation.outputs, scored.table

    def make_cards(indices: np.ndarray) -> list[ImageCard]:
        notes = [f"reliability {value:.2f}" for value in outputs[indices].reliability]
        images = scored.images[indices]
        return list(map(ImageCard, images, table.path[indices], table.label[indices], notes))

    # Whole identities are sampled, so that the plot has clusters to show.
    sort_keys = hash_to_uniform(table.label, options.seed, "report")
    sample = np.argsort(sort_keys, kind="stable")[:MAX_PLOTTED_IMAGES]
    is_error = np.zeros(len(sample), bool)
    order = np.argsort(outputs.atypicality, kind="stable")
    cmc = results["cmc"][:_MAX_CMC_RANK]
    rejected_fractions = [1 - row["coverage"] for row in results["coverage"]]
    rejection_lines = {
        title: (rejected_fractions, [row[key] for row in results["coverage"]])
        for key, title in (("rank1", "rank-1"), ("map", "mAP"))
    }
    values = {
        "cmc": LineChart({"": (range(1, len(cmc) + 1), cmc)}, "rank", "queries matched, %"),
        "rejection": LineChart(
            rejection_lines, "least reliable queries rejected, %", "score of the rest, %"
        ),
        "degradation": _make_degradation_charts(model, scored, options.seed),
        "searches": make_example_searches(model, scored, outputs.embeddings, "fog", options.seed),
        "map": EmbeddingPlot(outputs.embeddings[sample], table.label[sample], is_error),
        "least_uncertain": make_cards(order[:CARDS_PER_ROW]),
        "most_uncertain": make_cards(order[::-1][:CARDS_PER_ROW]),
    }
    return ReportContent("reid.html", values, _CURVES)


def _make_degradation_charts(model: Model, dataset: Dataset, seed: int) -> dict[str, LineChart]:
    """Plots the mean of each available uncertainty signal against degradation strength."""
    images = list(dataset.images[np.argsort(dataset.table.digest)[:_DEGRADED_IMAGE_COUNT]])
    rng = np.random.default_rng(seed)
    clean = model.embed_preprocessed(images)
    levels_by_kind = {kind: [clean] for kind in PAPER_DEGRADATIONS}
    for kind, degradation in PAPER_DEGRADATIONS.items():
        stride = math.ceil(len(degradation.strengths) / _MAX_STRENGTH_LEVELS)
        for strength in reversed(degradation.strengths[::-stride]):
            inputs = [corruptions.degrade(x, kind, strength, rng, model.normalize) for x in images]
            levels_by_kind[kind].append(model.embed_preprocessed(inputs))
    charts = {}
    for signal, title in _SIGNAL_TITLES.items():
        if not np.isnan(getattr(clean, signal)).any():
            lines = {
                kind: (range(len(levels)), [getattr(level, signal).mean() for level in levels])
                for kind, levels in levels_by_kind.items()
            }
            charts[title] = LineChart(
                lines, "strength, from clean to the benchmark's worst", "mean"
            )
    return charts
