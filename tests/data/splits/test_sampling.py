import numpy as np
import pytest

from phantom_jax.data.splits.sampling import RandomBatchSampler


@pytest.mark.parametrize("image_count", [3, 16, 21])
def test_each_epoch_covers_all_indices_in_a_new_order(image_count):
    sampler = RandomBatchSampler(np.arange(image_count) + 100, batch_size=8, seed=0)
    epochs = np.reshape([sampler(step) for step in range(4 * sampler.steps_per_epoch)], (4, -1))
    assert epochs.shape[1] == 8 * sampler.steps_per_epoch
    assert all(set(epoch) == set(range(100, 100 + image_count)) for epoch in epochs)
    assert len({tuple(epoch) for epoch in epochs}) > 1
