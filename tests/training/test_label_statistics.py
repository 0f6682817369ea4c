import jax
import numpy as np
import pytest

from phantom_jax.training.label_statistics import LabelStatistics


def test_correction_relabels_outliers_after_warmup_and_skips_an_unlearned_class():
    labels, indices = np.array([0, 0, 0, 0, 2, 2]), np.arange(6)
    confident, ambiguous, flipped = [0.9, 0.09, 0.01], [0.2, 0.79, 0.01], [0.02, 0.97, 0.01]
    logits = np.log([confident, confident, ambiguous, flipped, confident, confident])
    statistics = LabelStatistics.from_targets(labels, num_classes=3)
    update = jax.jit(LabelStatistics.update)
    for _ in range(20):
        statistics = update(statistics, indices, labels, logits)
    assert statistics.correct_targets(indices, labels, 0.1).tolist() == labels.tolist()
    assert statistics.correct_targets(indices, labels, 0.5).tolist() == [0, 0, 0, 1, 2, 2]
    expected = [0.9, 0.9, 0.2, 0.02, 0.01, 0.01]
    assert statistics.compute_mean_self_confidence() == pytest.approx(expected, rel=1e-4)
    statistics = update(statistics, indices, labels, np.log([confident] * 6))
    assert statistics.correct_targets(indices, labels, 0.5).tolist() == labels.tolist()
