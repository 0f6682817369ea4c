"""The identity-balanced (P x K) batch sampler."""

import math

import numpy as np

from phantom_jax.ops.folds import group_indices_by_value


class IdentityBatchSampler:
    """Samples batches of distinct identities, each with `images_per_identity` images.

    An identity's probability grows with its image count, so that all images are sampled about
    equally often. Images repeat if an identity has too few, and identities if the data has too few.

    Args:
        indices: The dataset rows to sample from, shape `[n]`.
        identities: The identity of each of those rows, shape `[n]`.
        batch_size: A multiple of `images_per_identity`.
        images_per_identity: The number of consecutive batch entries with one identity.
        seed: With the step, determines a batch.
    """

    def __init__(
        self,
        indices: np.ndarray,
        identities: np.ndarray,
        batch_size: int,
        images_per_identity: int,
        seed: int,
    ) -> None:
        self.steps_per_epoch = math.ceil(len(indices) / batch_size)
        self._members = [indices[group] for group in group_indices_by_value(identities)]
        self._shape = batch_size // images_per_identity, images_per_identity
        self._seed = seed
        weights = np.maximum(list(map(len, self._members)), images_per_identity)
        self._probabilities = weights / weights.sum()

    def __call__(self, step: int) -> np.ndarray:
        rng = np.random.default_rng([self._seed, step])
        identity_count, image_count = self._shape
        total = len(self._members)
        ids = rng.choice(total, min(identity_count, total), replace=False, p=self._probabilities)
        groups = [self._members[index] for index in np.resize(ids, identity_count)]
        return np.concatenate([np.resize(rng.permutation(group), image_count) for group in groups])
