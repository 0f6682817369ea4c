"""The layout of a run directory, and readers and writers of its tables."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from phantom_jax.core.errors import RunMismatchError, UserError
from phantom_jax.core.files import remove_partial_writes, to_absolute_path
from phantom_jax.core.outputs import rewrite_csv
from phantom_jax.data.corrections import (
    CORRECTIONS_FILE,
    DECISIONS_FILE,
    LABEL_ISSUES_FILE,
    make_decision_columns,
)
from phantom_jax.data.dataset import Dataset
from phantom_jax.data.parent_run import get_digests, read_split_columns
from phantom_jax.data.sources.relocation import infer_relocation
from phantom_jax.data.sources.table_readers import TABLE_SUFFIXES, read_columns
from phantom_jax.data.table import TRAIN, Table
from phantom_jax.storage import schema
from phantom_jax.storage.bundle import DESCRIPTION_FILE
from phantom_jax.storage.run_record import RunRecord, read_record

_LOCK_FILE = ".lock"


class RunDirectory:
    """The paths of one run's files. Constructing it does not access the disk."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = to_absolute_path(path)
        self.config = self.path / "config.json"
        self.splits = self.path / "splits.csv"
        self.inputs = self.path / "inputs"
        self.checkpoints = self.path / "checkpoints"
        self.model = self.path / "model"
        self.out_of_fold = self.path / "out_of_fold.npz"
        self.results = self.path / "results.json"
        self.predictions = self.path / "predictions.csv"
        self.label_issues = self.path / LABEL_ISSUES_FILE
        self.corrections = self.path / CORRECTIONS_FILE
        self.decisions = self.path / DECISIONS_FILE
        self.near_duplicates = self.path / "copies.csv"
        self.report = self.path / "report.html"
        self.to_verify = self.path / "to_verify.csv"

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Holds an exclusive lock, which the operating system releases if the process dies."""
        try:
            lock = filelock.FileLock(self.path / _LOCK_FILE, blocking=False).acquire()
        except filelock.Timeout as error:
            raise UserError(
                f"Another process is using {self.path}. Wait for it, or choose another --workdir."
            ) from error
        with lock:
            remove_partial_writes(self.path)
            remove_partial_writes(self.model)
            yield

    def check_is_run_or_empty(self) -> None:
        """Raises `RunMismatchError` unless the directory is empty, a run, or a run's start."""
        is_started = (self.path / _LOCK_FILE).exists()
        initial_names = {self.splits.name, self.inputs.name} if is_started else set()
        names = {path.name for path in self.path.glob("[!.]*")}
        if names - initial_names and not self.config.exists():
            raise RunMismatchError(f"{self.path} has other files in it. Choose a new --workdir.")

    def has_checkpoint(self) -> bool:
        return any(path.name.isdigit() for path in self.checkpoints.glob("*"))

    def is_finished(self) -> bool:
        return self.model.exists() and self._read_valid_results() is not None

    def read_record(self, base: str = "classify") -> RunRecord:
        """Reads `config.json`. See `run_record.read_record` for `base`."""
        if not self.config.is_file():
            raise UserError(f"{self.path} is not a run directory: it has no config.json.")
        return read_record(self.config, base)

    def read_splits(self, use_training_labels: bool = True) -> Table:
        """Reads `splits.csv`, with each path mapped to the image's current location.

        Args:
            use_training_labels: Whether to return the labels that training used, which include any
                synthetic label noise, instead of the given labels.
        """
        columns, relocate = self._read_split_columns()
        fields = {field: columns[key] for field, key in schema.TABLE.items() if key in columns}
        labels = columns["noisy_label" if use_training_labels else "label"]
        table = Table.from_paths(**fields)
        return table.replace(path=list(map(relocate, columns["path"])), label=labels)

    def relocate_path(self, path: str) -> str:
        """Returns the current location of a recorded path that may have moved with the images."""
        return path if not path or Path(path).exists() else self.get_relocation()(path)

    def get_relocation(self) -> Callable[[str], str]:
        """Maps recorded paths to current ones, if the images have moved as a whole."""
        return self._read_split_columns()[1]

    def write_splits(self, table: Table, training_labels: np.ndarray) -> None:
        """Writes `splits.csv`, sorted by path."""
        order = np.argsort(table.path)
        columns = schema.to_stored(table[order], schema.TABLE)
        rewrite_csv(self.splits, columns | {"noisy_label": training_labels[order]})

    def write_label_issues(self, columns: Mapping[str, Any], table: Table) -> None:
        """Adds the `digest` and `run` columns, which stay valid if images or the file move."""
        digests = list(map(get_digests(table).get, columns["path"]))
        provenance: dict[str, Any] = {"digest": digests, "run": [str(self.path)] * len(digests)}
        rewrite_csv(self.label_issues, {**columns, **provenance})

    def write_corrections(self, dataset: Dataset) -> None:
        """Records the decisions that `dataset` was corrected with, if there are any."""
        if original := dataset.before_review:
            table = original.table.replace(label=original.get_training_labels())
            rewrite_csv(self.corrections, make_decision_columns(dataset.decisions, table))

    def find_label_issues(self) -> Path | None:
        """Returns `label_issues.csv` or, if it was renamed, the newest table with its columns."""
        if self.label_issues.exists():
            return self.label_issues
        tables = [x for x in self.path.glob("[!.~]*") if x.suffix.lower() in TABLE_SUFFIXES]
        for path in sorted(tables, key=lambda path: -path.stat().st_mtime_ns):
            with contextlib.suppress(UserError):
                if read_columns(path).keys() >= {"suggested", "score", "flagged"}:
                    return path
        return None

    def read_training_digests(self) -> set[str]:
        """Returns the digests of the training images."""
        splits = self.read_splits()
        return set(splits.digest[splits.split == TRAIN])

    def read_results(self) -> dict[str, Any]:
        """Reads `results.json`. Raises `UserError` if the run is not finished."""
        if (results := self._read_valid_results()) is None:
            raise _make_unfinished_error(self)
        return results

    def _read_valid_results(self) -> dict[str, Any] | None:
        """Returns None if the file is missing or damaged, so that the run is finalized again."""
        with contextlib.suppress(FileNotFoundError, ValueError):
            results = json.loads(self.results.read_text())
            return results if isinstance(results, dict) and "steps" in results else None
        return None

    def _read_split_columns(self) -> tuple[dict[str, list[str]], Callable[[str], str]]:
        columns = read_split_columns(self.splits)
        return columns, infer_relocation(columns["path"], self.path, columns["digest"])


def write_skipped(reasons: dict[str, str], directory: Path) -> None:
    """Writes `skipped.csv` from the reason for each skipped path, if there are any."""
    if reasons:
        rewrite_csv(directory / "skipped.csv", {"path": reasons, "reason": reasons.values()})


def _make_unfinished_error(run: RunDirectory) -> UserError:
    return UserError(
        f"The run in {run.path} is not finished, or its results.json is missing. "
        "Repeat its command to finish it."
    )


def find_bundle(path: str | os.PathLike[str]) -> Path:
    """Returns the directory with the model of the export or finished run at `path`."""
    run = RunDirectory(path)
    for directory in (run.path, run.model):
        if (directory / DESCRIPTION_FILE).is_file():
            return directory
    if run.config.exists():
        raise _make_unfinished_error(run)
    raise UserError(
        f"{run.path} is neither a run directory nor an export: it has no {DESCRIPTION_FILE}."
    )
