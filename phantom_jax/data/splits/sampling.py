"""Batch samplers. A batch is a function of the seed and the step alone."""

import functools
import math
from typing import Protocol

import numpy as np


class BatchSampler(Protocol):
    """Maps a training step to the dataset indices of its batch, of shape `[batch_size]`."""

    steps_per_epoch: int

    def __call__(self, step: int) -> np.ndarray: ...


class RandomBatchSampler:
    """Shuffles `indices` in every epoch, and pads the last batch by wrapping around."""

    def __init__(self, indices: np.ndarray, batch_size: int, seed: int) -> None:
        self.indices, self.batch_size, self.seed = indices, batch_size, seed
        self.steps_per_epoch = math.ceil(len(indices) / batch_size)
        self._get_batches = functools.lru_cache(maxsize=1)(self._make_batches)

    def __call__(self, step: int) -> np.ndarray:
        epoch, batch_index = divmod(step, self.steps_per_epoch)
        return self._get_batches(epoch)[batch_index]

    def _make_batches(self, epoch: int) -> np.ndarray:
        order = np.random.default_rng([self.seed, epoch]).permutation(self.indices)
        return np.resize(order, (self.steps_per_epoch, self.batch_size))
