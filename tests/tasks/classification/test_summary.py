"""The text of a classifier's summary, and its next step."""

import numpy as np
import pytest

from phantom_jax.storage.run_directory import RunDirectory
from phantom_jax.tasks.classification.summary import (
    choose_next_step,
    describe_class_limits,
    describe_error_target,
    describe_failing_classes,
)
from phantom_jax.tasks.intervals import score_rate

CALIBRATION = {
    "settings": {"abstain.target_error": 0.05, "abstain.budget": 0.0},
    "target_met": True,
}
RESULTS = {"images": 500, "accuracy": 0.9, "guarantee": "estimated", "calibration": CALIBRATION}


def test_next_step_prefers_a_limiting_class_to_flagged_labels(tmp_path):
    run_directory = RunDirectory(tmp_path)
    flagged = RESULTS | {"flagged_labels": 3}
    assert "phantom-jax predict" in choose_next_step(RESULTS, run_directory).command
    assert "phantom-jax review" in choose_next_step(flagged, run_directory).command
    option = {"budget": 0.2, "error": 0.01, "worst_label": "crack", "worst_class_error": 0.6}
    calibration = CALIBRATION | {
        "class_limits": [{"label": "crack", "support": 15}],
        "budget_alternative": option,
    }
    step = choose_next_step(flagged | {"calibration": calibration}, run_directory)
    assert step.action.startswith("add examples of crack")
    text = describe_class_limits(calibration)
    assert "crack (15 now)" in text and "budget=0.2 would answer 80%" in text


@pytest.mark.parametrize(
    ("error_count", "label_noise", "expected"),
    [(10, 0, "not certified"), (30, 0, "sampling error"), (60, 0, "missed"), (60, 0.1, "labels")],
)
def test_error_target_text_agrees_with_the_measured_error(error_count, label_noise, expected):
    measured = score_rate("answered_error", np.arange(500) < error_count, np.arange(500))
    results = RESULTS | measured | {"estimated_label_noise": label_noise}
    assert expected in describe_error_target(results)


def test_only_significantly_low_recall_is_reported_as_failing():
    recalls = {"ship": (3000, 1.0), "truck": (91, 7 / 91), "raft": (1, 0.0), "none": (0, None)}
    classes = {name: {"images": count, "recall": x} for name, (count, x) in recalls.items()}
    text = describe_failing_classes({"accuracy": 0.97, "classes": classes})
    assert text == "the model does far worse on truck (8% of 91 right) than overall"
