"""The estimated threshold under label noise, for a model that makes confident errors."""

import numpy as np

from phantom_jax.estimators import abstention
from phantom_jax.estimators.temperature import fit_temperature, softmax

NUM_CLASSES, TARGET_ERROR = 5, 0.05


def flip_labels(labels, rate, rng):
    offsets = rng.integers(1, NUM_CLASSES, len(labels)) * (rng.random(len(labels)) < rate)
    return (labels + offsets) % NUM_CLASSES


def test_widened_margins_hold_the_target_when_confident_errors_resemble_label_noise():
    rng = np.random.default_rng(0)
    logits = 5 * rng.normal(size=(20_000, NUM_CLASSES))
    # The logits are calibrated, except for 1.2% of errors that no confidence reveals.
    true_labels = flip_labels((logits + rng.gumbel(size=logits.shape)).argmax(1), 0.012, rng)
    uncertainty, is_error = 1 - softmax(logits).max(1), logits.argmax(1) != true_labels
    error_rates = []
    for rows in rng.permutation(len(logits)).reshape(8, -1):
        labels = flip_labels(true_labels[rows], 0.1, rng)
        temperature, noise_rate = fit_temperature(logits[rows], labels, True)
        probabilities = softmax(logits[rows] / temperature)
        sample = abstention.CalibrationSample(
            uncertainty[rows],
            probabilities.max(1),
            probabilities[np.arange(len(rows)), labels],
            probabilities.argmax(1) == labels,
        )
        thresholds = abstention.estimate_thresholds(sample, noise_rate, NUM_CLASSES)
        for candidates in (thresholds, abstention.widen_margins(thresholds, noise_rate)):
            selected = abstention.select_threshold_for_target(candidates, TARGET_ERROR)
            error_rates.append(is_error[uncertainty <= selected.max_uncertainty].mean())
    plain_error, widened_error = np.reshape(error_rates, (-1, 2)).mean(0)
    assert 0.75 * TARGET_ERROR < widened_error < TARGET_ERROR < plain_error
    assert abstention.widen_margins(thresholds, 0.0) == thresholds
