"""Confidence intervals of scores."""

import numpy as np
import pytest
from scipy import stats

from phantom_jax.metrics.classification import PerImageScores
from phantom_jax.metrics.retrieval import evaluate_retrieval
from phantom_jax.tasks.intervals import bootstrap_intervals, combine_intervals, score_rate
from phantom_jax.tasks.reid.evaluation import summarize_retrieval


@pytest.mark.parametrize("queries_per_identity", [1, 5])
def test_retrieval_interval_counts_identities_not_queries(queries_per_identity):
    identities = np.repeat(np.arange(4), queries_per_identity)
    scores = evaluate_retrieval(np.eye(4)[identities], identities, None, np.eye(4), range(4), None)
    summary = summarize_retrieval(scores)
    expected = list(stats.binomtest(4, 4).proportion_ci())
    for name in ("rank1", "map", "minp"):
        assert summary[name] == 1 and summary[f"{name}_interval"] == pytest.approx(expected)


def test_balanced_accuracy_interval_covers_the_true_value_with_a_rare_class():
    rng = np.random.default_rng(0)
    recalls, supports = (0.95, 0.8, 0.5), (300, 40, 5)
    covered_count = 0
    for _ in range(200):
        rows = [
            score_rate("recall", rng.random(count) < recall, np.arange(count))
            for recall, count in zip(recalls, supports, strict=True)
        ]
        lower, upper = combine_intervals(*zip(*(row.values() for row in rows), strict=True))
        covered_count += lower <= np.mean(recalls) <= upper
    assert covered_count >= stats.binom.ppf(0.001, 200, 0.95)


@pytest.mark.slow
@pytest.mark.parametrize(("count", "repeats"), [(300, 1), (300, 4), (3000, 1)])
def test_bootstrap_interval_matches_the_standard_error_of_independent_images(count, repeats):
    rng = np.random.default_rng(0)
    probabilities, targets = rng.dirichlet([2] * 3, count), rng.integers(0, 3, count)
    clusters = np.repeat(np.arange(count), repeats)
    scores = PerImageScores.from_probabilities(probabilities[clusters], targets[clusters])
    intervals = bootstrap_intervals(scores, 1 - scores.confidence, np.ones(len(clusters)), clusters)
    expected_width = 2 * 1.96 * stats.sem(scores.nll[::repeats])
    # 200 resamples estimate a standard error to 5%.
    assert np.ptp(intervals["nll_interval"]) == pytest.approx(expected_width, rel=0.15)
