"""Trains an ordinary run on the labels so far, and labels the remaining images with it."""

import collections
import dataclasses
import hashlib
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from phantom_jax.config.request import Request
from phantom_jax.core.errors import UserError, format_truncated_list
from phantom_jax.core.files import write_csv
from phantom_jax.core.logging import print_summary
from phantom_jax.core.outputs import rewrite_csv
from phantom_jax.data.sources.manifest import MODEL_LABELED
from phantom_jax.data.table import Table
from phantom_jax.estimators.calibration import RawOutputs
from phantom_jax.inference.model import Classifier, require_classifier
from phantom_jax.inference.prediction_columns import round_significant
from phantom_jax.pipeline.labeling.inputs import ABSTAINED
from phantom_jax.pipeline.labeling.journal import LabelState
from phantom_jax.pipeline.labeling.pool import ImagePool, encode_files
from phantom_jax.pipeline.labeling.snapshot import Snapshot
from phantom_jax.pipeline.labeling.workspace import Workspace
from phantom_jax.pipeline.runs import Run, train_and_print_summary
from phantom_jax.storage.run_directory import RunDirectory

_USER, _SKIPPED, _UNREADABLE = "user", "skipped", "unreadable"
_CHUNK_SIZE = 4096


def check_trainable(state: LabelState, pool: ImagePool) -> None:
    """Raises `UserError` unless the images of `pool` have labels of two classes."""
    names = {name for digest, name in state.labels.items() if digest in pool.row_by_digest}
    if len(names) < 2:
        actual = f"only '{names.pop()}'" if names else "none"
        raise UserError(f"Training needs labels of two classes, got {actual}. Label more images.")


@dataclasses.dataclass(frozen=True)
class TrainingJob:
    """One training on the labels of `snapshot`, in which every readable row is encoded.

    Attributes:
        parent: The earlier run among the inputs. Without one, the previous run is the parent.
    """

    workspace: Workspace
    snapshot: Snapshot
    request: Request
    parent: RunDirectory | None

    def run(self, files: Table) -> Run:
        """Trains, and writes a table with one row for each of `files` next to and into the run."""
        with filelock.FileLock(self.workspace.path / ".training.lock"):
            request, run_directory = self._plan_run()
            run = Run(run_directory.path, train_and_print_summary(request, run_directory).results)
            columns = self._label_files(require_classifier(run.model), files)
            for path in (run.path / self.workspace.labels_table.name, self.workspace.labels_table):
                rewrite_csv(path, columns)
        counts = collections.Counter(columns["source"])
        sources = ", ".join(f"{count:,} {source}" for source, count in counts.most_common())
        unused = format_truncated_list(sorted(set(self.snapshot.classes) - set(run.model.classes)))
        print_summary(
            table=f"{self.workspace.labels_table}: {sources}",
            unused=unused and f"the model lacks these classes, which have no labels: {unused}",
        )
        return run

    def _plan_run(self) -> tuple[Request, RunDirectory]:
        """Returns the last run if it has the current labels and settings, or else a new one."""
        snapshot, pool = self.snapshot, self.snapshot.pool
        rows = np.flatnonzero((snapshot.labels >= 0) & snapshot.is_encoded)
        table = pool.table[rows].replace(
            label=np.array(snapshot.classes)[snapshot.labels[rows]].tolist()
        )
        columns = {name: getattr(table, name) for name in ("path", "label", "split", "group")}
        sample = pool.table[np.setdiff1d(snapshot.population_rows, snapshot.skipped_rows)]
        values = {
            "data.path": self._write_table("labels", {k: x for k, x in columns.items() if any(x)}),
            "data.random_sample": self._write_table(
                "images", {"path": sample.path, "digest": sample.digest}
            ),
            "data.layout": "",
            "data.columns": "label=label",
        }
        config = pool.get_encoder().options.override(values)
        runs = self.workspace.list_runs()
        run_directory = RunDirectory(
            self.workspace.runs / str(int(runs[-1].path.name) + 1 if runs else 1)
        )
        if runs and runs[-1].config.exists():
            last_config = runs[-1].read_record().request.config
            if last_config.override({"data.parent_run": ""}) == config:
                run_directory = runs.pop()
        parent = self.parent or next((run for run in reversed(runs) if run.is_finished()), None)
        config = config.override({"data.parent_run": str(parent.path) if parent else ""})
        explicit_keys = self.request.explicit_keys | {*values, "model.backbone", "data.image_size"}
        return Request(config, self.request.base, explicit_keys), run_directory

    def _write_table(self, prefix: str, columns: dict[str, np.ndarray]) -> str:
        """Writes a table under a name that depends on its content, so no run's input changes."""
        content = ascii({name: column.tolist() for name, column in columns.items()})
        digest = hashlib.sha256(content.encode()).hexdigest()[:12]
        path = Path(self.workspace.inputs, f"{prefix}-{digest}.csv")
        write_csv(path, columns)
        return str(path)

    def _label_files(self, model: Classifier, files: Table) -> dict[str, Any]:
        snapshot, pool = self.snapshot, self.snapshot.pool
        # The last entry of each column is for files that are not in the pool.
        label, prediction, confidence, source = np.full((4, len(pool.table) + 1), "", object)
        source[:], source[snapshot.skipped_rows] = _UNREADABLE, _SKIPPED
        labeled_rows = np.flatnonzero(snapshot.labels >= 0)
        label[labeled_rows] = np.array(snapshot.classes, object)[snapshot.labels[labeled_rows]]
        source[labeled_rows] = _USER
        open_rows = np.flatnonzero(snapshot.is_open)
        collections.deque(encode_files(model.feature_store, pool.table[open_rows]), maxlen=0)
        for start in range(0, len(open_rows), _CHUNK_SIZE):
            rows = open_rows[start : start + _CHUNK_SIZE]
            outputs = model.compute_outputs_from_cache(pool.table.digest[rows], *RawOutputs._fields)
            predictions = model.make_predictions(RawOutputs(*outputs))
            prediction[rows] = predictions.labels
            confidence[rows] = round_significant(predictions.confidence)
            label[rows] = np.where(predictions.abstain, "", prediction[rows])
            source[rows] = np.where(predictions.abstain, ABSTAINED, MODEL_LABELED).tolist()
        rows = np.array([pool.row_by_digest.get(digest, -1) for digest in files.digest], int)
        columns = {
            "label": label,
            "source": source,
            "prediction": prediction,
            "confidence": confidence,
        }
        return {"path": files.path} | {name: column[rows] for name, column in columns.items()}
