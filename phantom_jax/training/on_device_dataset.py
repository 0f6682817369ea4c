"""Runs several steps per dispatch, on a dataset that is held in device memory.

The result is independent of how the steps are divided into dispatches, so neither logging nor
resuming changes it.
"""

import functools
from collections.abc import Callable

import jax
from jax import lax
from jaxtyping import Array, Int, Shaped

from phantom_jax.training import devices
from phantom_jax.training.step import Batch, Metrics, TrainState, TrainStep

MAX_STEPS_PER_DISPATCH = 20


def make_multi_step_function(train_step: TrainStep) -> Callable[..., tuple[TrainState, Metrics]]:
    """Maps `run_steps` over the devices. The result takes the arguments after `train_step`."""
    run = functools.partial(run_steps, train_step)
    return jax.pmap(run, devices.AXIS_NAME, in_axes=(0, 0, 0, 0, None, None), donate_argnums=0)


def run_steps(
    train_step: TrainStep,
    state: TrainState,
    inputs: Shaped[Array, "samples ..."],
    targets: Int[Array, " samples"],
    batch_indices: Int[Array, "max_steps shard"],
    step_count: Array,
    seed: Array,
) -> tuple[TrainState, Metrics]:
    """Applies `train_step` repeatedly on one device.

    Args:
        train_step: The update to apply.
        state: State before the first step.
        inputs: Images or frozen features of the whole dataset.
        targets: Class indices of the whole dataset.
        batch_indices: Dataset indices of this device's shard of each batch.
        step_count: Number of rows of `batch_indices` to train on; the others are padding.
        seed: The run's seed, a uint32 scalar.

    Returns:
        The state after the last step, and the metrics of that step.
    """

    @jax.jit  # So that `eval_shape` and the loop share one trace.
    def run_step(index: Array, state: TrainState) -> tuple[TrainState, Metrics]:
        indices = batch_indices[index]
        return train_step(state, Batch(inputs[indices], targets[indices], indices), seed)

    metrics = jax.tree.map(jax.numpy.zeros_like, jax.eval_shape(run_step, step_count, state)[1])
    start = 0 * step_count  # Has the abstract type of `step_count`, for the shared trace.
    return lax.fori_loop(start, step_count, lambda i, x: run_step(i, x[0]), (state, metrics))
