"""Synthetic label noise, for measuring a method's robustness."""

import numpy as np

from phantom_jax.data.table import TRAIN, VALIDATION, Table
from phantom_jax.ops.folds import hash_to_uniform


def flip_labels(
    table: Table, targets: np.ndarray, num_classes: int, noise_rate: float, seed: int
) -> np.ndarray:
    """Applies symmetric label noise to the training split and to the validation split.

    Args:
        table: `n` images with splits. Their digests select the rows and the new classes.
        targets: Class indices, shape `[n]`. Rows with -1 are left unchanged.
        num_classes: Number of classes, at least 2.
        noise_rate: The exact fraction of each split to assign to another class.
        seed: Random seed.

    Returns:
        Noisy class indices, shape `[n]`.
    """
    noisy_targets = targets.copy()
    for split in (TRAIN, VALIDATION) if noise_rate else ():
        indices = np.flatnonzero((table.split == split) & (targets >= 0))
        order = np.argsort(hash_to_uniform(table.digest[indices], seed, "flip"), kind="stable")
        indices = indices[order[: round(noise_rate * len(indices))]]
        offsets = hash_to_uniform(table.digest[indices], seed, "new label") * (num_classes - 1)
        noisy_targets[indices] = (targets[indices] + 1 + offsets.astype(int)) % num_classes
    return noisy_targets
