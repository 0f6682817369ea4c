"""Relates the files of the inputs to the rows of the pool, where equal files share a row."""

import collections
import os
from collections.abc import Container, Iterable

import numpy as np

from phantom_jax.core.errors import UserError
from phantom_jax.core.files import to_absolute_path
from phantom_jax.data.images.digests import compute_digests
from phantom_jax.data.table import Table
from phantom_jax.pipeline.labeling.inputs import LabelingInputs
from phantom_jax.pipeline.labeling.pool import ImagePool

_MAX_PREDICTIONS_PER_CLASS, _MAX_PREDICTIONS = 20, 1000


class InputRows:
    """What `inputs` says about each row of `pool`, which was created from `files`.

    Attributes:
        reasons: Why `predict` abstained on each row or "", shape `[rows]`.
        is_population: Which rows are inputs and not from the earlier run; all rows if none is.
        predictions: A few accepted predictions of each class by row, unless their run is an input.
    """

    def __init__(self, inputs: LabelingInputs, files: Table, pool: ImagePool) -> None:
        self._pool = pool
        rows = (pool.row_by_digest.get(digest, -1) for digest in files.digest)
        self._row_by_path = dict(zip(files.path, rows, strict=True))
        self.reasons = np.full(len(pool.table), "", object)
        for path, reason in inputs.reasons.items():
            if (row := self._row_by_path[path]) >= 0:
                self.reasons[row] = reason
        new_rows = [self._row_by_path[x] for x in set(inputs.table.path) - inputs.parent_paths]
        is_new = np.isin(np.arange(len(pool.table)), new_rows)
        self.is_population = is_new | ~is_new.any()
        self.predictions = {} if inputs.parent else self._sample_predictions(inputs.predictions)

    def find_rows(self, paths: Iterable[str | os.PathLike[str]]) -> np.ndarray:
        """Returns the pool's row for each path. A path that is not listed matches by content."""
        rows = []
        for path in paths:
            if not isinstance(path, str | os.PathLike):
                raise UserError(f"Expected the path of an image, got {path!r}.")
            absolute_path = str(to_absolute_path(path))
            if (row := self._row_by_path.get(absolute_path)) is None:
                row = self._pool.row_by_digest.get(compute_digests([absolute_path])[0], -1)
            if row < 0 or self._pool.is_unreadable[row]:
                raise UserError(f"{path} is not one of the readable images. Use one of `paths`.")
            rows.append(row)
        return np.array(rows, int)

    def get_encoding_order(self, labeled_digests: Container[str]) -> np.ndarray:
        """Interleaves the labeled, the abstained and the other rows, each in random order."""
        is_labeled = np.array([digest in labeled_digests for digest in self._pool.table.digest])
        kinds = np.where(is_labeled, 0, np.where(self.reasons != "", 1, 2))
        ranks = np.choose(kinds, [np.cumsum(kinds == kind) for kind in range(3)])
        return np.argsort(ranks, kind="stable")

    def _sample_predictions(self, predictions: dict[str, str]) -> dict[int, str]:
        rows_by_name = collections.defaultdict(list)
        for path, name in predictions.items():
            if (row := self._row_by_path[path]) >= 0:
                rows_by_name[name].append(row)
        limit = min(_MAX_PREDICTIONS_PER_CLASS, _MAX_PREDICTIONS // max(len(rows_by_name), 1))
        return {row: name for name, rows in rows_by_name.items() for row in sorted(rows)[:limit]}
