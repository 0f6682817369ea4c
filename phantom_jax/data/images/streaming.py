"""Streams image files without caching them, and skips the unreadable ones."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from phantom_jax.core.errors import UserError
from phantom_jax.core.logging import progress_bar
from phantom_jax.data.images.image_files import UnreadableImageError
from phantom_jax.data.images.preprocessing import Preprocessing, parallel_map
from phantom_jax.data.table import Table


def get_query_set_keys(queries: Table) -> np.ndarray:
    """Returns each image's query set, shape `[n]`: its group if any has one, else its directory."""
    if any(queries.group):
        return np.where(queries.group == "", queries.path, queries.group)
    return np.array([str(Path(path).parent) for path in queries.path], object)


class ImageStream:
    """Iterates over the preprocessed pixels of the readable files among `paths`.

    Attributes:
        errors: After iteration, each file's error message or "", shape `[len(paths)]`.
    """

    def __init__(self, paths: Sequence[str] | np.ndarray, preprocessing: Preprocessing) -> None:
        self.paths, self.preprocessing = paths, preprocessing
        self.errors = np.full(len(paths), "", object)

    def __iter__(self) -> Iterator[np.ndarray]:
        with progress_bar("Reading", len(self.paths)) as update_progress:
            for pixels in self.iterate_without_progress():
                update_progress()
                yield pixels

    def iterate_without_progress(self) -> Iterator[np.ndarray]:
        results = parallel_map(self._read_image, range(len(self.paths)))
        return (pixels for pixels in results if pixels is not None)

    def get_readable_mask(self) -> np.ndarray:
        """Returns which files were read, shape `[len(paths)]`. Raises `UserError` if none was."""
        if all(self.errors):
            raise UserError(f"No image could be read. {self.paths[0]} is {self.errors[0]}.")
        return self.errors == ""

    def _read_image(self, index: int) -> np.ndarray | None:
        try:
            return self.preprocessing.read(self.paths[index])
        except UnreadableImageError as error:
            self.errors[index] = f"unreadable: {error}"
            return None
