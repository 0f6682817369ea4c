import itertools

import numpy as np
import pytest
from sklearn import metrics

from phantom_jax.metrics.classification import PerImageScores, compute_auroc, score_error_ranking


@pytest.mark.parametrize("seed", range(5))
def test_scores_match_scikit_learn_and_direct_formulas(seed):
    rng = np.random.default_rng(seed)
    probabilities, targets = rng.dirichlet([0.5] * 4, 200), rng.integers(0, 4, 200)
    confidence, is_correct = probabilities.max(1), probabilities.argmax(1) == targets
    uncertainty = np.round(1 - confidence, 1)
    scores = PerImageScores.from_probabilities(probabilities, targets).aggregate()
    scores |= score_error_ranking(uncertainty, ~is_correct)
    bins = [(confidence > i / 15) & (confidence <= (i + 1) / 15) for i in range(15)]
    ece = sum(b.mean() * abs(confidence[b].mean() - is_correct[b].mean()) for b in bins if b.any())
    assert scores["ece"] == pytest.approx(ece)
    assert scores["accuracy"] == pytest.approx(is_correct.mean())
    assert scores["nll"] == pytest.approx(metrics.log_loss(targets, probabilities))
    assert scores["error_auroc"] == pytest.approx(metrics.roc_auc_score(~is_correct, uncertainty))
    assert scores["brier"] == pytest.approx(metrics.brier_score_loss(targets, probabilities))
    accuracy = score_error_ranking(-confidence, ~is_correct)["accuracy_rejecting"]["30%"]
    assert accuracy == pytest.approx(is_correct[confidence.argsort()[60:]].mean())


def test_aurc_averages_over_the_orders_of_ties():
    uncertainty, is_error = np.array([0.1, 0.1, 0.5, 0.5, 0.5]), np.array([1, 0, 0, 1, 1], bool)
    orders = [list(o) for o in itertools.permutations(range(5)) if set(o[:2]) == {0, 1}]
    expected = np.mean([is_error[order].cumsum() / np.arange(1, 6) for order in orders])
    assert score_error_ranking(uncertainty, is_error)["aurc"] == pytest.approx(expected)


def test_auroc_is_undefined_without_errors():
    assert compute_auroc(np.array([0.1, 0.2]), np.array([False, False])) is None


def test_auroc_accepts_infinite_and_absent_scores():
    is_positive = np.array([False, True, False, True])
    assert compute_auroc(np.array([-np.inf, np.inf, 0.5, 0.5]), is_positive) == 0.875
    assert compute_auroc(np.full(4, np.nan), is_positive) == 0.5
