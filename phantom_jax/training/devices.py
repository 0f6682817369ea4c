"""Replication and sharding across local devices, and checks that a batch suits them."""

import math
from typing import TypeVar

import jax
import numpy as np
from flax import jax_utils

from phantom_jax.core.errors import UserError
from phantom_jax.core.process import get_physical_memory
from phantom_jax.ops.backend import get_backend_policy

AXIS_NAME = "devices"
_MIN_BYTES_PER_PIXEL = 400  # Memory use of a training step with the smallest backbone.

Tree = TypeVar("Tree")


def check_batch_size(batch_size: int) -> None:
    """Raises a `UserError` unless `batch_size` is divisible by the global device count."""
    device_count = jax.device_count()
    if batch_size % device_count:
        nearest = max(1, round(batch_size / device_count)) * device_count
        raise UserError(
            f"train.batch_size={batch_size} is not divisible by the device count, {device_count}. "
            f"The nearest valid value is {nearest}."
        )


def check_memory(batch_size: int, image_size: tuple[int, int]) -> None:
    """Rejects a batch that exceeds RAM, since the out-of-memory killer would give no message."""
    if (memory_bytes := get_physical_memory()) is None:
        return  # Windows does not overcommit: the allocation raises an error instead.
    required_bytes = batch_size * _MIN_BYTES_PER_PIXEL * math.prod(image_size)
    if get_backend_policy().is_cpu and required_bytes > memory_bytes * jax.process_count():
        raise UserError(
            f"train.batch_size={batch_size} does not fit into {memory_bytes / 2**30:.0f} GB of "
            f"memory at data.image_size={image_size}. Set train.batch_size to 64 or less, or "
            "reduce data.image_size."
        )


def replicate(tree: Tree) -> Tree:
    """Copies `tree` to every local device, adding a leading device axis.

    The sharding uses `AXIS_NAME`, or the step would be recompiled for its own outputs.
    """
    return jax_utils.replicate(tree, jax.local_devices(), AXIS_NAME)


def to_host(tree: Tree) -> Tree:
    """Returns a NumPy copy of one replica, which stays valid after the buffers are donated."""
    return jax.tree.map(lambda x: np.array(x.addressable_data(0)).reshape(x.shape[1:]), tree)


def shard(batch: Tree) -> Tree:
    """Reshapes each array from `[batch, ...]` to `[local devices, shard, ...]`."""
    return jax.tree.map(lambda x: x.reshape(jax.local_device_count(), -1, *x.shape[1:]), batch)


def describe_devices() -> str:
    device_count, kind = jax.device_count(), jax.local_devices()[0].device_kind
    return kind if device_count == 1 else f"{device_count} x {kind}"
