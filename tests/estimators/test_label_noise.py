import numpy as np
import pytest

from phantom_jax.estimators.label_noise import fit_label_noise


def test_noise_rate_is_recovered_when_all_predictions_have_similar_margins():
    true_labels = np.arange(135) % 3
    logits = np.diag([2.2, 2.6, 2.8])[true_labels]
    labels = true_labels.copy()
    labels[:27] = (labels[:27] + 1 + np.arange(27) % 2) % 3
    assert fit_label_noise(logits, labels).rate == pytest.approx(0.2, abs=0.02)
