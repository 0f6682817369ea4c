import subprocess
import sys

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from phantom_jax.estimators.logistic import fit_logistic
from tests.helpers import ROOT

ENROLLMENT_SCRIPT = """
import sys
import numpy as np
from phantom_jax.estimators.clustering import cluster_embeddings
from phantom_jax.estimators.open_set_validation import IdentityFeatures
from phantom_jax.tasks.reid.enrollment import enroll_with_whitening

identity_ids = np.arange(32) // 4
features = np.float32(np.eye(8)[identity_ids] + np.random.default_rng(0).normal(0, 0.1, (32, 8)))
images = IdentityFeatures(features, identity_ids, np.ones(32), np.arange(32))
assert np.isfinite(enroll_with_whitening(images, 1).logistic_coefficients).all()
cluster_embeddings(features, np.array([0.3, 0.1, 0.5]))
assert not {"sklearn", "scipy.optimize"} & set(sys.modules)
"""


@pytest.mark.parametrize("separation", [0, 1, 50])
def test_log_odds_match_scikit_learn(separation):
    rng = np.random.default_rng(separation)
    is_positive, weights = rng.random(60) < 0.3, rng.uniform(0.5, 2, 60)
    scores = 0.1 * (rng.normal(size=60) + separation * is_positive)
    standardized = scores[:, None] / scores.std()
    reference = LogisticRegression(C=3, tol=1e-9).fit(standardized, is_positive, weights)
    log_odds = np.polyval(fit_logistic(scores, is_positive, weights), scores)
    np.testing.assert_allclose(log_odds, reference.decision_function(standardized), atol=2e-3)


@pytest.mark.slow
def test_enrollment_and_clustering_do_not_import_slow_libraries():
    subprocess.run([sys.executable, "-c", ENROLLMENT_SCRIPT], cwd=ROOT, check=True)
