"""`ActiveLearner`: from unlabeled images to a trained run, with few labels."""

import collections
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from phantom_jax.config.settings import Setting
from phantom_jax.core.errors import UserError, make_unknown_name_error
from phantom_jax.core.logging import enable_logging
from phantom_jax.data.images.inputs import ImageLike, preprocess_images
from phantom_jax.data.images.preprocessing import Preprocessing
from phantom_jax.data.table import ReadOptions, Table
from phantom_jax.encoders.text import encode_texts
from phantom_jax.estimators.calibration import Predictions, RawOutputs
from phantom_jax.estimators.confidence_bounds import clopper_pearson_interval
from phantom_jax.metrics.similarity import top_k_indices
from phantom_jax.ops.normalization import l2_normalize
from phantom_jax.pipeline.labeling import batches, inputs, suggestions, training
from phantom_jax.pipeline.labeling.input_rows import InputRows
from phantom_jax.pipeline.labeling.journal import Journal, LabelState
from phantom_jax.pipeline.labeling.journal_import import find_unlisted_images, import_labels
from phantom_jax.pipeline.labeling.pool import ImagePool
from phantom_jax.pipeline.labeling.records import LabelingStatus, Suggestion
from phantom_jax.pipeline.labeling.snapshot import Snapshot
from phantom_jax.pipeline.labeling.workspace import Workspace, make_labeling_request
from phantom_jax.pipeline.runs import Run

PathLike = str | os.PathLike[str]

MAX_BATCH_SIZE = 10_000

_MAX_FOREGROUND_IMAGES = 10_000
_COUNT = Setting(0, high=MAX_BATCH_SIZE)


class ActiveLearner:
    """Selects the images that are most useful to label, and learns from each label at once.

    Decisions are stored in `workdir` by image content, so they survive a kill and follow a moved
    file. All methods are thread-safe, and return absolute paths.

    Args:
        images: A directory, an archive, a table, the output of `predict` or an earlier run; a list
            of these; or images in any form that `Classifier.predict` accepts.
        workdir: The directory for the labels and the runs. Passing it again continues the work.
        classes: Class names. They give predictions before any label. More can be added later.
        labels: Known labels: a table, a directory of class directories, a run, or a dict by path.
        overrides: Settings of the `classify` config by dotted key, such as `model.backbone`.
        background: Whether to return before encoding, which then goes on in a thread while the
            methods work on the images so far. Otherwise a random 10,000 images are encoded now,
            and the others when they are needed.

    Attributes:
        workdir: The absolute path of `workdir`.
        table: One row per image file, with the metadata that its source gave.
        labels_table: The table of every image's label or abstention, which `train` writes.

    Example:
        learner = phantom_jax.ActiveLearner("photos", "runs/mine", classes=["glass", "paper"])
        learner.add_labels({path: ask(path) for path in learner.select_batch(20)})
        run = learner.train()
    """

    def __init__(
        self,
        images: Any,
        workdir: PathLike,
        classes: Iterable[Any] | None = None,
        *,
        labels: PathLike | Mapping[Any, Any] | None = None,
        overrides: Mapping[str, Any] | None = None,
        background: bool = False,
    ) -> None:
        if isinstance(classes, str):
            raise UserError(f"classes must be a list of names, got {classes!r}. Pass a list.")
        names = list(map(inputs.parse_class_name, () if classes is None else classes))
        self._workspace = workspace = Workspace(workdir)
        self.workdir, self.labels_table = workspace.path, workspace.labels_table
        data = make_labeling_request(overrides or {}).config.data
        read_options = ReadOptions(
            data.layout, data.columns, ignored_tables=workspace.list_tables()
        )
        sources = workspace.sources + inputs.list_sources(images, read_options, workspace.inputs)
        self._inputs = inputs.read_labeling_inputs(sources, labels, names, read_options)
        self._request = make_labeling_request(overrides or {}, self._inputs.parent)
        self._journal = Journal(workspace.create())
        import_labels(self._journal, self._inputs, names)
        unlisted = find_unlisted_images(self._journal, self._inputs)
        self.table = Table.concatenate([self._inputs.table, unlisted])
        self._pool = ImagePool(self.table, self._request.config)
        self._rows = InputRows(self._inputs, self.table, self._pool)
        self._lock, self._training_lock = threading.RLock(), threading.Lock()
        self._snapshot: Snapshot | None = None
        self._encoding_error = ""
        self._thread = threading.Thread(target=self._encode_in_background, daemon=True)
        if background:
            self._thread.start()
        else:
            self._pool.load_encoder()
            self._encode_in_order(_MAX_FOREGROUND_IMAGES)

    @property
    def paths(self) -> list[str]:
        """The path of every image, in the order of `table`."""
        return self.table.path.tolist()

    @property
    def classes(self) -> list[str]:
        """The class names in the order of their addition, which `predict` uses for its columns."""
        return list(self._read_state().classes)

    @property
    def labels(self) -> dict[str, str]:
        """The class of each labeled image, by path."""
        labels = self._read_state().labels
        rows = zip(self.table.path, self.table.digest, strict=True)
        return {path: labels[digest] for path, digest in rows if digest in labels}

    @property
    def skipped(self) -> set[str]:
        """The paths of the skipped images."""
        skipped = self._read_state().skipped
        rows = zip(self.table.path, self.table.digest, strict=True)
        return {path for path, digest in rows if digest in skipped}

    @property
    def preprocessing(self) -> Preprocessing:
        """How the images are decoded and resized."""
        return self._pool.preprocessing

    def select_batch(self, count: int) -> list[str]:
        """Returns the paths of `count` unlabeled images, most useful first.

        No two are near-duplicates, so there may be fewer. About one in five is drawn at random, for
        the accuracy estimate, and is offered until it is labeled or skipped.
        """
        return [suggestion.path for suggestion in self.suggest_batch(count)]

    def suggest_batch(self, count: int) -> list[Suggestion]:
        """Returns the images of `select_batch`, each with a suggested class. It stores nothing."""
        count = _COUNT.parse("count", np.asarray(count).tolist())
        with self._lock:
            if not (snapshot := self._get_snapshot()):
                return []
            if (
                not self._thread.is_alive()
                and snapshot.is_open.sum() < batches.MAX_CANDIDATES + count
            ):
                self._pool.encode(snapshot.due_rows[:_MAX_FOREGROUND_IMAGES])
                snapshot = self._require_snapshot()
            selected = batches.select_rows(snapshot, self._rows.reasons, count)
            return suggestions.describe_batch(snapshot, selected, self._rows.reasons)

    def suggest(self, paths: Iterable[PathLike]) -> list[Suggestion]:
        """Returns a `Suggestion` for each of `paths`, which must be among the images."""
        with self._lock:
            rows = self._encode_paths(paths)
            return suggestions.describe_rows(self._require_snapshot(), rows, self._rows.reasons)

    def list_labeled(self, name: str, count: int) -> list[Suggestion]:
        """Returns up to `count` images labeled `name`, starting with the likeliest errors."""
        with self._lock:
            index = self.classes.index(self._require_class(name))
            if not (snapshot := self._get_snapshot()):
                return []
            rows = suggestions.rank_labeled_rows(snapshot, index)[: _COUNT.parse("count", count)]
            return suggestions.describe_rows(snapshot, rows, self._rows.reasons)

    def search_text(self, text: str, count: int) -> list[Suggestion]:
        """Returns the `count` encoded images that match the description `text` best."""
        if not (columns := self._pool.get_encoder().text_columns):
            raise UserError("Text search needs siglip_base in model.backbone. Search by image.")
        if not text.strip():
            raise UserError("text is empty. Describe the images to find.")
        [query] = encode_texts([text])
        return self._search(lambda pooled: l2_normalize(pooled[:, columns]) @ query, count)

    def search_similar(self, path: PathLike, count: int) -> list[Suggestion]:
        """Returns the `count` encoded images nearest to the one at `path`, starting with itself."""
        with self._lock:
            pooled, mean = self._pool.read_pooled(self._encode_paths([path])), self._pool.get_mean()
        [query] = self._pool.normalize(pooled, mean)
        return self._search(lambda pooled: self._pool.normalize(pooled, mean) @ query, count)

    def add_labels(self, labels: Mapping[Any, Any]) -> None:
        """Stores labels by path, as one step of `undo`. If any is invalid, none is stored.

        A new name adds a class, unless it differs from one only in case, spaces or underscores.
        """
        if not hasattr(labels, "items"):
            raise UserError(f"labels must be a dict of class names by path, got {type(labels)}.")
        pairs = [(path, inputs.parse_class_name(name)) for path, name in labels.items()]
        self._append_images("label", pairs)

    def skip(self, paths: PathLike | Iterable[PathLike]) -> None:
        """Removes any label of these images, and leaves them out of batches and the estimate."""
        paths = [paths] if isinstance(paths, str | os.PathLike) else paths
        self._append_images("skip", [(path, "") for path in paths])

    def add_class(self, name: str) -> None:
        """Adds a class without labels, unless it exists."""
        with self._lock:
            if not self._read_state().find_class(name := inputs.parse_class_name(name)):
                self._journal.append("add_class", name=name)

    def rename_class(self, name: str, new_name: str) -> None:
        """Renames a class, or merges it into the class `new_name` if that exists."""
        with self._lock:
            name, new_name = self._require_class(name), inputs.parse_class_name(new_name)
            if (target := self._read_state().find_class(new_name)) not in (None, name):
                new_name = target
            if new_name != name:
                self._journal.append("rename_class", name=name, new_name=new_name)

    def remove_class(self, name: str) -> None:
        """Removes a class that has no labels."""
        with self._lock:
            if (name := self._require_class(name)) in self._read_state().labels.values():
                raise UserError(f"The class '{name}' has labels. Merge it into another class.")
            self._journal.append("remove_class", name=name)

    def undo(self) -> str:
        """Reverts the last decision, of any session. Returns its description, or "" if none."""
        with self._lock:
            if not (event := self._journal.undo()):
                return ""
        if "images" not in event:
            return f"{event['kind'].replace('_', ' ')} {event['name']}"
        return f"{len(event['images']):,} {event['kind']}{'s' * (len(event['images']) != 1)}"

    def predict(self, images: ImageLike | Iterable[ImageLike]) -> Predictions:
        """Classifies any images from the labels so far, or from the class names alone.

        It abstains on all of them until the random sample can support `abstain.target_error`.
        Only the model of `train` detects atypical and unfamiliar images.
        """
        with self._lock:
            snapshot, options = self._require_snapshot(), self._request.config.abstain
            if not snapshot.can_predict:
                raise UserError(
                    "There is nothing to predict from. Call add_labels, or pass two or more "
                    "classes with siglip_base in model.backbone, as by default."
                )
            calibration = snapshot.calibrate(options.target_error, options.set_coverage)
        extractor = self._pool.get_encoder().store.extractor
        batch_features = extractor.iterate_batches(
            preprocess_images(images, extractor.preprocessing)
        )
        prepared = (snapshot.prepare_features(features["pooled"]) for features in batch_features)
        logits = np.concatenate([snapshot.compute_logits(batch)[0] for batch in prepared])
        raw_outputs = RawOutputs(logits, *np.full((4, len(logits)), np.nan, np.float32))
        return calibration.make_predictions(raw_outputs, snapshot.classes)

    def get_status(self) -> LabelingStatus:
        """Returns the counts, the accuracy estimate, the learning curve and the next step."""
        with self._lock:
            state, snapshot, pool = self._read_state(), self._get_snapshot(), self._pool
            counts = collections.Counter(
                name for digest, name in state.labels.items() if digest in pool.row_by_digest
            )
            curve = snapshot.curve if snapshot else []
            is_correct = snapshot.is_correct if snapshot else np.zeros(0, bool)
            interval = clopper_pearson_interval(is_correct.sum(), len(is_correct))
            return LabelingStatus(
                image_count=len(pool.table),
                encoded_count=int(pool.is_encoded.sum()),
                unreadable_count=int(pool.is_unreadable.sum() + np.sum(self.table.digest == "")),
                is_encoding=self._thread.is_alive(),
                encoding_error=self._encoding_error,
                labeled_count=counts.total(),
                skipped_count=len(state.skipped),
                class_counts={name: counts[name] for name in state.classes},
                can_undo=self._journal.find_last_decision() is not None,
                can_search_text=bool(pool.encoder and pool.encoder.text_columns),
                can_train=len(counts) > 1,
                accuracy=curve[-1].accuracy if curve else None,
                accuracy_interval=interval if curve else None,
                random_count=len(is_correct),
                curve=curve,
                more_labels_pay=snapshot.more_labels_pay if snapshot else None,
                next_step=suggestions.choose_next_step(snapshot, self._rows.reasons),
            )

    def train(self, verbose: bool = False) -> Run:
        """Trains an ordinary run in `workdir/runs/N`, and writes `labels_table`.

        The model is fitted on all labels. Its scores and abstention threshold rest on the random
        sample, if there is one. Every remaining image is encoded, and the other methods stay
        usable meanwhile. With unchanged labels and settings, the last run is returned.

        Args:
            verbose: Whether to print the progress and the summary.
        """
        with self._training_lock, enable_logging(verbose):
            training.check_trainable(self._read_state(), self._pool)
            if self._thread.is_alive():
                self._thread.join()
            if not self._pool.encoder:
                raise UserError(self._encoding_error)
            self._encode_in_order()
            with self._lock:
                snapshot = self._require_snapshot()
            job = training.TrainingJob(
                self._workspace, snapshot, self._request, self._inputs.parent
            )
            return job.run(self.table)

    def close(self) -> None:
        """Stops the encoding thread. Its features so far stay in the cache."""
        if self._thread.is_alive():
            self._pool.stop_event.set()
            self._thread.join()
            self._pool.stop_event.clear()

    def _read_state(self) -> LabelState:
        with self._lock:
            return self._journal.read_state()

    def _get_snapshot(self) -> Snapshot | None:
        """Refits if a decision or an encoded image is new. Returns None if none is encoded."""
        state, old, pool = self._read_state(), self._snapshot, self._pool
        if not pool.is_encoded.any():
            return None
        if not old or old.state is not state or (old.is_encoded != pool.is_encoded).any():
            if not self._thread.is_alive():
                rows = [pool.row_by_digest[x] for x in state.labels if x in pool.row_by_digest]
                pool.encode(np.array(rows, int))
            self._snapshot = Snapshot(pool, state, self._rows.is_population, self._rows.predictions)
        return self._snapshot

    def _require_snapshot(self) -> Snapshot:
        if not (snapshot := self._get_snapshot()):
            raise UserError(self._encoding_error or "No image is encoded yet. Try again shortly.")
        return snapshot

    def _require_class(self, name: str) -> str:
        state = self._read_state()
        if not state.classes:
            raise UserError(f"Unknown class '{name}': there are no classes. Add one first.")
        if not (existing := state.find_class(str(name))):
            raise make_unknown_name_error("class", str(name), state.classes)
        return existing

    def _encode_paths(self, paths: Iterable[PathLike]) -> np.ndarray:
        paths = list(paths)
        self._pool.encode(self._rows.find_rows(paths))
        return self._rows.find_rows(paths)  # Raises for an image that has proved unreadable.

    def _append_images(self, kind: str, pairs: Sequence[tuple[PathLike, str]]) -> None:
        table = self._pool.table[self._rows.find_rows(path for path, _ in pairs)]
        images = list(zip(table.digest, table.path, (name for _, name in pairs), strict=True))
        if images:
            self._journal.append(kind, images=images)

    def _search(
        self, score_pooled: Callable[[np.ndarray], np.ndarray], count: int
    ) -> list[Suggestion]:
        with self._lock:
            snapshot = self._require_snapshot()
        rows = np.flatnonzero(snapshot.is_encoded)
        scores = np.concatenate(list(map(score_pooled, self._pool.iterate_pooled(rows))))
        rows = rows[top_k_indices(scores, _COUNT.parse("count", count))]
        return suggestions.describe_rows(snapshot, rows, self._rows.reasons)

    def _encode_in_order(self, max_count: int | None = None) -> None:
        self._pool.encode(self._rows.get_encoding_order(self._read_state().labels)[:max_count])
        if self._pool.is_unreadable.all():
            raise UserError(f"No image can be decoded, such as {self.paths[0]}. Check the files.")

    def _encode_in_background(self) -> None:
        try:
            self._pool.load_encoder()
            self._encode_in_order()
        except Exception as error:  # `get_status` reports it.
            self._encoding_error = str(error) if isinstance(error, UserError) else repr(error)
