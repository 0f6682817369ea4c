"""Predictions as CSV columns."""

import numpy as np

from phantom_jax.estimators.calibration import Calibration, RawOutputs
from phantom_jax.inference.prediction_columns import PredictionColumns


def test_large_prediction_set_is_truncated_with_a_count():
    logits = np.arange(150.0)[None]
    nans = np.full(1, np.nan)
    classes = list(map(str, range(150)))
    raw_outputs = RawOutputs(logits, nans, nans, nans, nans)
    predictions = Calibration().make_predictions(raw_outputs, classes)
    [cell] = PredictionColumns.from_predictions(predictions, classes).prediction_set
    assert cell.split("|") == [*classes[:49:-1], "+50 more"]
