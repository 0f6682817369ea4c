import numpy as np
import pytest

from phantom_jax.estimators.typicality import compute_reliability, fit_typicality


def test_reliability_is_full_in_distribution_and_low_for_a_broken_correlation():
    rng = np.random.default_rng(0)
    statistics = rng.standard_normal((3000, 1)) + 0.1 * rng.standard_normal((3000, 6))
    statistics[:, 5] = 0
    typicality = fit_typicality(statistics[:1000], statistics[1000:2000])
    reliability = compute_reliability(typicality.compute_atypicality(statistics[2000:]))
    assert np.mean(reliability == 1) == pytest.approx(0.9, abs=0.04)
    outlier = np.array([[1.0, -1, 0, 0, 0, 0]])
    assert 0 < compute_reliability(typicality.compute_atypicality(outlier)) < 0.01
