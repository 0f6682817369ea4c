"""The interface through which data loading depends on a task."""

from pathlib import Path
from typing import Any, Protocol

import numpy as np

from phantom_jax.config.options import Options
from phantom_jax.data.splits.sampling import BatchSampler
from phantom_jax.data.table import Table


class DataTask(Protocol):
    """The part of a task that reads, splits and samples data. `tasks.base.Task` implements it."""

    @property
    def name(self) -> str:
        """The value of the `task` option."""

    @property
    def label_noun(self) -> str:
        """The plural noun for labels in messages: "classes" or "identities"."""

    @property
    def has_identity_labels(self) -> bool:
        """Whether a label names an individual, whose images are held out together."""

    @property
    def corrects_before_splitting(self) -> bool:
        """Whether `data.corrections` applies before split assignment instead of after it."""

    def check_listing(self, table: Table, source: Path, /) -> None:
        """Raises `UserError` if the task cannot use the splits that `source` supplies."""

    def get_required_labels(self, table: Table, /) -> set[str]:
        """Returns the labels that must have at least one readable image."""

    def select_classes(self, table: Table, /) -> list[str]:
        """Returns the sorted labels that the model is trained to distinguish."""

    def complete_splits(
        self, table: Table, seed: int, validation_fraction: Any, test_fraction: Any, /
    ) -> Table:
        """Assigns the splits that `table` lacks. A fraction is a float or "auto"."""

    def prepare_test(self, table: Table, seed: int, /) -> Table:
        """Returns `table` with its test rows in the splits that scoring expects."""

    def make_sampler(
        self, options: Options, indices: np.ndarray, targets: np.ndarray, /
    ) -> BatchSampler:
        """Returns a sampler over the training `indices`, whose class indices are `targets`."""

    def get_model_classes(self, classes: list[str], /) -> list[str]:
        """Returns the class names that a saved model predicts, given the training `classes`."""
