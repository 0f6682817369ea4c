"""The feature store on a full disk."""

import re
from types import SimpleNamespace

import numpy as np
import pytest

from phantom_jax.core.errors import DiskFullError
from phantom_jax.features.store import FeatureStore
from tests.core.helpers import limit_file_size


def test_full_disk_keeps_cached_features(tmp_path, monkeypatch):
    monkeypatch.setenv("PHANTOM_JAX_CACHE", str(tmp_path))
    extractor = SimpleNamespace(
        fingerprint="test", iterate_batches=lambda rows: [{"statistics": rows}]
    )
    features = np.random.default_rng(0).random((2, 50_000), np.float32)
    store = FeatureStore(extractor)
    store.compute(["old"], features[:1], 1)
    with (
        pytest.raises(DiskFullError, match=re.escape(str(store.path))),
        limit_file_size(store.path.stat().st_size),
    ):
        store.compute(["new"], features[1:], 1)
    actual = FeatureStore(extractor).read(np.array(["old"]))["statistics"]
    np.testing.assert_array_equal(actual, features[:1])
