"""Orbax checkpoints of the training state. They hold host arrays, so any device count resumes."""

import contextlib
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self, TypeVar

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from phantom_jax.core.errors import UserError
from phantom_jax.core.logging import log_info
from phantom_jax.storage import schema

State = TypeVar("State")

# Only one process saves, so Orbax must not wait for the others.
_SINGLE_PROCESS = ocp.options.MultiprocessingOptions(active_processes={0})


class _LiteralPath(type(epath.Path())):  # type: ignore[misc]
    """An `epath.Path` whose `glob` treats only its argument as a pattern.

    The base class also expands `[`, `*` and `?` in the directory itself. Orbax then finds none of
    the files that it has just written, and commits a checkpoint without an index.
    """

    def glob(self, pattern: str) -> Iterator[Self]:
        return map(type(self), Path(self).glob(pattern))


class CheckpointStore:
    """Keeps the two latest states, as arrays by stored key. Saving is asynchronous."""

    def __init__(self, directory: Path) -> None:
        # TensorStore accepts only UTF-8, and Orbax splits a POSIX name at a backslash.
        if re.search(r"[\\\ud800-\udfff]", directory.as_posix()):
            raise UserError(
                f"Checkpoints need directory names in UTF-8 without backslashes, got {directory}. "
                "Rename the directory or choose another --workdir."
            )
        self.directory = directory
        directory.mkdir(exist_ok=True)
        options = ocp.CheckpointManagerOptions(
            max_to_keep=2, create=False, multiprocessing_options=_SINGLE_PROCESS
        )
        handler = ocp.StandardCheckpointHandler(multiprocessing_options=_SINGLE_PROCESS)
        self._manager = ocp.CheckpointManager(
            _LiteralPath(directory), options=options, item_handlers=handler
        )

    def save(self, step: int, state: Any) -> None:
        """Starts writing `state`, a `TrainState` on the host."""
        with self._translate_write_errors():
            self._manager.save(step, args=ocp.args.StandardSave(_flatten_state(state)), force=True)

    def close(self) -> None:
        """Waits for the last save."""
        with self._translate_write_errors():
            self._manager.close()

    def restore_latest(self) -> dict[str, np.ndarray]:
        """Returns the arrays of the latest readable checkpoint; empty if none was saved."""
        steps = sorted(self._manager.all_steps(), reverse=True)
        for step in steps:
            # Orbax and TensorStore have no error type for damage.
            with contextlib.suppress(Exception):
                return self._manager.restore(step, args=ocp.args.StandardRestore())
        if steps:
            raise UserError(
                f"No checkpoint in {self.directory} can be read. "
                "Remove that directory to restart training."
            )
        return {}

    def resume(self, template: State) -> State | None:
        """Restores the latest readable checkpoint, and deletes the damaged ones after it.

        Args:
            template: A state with the expected pytree structure and shapes.

        Returns:
            The restored state, or None if no checkpoint was saved.
        """
        for partial_directory in self.directory.glob("*.orbax-checkpoint-tmp*"):
            shutil.rmtree(partial_directory)
        if not (arrays := self.restore_latest()):
            return None
        expected = _flatten_state(template)
        if jax.tree.map(np.shape, arrays) != jax.tree.map(np.shape, expected):
            raise UserError(
                f"The checkpoints in {self.directory} do not match this run's keys and shapes. "
                "Remove that directory to restart training."
            )
        step = int(arrays["step"])
        for damaged in [saved for saved in self._manager.all_steps() if saved > step]:
            log_info(f"The checkpoint of step {damaged:,} is damaged. Restoring step {step:,}.")
            self._manager.delete(damaged)
        return jax.tree.unflatten(jax.tree.structure(template), [arrays[key] for key in expected])

    @contextlib.contextmanager
    def _translate_write_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore raises a very long ValueError.
            raise UserError(
                f"A checkpoint could not be written to {self.directory}. Is the disk full? Earlier "
                "checkpoints are kept: free disk space, and repeat the command to resume."
            ) from error


def _flatten_state(state: Any) -> dict[str, Any]:
    return {_get_stored_key(path): leaf for path, leaf in jax.tree.leaves_with_path(state)}


def _get_stored_key(path: jax.tree_util.KeyPath) -> str:
    """Returns the checkpoint key of a leaf, such as `labels:current`."""
    parts = [jax.tree_util.keystr((entry,), simple=True) for entry in path]
    parts[0] = schema.TRAIN_STATE.get(parts[0], parts[0])
    if parts[0] == "labels":
        parts[1] = schema.LABEL_STATISTICS[parts[1]]
    return ":".join(parts)
