"""A frozen run's cross-validated outputs on its training images, which `calibrate` reuses."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from phantom_jax.core.files import atomic_write
from phantom_jax.storage import schema


class OutOfFoldOutputs(NamedTuple):
    """Outputs of classifiers that were fitted without each row's label.

    Attributes:
        rows: Indices into the dataset, shape `[n]`.
        logits: Shape `[n, classes]`.
        familiarity: Shape `[n]`.
    """

    rows: np.ndarray
    logits: np.ndarray
    familiarity: np.ndarray


def write_out_of_fold(outputs: OutOfFoldOutputs, digests: np.ndarray, path: Path) -> None:
    """Writes `outputs`, keyed by content. `digests` has one entry per row of the dataset."""
    arrays = schema.to_stored(outputs, schema.OUT_OF_FOLD)
    with atomic_write(path) as temporary_path:
        np.savez(temporary_path, digest=digests[outputs.rows].astype(str), **arrays)


def read_out_of_fold(path: Path, digests: np.ndarray) -> OutOfFoldOutputs | None:
    """Reads one row per stored image that is in `digests`. Returns None if there is no file."""
    if not path.exists():
        return None
    with np.load(path) as stored:
        _, rows, indices = np.intersect1d(
            digests.astype(str), stored["digest"], return_indices=True
        )
        arrays = {field: stored[key][indices] for field, key in schema.OUT_OF_FOLD.items()}
        return OutOfFoldOutputs(rows, **arrays)
