"""Reads what labeling starts from: images, known labels, `predict`'s output and an earlier run."""

import contextlib
import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from phantom_jax.core.errors import UserError
from phantom_jax.core.files import to_absolute_path
from phantom_jax.core.logging import log_info
from phantom_jax.data.corrections import DROP, read_corrections
from phantom_jax.data.images.digests import compute_digests
from phantom_jax.data.images.image_files import has_image_suffix, split_box
from phantom_jax.data.images.inputs import to_image_list
from phantom_jax.data.joined_sources import join_listings, read_run_images, split_sources
from phantom_jax.data.parent_run import get_digests, is_run_directory
from phantom_jax.data.sources import readers
from phantom_jax.data.sources.frames import is_frame
from phantom_jax.data.sources.in_memory import to_manifest_columns, write_inputs
from phantom_jax.data.sources.name_normalization import get_label_key, is_missing_label, parse_label
from phantom_jax.data.sources.table_readers import TABLE_SUFFIXES, format_cell, read_columns
from phantom_jax.data.table import ReadOptions, SourceListing, Table
from phantom_jax.pipeline.finished_runs import locate_images
from phantom_jax.storage.run_directory import RunDirectory

ABSTAINED, UNFAMILIAR = "abstained", "unfamiliar"


@dataclasses.dataclass
class LabelingInputs:
    """The images and what is known about them.

    Attributes:
        table: One row per file, with its digest, which is "" if the file is unreadable.
        reasons: `ABSTAINED` or `UNFAMILIAR` for each image that `predict` abstained on, by path.
        predictions: The class that `predict` gave without abstaining, by path.
        parent: The earlier run among the sources, if any.
        parent_paths: The images of that run.
    """

    table: Table
    reasons: dict[str, str] = dataclasses.field(default_factory=dict)
    predictions: dict[str, str] = dataclasses.field(default_factory=dict)
    parent: RunDirectory | None = None
    parent_paths: set[str] = dataclasses.field(default_factory=set)


def list_sources(images: Any, options: ReadOptions, output_directory: Path) -> list[str]:
    """Converts the `images` argument to paths. In-memory images go into `output_directory`."""
    if isinstance(images, str | os.PathLike):
        return split_sources(os.fspath(images))
    if is_frame(images):
        columns = to_manifest_columns(images, None, options._replace(require_labels=False))
        return [str(write_inputs(columns, output_directory))]
    items = to_image_list(images)
    if not items:
        raise UserError("images is empty. Pass a directory, a table or a list of images.")
    if all(isinstance(item, str | os.PathLike) for item in items):
        return list(map(os.fspath, items))
    return [str(write_inputs({"path": items}, output_directory))]


def parse_class_name(value: Any) -> str:
    """Returns a label as text, in the form that a run reads back from a table."""
    is_scalar = isinstance(value, str | int | float | np.generic)
    name = " ".join(parse_label(format_cell(value)).split()) if is_scalar else ""
    if not get_label_key(name) or is_missing_label(name, is_reid=False):
        raise UserError(f"A class name must be text or a number that is not a null, got {value!r}.")
    return name


def read_labeling_inputs(
    sources: Sequence[str], labels: Any, classes: Sequence[str], options: ReadOptions
) -> LabelingInputs:
    """Lists and hashes the images, without decoding them.

    Subdirectories name classes only if some images remain unlabeled, and if they share a name with
    any given `classes`. Otherwise they may be days or cameras, and there would be nothing to label.

    Args:
        sources: Image files, directories, archives, tables and runs.
        labels: Known labels, which take precedence: None, a mapping by path, or a source.
        classes: The class names that the user gave.
        options: How to interpret directories and tables.
    """
    inputs = LabelingInputs(Table.from_paths([]))
    is_file = [has_image_suffix(split_box(source)[0]) for source in sources]
    files = [str(to_absolute_path(x)) for x, flag in zip(sources, is_file, strict=True) if flag]
    tables, directories = {Path(): Table.from_paths(list(dict.fromkeys(files)))}, []
    for source in (x for x, flag in zip(sources, is_file, strict=True) if not flag):
        path = readers.locate_source(source)
        tables[path], is_by_directory = _read_source(path, options, inputs)
        directories += [path] * is_by_directory
    has_unlabeled = any((table.label == "").any() for table in tables.values())
    class_keys = set(map(get_label_key, classes))
    for path in directories:
        keys = set(map(get_label_key, set(tables[path].label) - {""}))
        if keys and not options.layout and not (has_unlabeled and keys & (class_keys or keys)):
            log_info(f"If the subdirectories of {path} are classes, add --labels={path}.")
            tables[path] = tables[path].replace(label=[""] * len(tables[path]))
    listings = {path: SourceListing(table) for path, table in tables.items()}
    if labels is not None:
        known = _read_known_labels(labels, options, inputs)
        listings[Path("labels")] = SourceListing(known[known.label != ""])
    table = join_listings(listings).table
    inputs.table = table.replace(digest=compute_digests(table.path.tolist()))
    if not any(inputs.table.digest):
        raise UserError(f"images has no readable file: {', '.join(sources[:3])}. Check the path.")
    return inputs


def _read_known_labels(labels: Any, options: ReadOptions, inputs: LabelingInputs) -> Table:
    if isinstance(labels, Mapping):
        paths = [str(to_absolute_path(path)) for path in labels]
        table = Table.from_paths(paths, label=list(map(parse_class_name, labels.values())))
    elif isinstance(labels, str | os.PathLike):
        table, _ = _read_source(readers.locate_source(os.fspath(labels)), options, inputs)
    else:
        raise UserError(f"labels must be a path or a dict by image path, got {type(labels)}.")
    is_labeled = table.label != ""
    if is_labeled.any() and not any(compute_digests(table.path[is_labeled].tolist())):
        raise UserError(
            f"labels names no existing image: the first is {table.path[is_labeled][0]}. Use "
            "absolute paths, or in a table, paths relative to its directory."
        )
    return table


def _read_source(path: Path, options: ReadOptions, inputs: LabelingInputs) -> tuple[Table, bool]:
    """Returns a source's images, and whether their labels are the names of subdirectories."""
    if is_run_directory(path):
        return _read_run(RunDirectory(path), inputs), False
    table = readers.read_inputs(path, options.columns).table
    if not path.is_dir():
        _record_predictions(path, table, inputs)
        return table, False
    try:
        labeled, description, _ = readers.read_labeled_images(path, options)
    except UserError as error:
        if options.layout or options.columns:
            raise
        log_info(f"Reading no labels from {path}. {error}")
        return table, False
    listed_files = {split_box(file)[0] for file in labeled.path}
    unlisted = table[np.array([file not in listed_files for file in table.path], bool)]
    return Table.concatenate([labeled, unlisted]), "{label}" in description


def _record_predictions(path: Path, table: Table, inputs: LabelingInputs) -> None:
    """Adds the columns that `predict` wrote into the file at `path`, if any, to `inputs`."""
    cells = {}
    with contextlib.suppress(UserError):  # Another kind of table may have no `path` column.
        cells = read_columns(path) if path.suffix.lower() in TABLE_SUFFIXES else {}
    columns = {name: np.array(x, object) for name, x in cells.items() if len(x) == len(table)}
    if {"prediction", "abstain"} <= columns.keys():
        is_abstained, is_unfamiliar = (
            np.array([cell.lower() == "true" for cell in columns.get(name, [""] * len(table))])
            for name in ("abstain", "unfamiliar")
        )
        inputs.reasons |= dict.fromkeys(table.path[is_abstained], ABSTAINED)
        inputs.reasons |= dict.fromkeys(table.path[is_unfamiliar], UNFAMILIAR)
        is_accepted = ~is_abstained & ~is_unfamiliar & (columns["prediction"] != "")
        rows = zip(table.path[is_accepted], columns["prediction"][is_accepted], strict=True)
        inputs.predictions |= dict(rows)


def _read_run(run: RunDirectory, inputs: LabelingInputs) -> Table:
    """Returns a run's images with their reviewed labels, and the unlabeled images of its data."""
    settings = run.read_record().settings
    if settings.task != "classification" or not run.is_finished():
        raise UserError(f"{run.path} is not a finished classification run. Pass images instead.")
    table = read_run_images(run.path).table
    table = table.replace(path=locate_images(run), digest=run.read_splits().digest)
    table = table[table.path != ""]
    inputs.parent, inputs.parent_paths = run, inputs.parent_paths | set(table.path)
    if review := run.find_label_issues():
        labels = dict(zip(table.path, table.label, strict=True))
        labels |= read_corrections(review, labels, get_digests(table))
        table = table.replace(label=[labels[path] for path in table.path])
        table = table[np.array([label is not DROP for label in table.label], bool)]
    unlabeled: list[str] = []
    with contextlib.suppress(FileNotFoundError):
        skipped = read_columns(run.path / "skipped.csv")
        rows = zip(skipped["path"], skipped["reason"], strict=True)
        unlabeled += [path for path, reason in rows if reason == "no label"]
    if (sample := Path(run.relocate_path(settings.data.random_sample))).is_file():
        unlabeled += read_columns(sample)["path"]
    paths = set(map(run.get_relocation(), unlabeled)) - inputs.parent_paths
    return Table.concatenate([table, Table.from_paths(sorted(paths))])
