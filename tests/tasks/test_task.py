"""The choices that differ between tasks, without training."""

import numpy as np
import pytest

from phantom_jax.config.options import Options
from phantom_jax.core.errors import UserError
from phantom_jax.tasks import fine_tuning
from phantom_jax.tasks.registry import get_task


@pytest.mark.parametrize(
    ("task", "tuning", "method", "backbone", "expected"),
    [
        ("classification", "frozen", "ce", "dinov2_small", "probe"),
        ("classification", "frozen", "phantom", "dinov2_small", "pool"),
        ("classification", "full", "ce", "dinov2_small", "linear"),
        ("classification", "full", "ce", "resnet18", "pool"),
        ("classification", "full", "ce", "convnet", "flatten"),
        ("reid", "auto", "ce", "dinov2_small", "whitened"),
        ("reid", "frozen", "ual", "dinov2_small", "neck"),
        ("reid", "full", "ce", "resnet18", "neck"),
    ],
)
def test_auto_head_depends_on_task_tuning_and_method(task, tuning, method, backbone, expected):
    values = {"model.tuning": tuning, "method": method, "model.backbone": backbone}
    assert get_task(task).select_head(Options.from_flat_dict(values)) == expected


def test_only_upright_reid_images_are_mirrored_by_default():
    assert get_task("reid").get_training_defaults((256, 128)).mirror
    assert not get_task("reid").get_training_defaults((128, 128)).mirror
    assert not get_task("classification").get_training_defaults((256, 128)).mirror


def test_tasks_reject_the_commands_of_the_other_task():
    get_task("classification").check_recalibration()
    get_task("reid").check_rerank()
    with pytest.raises(UserError, match="--rerank is for re-identification"):
        get_task("classification").check_rerank()
    with pytest.raises(UserError, match="calibrate is for classifiers"):
        get_task("reid").check_recalibration()


@pytest.mark.parametrize(("fixed", "broken", "expected"), [(20, 10, True), (17, 13, False)])
def test_fine_tuning_must_win_a_paired_test(fixed, broken, expected):
    frozen = np.repeat([0.0, 1.0, 1.0], [fixed, broken, 200])
    tuned = np.repeat([1.0, 0.0, 1.0], [fixed, broken, 200])
    assert fine_tuning.compare_paired_scores(frozen, tuned, "")[0] == expected
