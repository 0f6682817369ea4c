"""Multi-process training through `jax.distributed`.

All processes run the same steps. Only process 0, the leader, reads and writes the run directory.
"""

import atexit
import contextlib
import hashlib
import json
import os
import re
import socket
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from phantom_jax.core.errors import TrainingInterrupted, UserError
from phantom_jax.training.devices import Tree

_SHUTDOWN_TIMEOUT_SECONDS = 24 * 3600  # Workers wait at exit while the leader evaluates the model.


@contextlib.contextmanager
def initialize_distributed(
    coordinator: str, process_count: int, process_index: int
) -> Iterator[None]:
    """Connects to the other processes, if any. Must be entered before any device is used.

    Args:
        coordinator: `HOST:PORT` of the leader, or "" for a single process.
        process_count: Total number of processes.
        process_index: Index of this process, in [0, `process_count`).

    Raises:
        UserError: The arguments are inconsistent, or the connection to a process is lost.
    """
    if (coordinator, process_count, process_index) == ("", 1, 0):
        yield
        return
    if not re.fullmatch(r".+:\d+", coordinator) or not 0 <= process_index < process_count:
        raise UserError(
            "Multi-host training requires --coordinator=HOST:PORT and 0 <= --process < "
            f"--processes, got {coordinator!r}, {process_index} and {process_count}."
        )
    jax.config.update("jax_enable_preemption_service", False)  # It would intercept SIGTERM.
    jax.distributed.initialize(
        coordinator,
        process_count,
        process_index,
        cluster_detection_method="deactivate",
        coordinator_bind_address=_get_bind_address(coordinator),
        shutdown_timeout_seconds=_SHUTDOWN_TIMEOUT_SECONDS,
    )
    try:
        all_reduce_max(0)  # Sets up the collectives while all processes are known to be alive.
        yield
    except TrainingInterrupted:  # All processes have stopped at the same step.
        raise
    except (Exception, KeyboardInterrupt) as error:
        atexit.register(os._exit, 1)  # JAX's shutdown barrier would deadlock.
        if re.search("Gloo|NCCL", str(error)):  # JAX has no exception type for these.
            raise UserError(
                f"The connection to another process was lost ({str(error).splitlines()[0]}). "
                "Restart all processes to resume."
            ) from error
        raise


def _get_bind_address(coordinator: str) -> str:
    """Returns the coordinator's address; JAX would bind to all interfaces by default.

    Ubuntu resolves a host's own name to 127.0.1.1, which other hosts cannot reach. In that case
    the result is the wildcard address.
    """
    host, _, port = coordinator.rpartition(":")
    with contextlib.suppress(OSError):
        if socket.gethostbyname(host) == "127.0.1.1" != host:
            return f"[::]:{port}"
    return coordinator


def is_leader() -> bool:
    return jax.process_index() == 0


def is_multi_process() -> bool:
    return jax.process_count() > 1


def get_local_shard(indices: np.ndarray) -> np.ndarray:
    """Returns this process's contiguous slice of a global batch's sample `indices`."""
    return np.split(indices, jax.process_count())[jax.process_index()]


def broadcast_from_leader(tree: Tree) -> Tree:
    """Returns the leader's `tree`. Other processes pass placeholders of the same shapes."""
    return multihost_utils.broadcast_one_to_all(tree) if is_multi_process() else tree


def broadcast_json(values: dict[str, Any]) -> dict[str, Any]:
    """Returns the leader's `values`, which must be JSON-serializable."""
    if not is_multi_process():
        return values
    encoded = json.dumps(values).encode()
    padded = np.frombuffer(encoded.ljust(all_reduce_max(len(encoded))), np.uint8)
    return json.loads(np.asarray(broadcast_from_leader(padded), np.uint8).tobytes())


def all_reduce_max(value: int) -> int:
    """Returns the maximum of `value` over all processes."""
    if not is_multi_process():
        return value
    return int(multihost_utils.process_allgather(np.int32(value)).max())


def check_equal_across_processes(name: str, *columns: Iterable[object]) -> None:
    """Raises a `UserError` about `name` in every process unless all pass equal `columns`."""
    if not is_multi_process():
        return
    digest = hashlib.sha256(ascii([list(map(str, column)) for column in columns]).encode())
    words = np.frombuffer(digest.digest(), np.int32)
    if all_reduce_max((broadcast_from_leader(words) != words).any()):
        raise UserError(f"The {name} differ between processes. Start all with the same {name}.")
