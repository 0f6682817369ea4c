"""Checkpoints and logs with special characters in paths, and on a full disk."""

import contextlib
import re

import numpy as np
import pytest

from phantom_jax.core.errors import DiskFullError, UserError
from phantom_jax.storage.checkpoints import CheckpointStore
from phantom_jax.storage.training_log import open_log
from tests.core.helpers import limit_file_size


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a[1]", "a*", "a**b", "a?b", "a#b", "a%20b", "{a} é|b"])
def test_checkpoint_round_trips_in_directory_with_special_characters(name, tmp_path):
    directory = tmp_path / name / "checkpoints"
    directory.parent.mkdir()
    with contextlib.closing(CheckpointStore(directory)) as checkpoints:
        for step in (1, 2, 3):
            state = {"step": np.array(step), "kernel": np.arange(6.0) * step}
            checkpoints.save(step, state)
    with contextlib.closing(CheckpointStore(directory)) as checkpoints:
        np.testing.assert_equal(checkpoints.resume(state), state)
    assert sorted(path.name for path in directory.iterdir()) == ["2", "3"]
    assert [path.name for path in tmp_path.iterdir()] == [name]


@pytest.mark.parametrize("name", ["a\\b", "caf\udce9"])
def test_checkpoint_directory_that_orbax_cannot_address_is_rejected(name, tmp_path):
    with pytest.raises(UserError, match="choose another --workdir"):
        CheckpointStore(tmp_path / name)


@pytest.mark.slow
def test_full_disk_error_names_log_directory(tmp_path):
    with (
        pytest.raises(DiskFullError, match=re.escape(f"write {tmp_path}:")),
        limit_file_size(300),
        open_log(tmp_path, 0) as log,
    ):
        for step in range(100):
            log(step, {"loss": 1.0})
