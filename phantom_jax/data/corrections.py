"""Reads label corrections from tables. Image files are never modified."""

import difflib
import hashlib
from collections.abc import Mapping
from pathlib import Path

from phantom_jax.core.errors import UserError, format_truncated_list
from phantom_jax.core.logging import log_info
from phantom_jax.data.image_matching import (
    ImageKey,
    find_by_suffix,
    identify_images,
    is_digest,
    match_by_digest,
)
from phantom_jax.data.parent_run import ParentRun, find_parent_run, get_digests, infer_class_renames
from phantom_jax.data.sources.name_normalization import get_label_key, normalize_name
from phantom_jax.data.sources.path_resolution import resolve_cell_path
from phantom_jax.data.sources.table_readers import read_columns
from phantom_jax.data.table import Table

Decisions = dict[str, str | None]  # The label of each reviewed image or `DROP`, by path.
DROP = None

# A run's decision files. Each overrides the ones before it.
CORRECTIONS_FILE = "corrections.csv"
LABEL_ISSUES_FILE = "label_issues.csv"
DECISIONS_FILE = "decisions.csv"

_TRUE_VALUES = {"true", "yes", "y", "x", "1"}
_BOOLEAN_VALUES = _TRUE_VALUES | {"false", "no", "n", "0", ""}
_DECISION_VALUES = {"keep", "accept", "drop", "new"}
_VERDICT_WORDS = {"ok", "?", "wrong", "right", "correct", "delete", "remove"}
_EDITABLE_COLUMNS = {"label", "decision", "new_label", "drop"}
_GENERATED_COLUMNS = {"path", "split", "suggested", "score", "flagged", "check", "digest", "run"}
_NOTE_COLUMNS = {"note", "notes", "comment", "comments", "remark", "remarks"}
_USAGE = "Write keep, accept or drop under 'decision', or a class under 'new_label'."


def compute_row_checksum(label: str, suggested: str) -> str:
    """Returns the `check` cell of `label_issues.csv`, which reveals later edits to either cell."""
    return f"k{_hash_label(label)}-{_hash_label(suggested)}"


def make_decision_columns(decisions: Decisions, table: Table) -> dict[str, list[str]]:
    """Returns columns that `CorrectionReader` reads. `table` has the labels before `decisions`."""
    labels, digests = dict(zip(table.path, table.label, strict=True)), get_digests(table)
    columns: dict[str, list[str]] = {"path": list(decisions), "decision": [], "new_label": []}
    for path, label in decisions.items():
        action = "drop" if label is DROP else "keep" if label == labels.get(path) else "new"
        columns["decision"].append(action)
        columns["new_label"].append(label if label and action == "new" else "")
    return columns | {"digest": [digests.get(path, "") for path in decisions]}


def read_corrections(
    path: Path, labels: Mapping[str, str], digests: Mapping[str, str] | None = None
) -> Decisions:
    """Reads a corrections table, and the other decision files of the run that it belongs to.

    Args:
        path: The table.
        labels: The current label of each image, by path.
        digests: The content digest of each image, by path. Without them, only paths match.

    Returns:
        The decisions, by current path.
    """
    parent = find_parent_run(path)
    if not parent and "check" in read_columns(path):
        log_info(
            f"The run that wrote {path} was not found, so decisions from its review page are not "
            "included. To include them, move the table into that run's directory."
        )
    reader = CorrectionReader(labels, digests or dict.fromkeys(labels, ""), parent)
    decisions = reader.parent_decisions.copy()
    if not (parent and path == parent.directory / CORRECTIONS_FILE):
        decisions |= reader.read_decisions(path, decisions)
        if parent and (page_file := parent.directory / DECISIONS_FILE).exists():
            decisions |= reader.read_decisions(page_file, decisions)
    if unmatched := sorted(reader.unmatched_paths):
        log_info(
            f"Skipping the decisions for {len(unmatched):,} images whose content is no longer in "
            f"data.path: {format_truncated_list(unmatched)}."
        )
    return decisions


class CorrectionReader:
    """Reads decision tables for one set of images.

    A row applies to the image with its recorded content digest, at any path. A row without a
    digest applies to the file that it names, or to an image with that file's content.

    Args:
        labels: The current label of each image, by path.
        digests: The content digest of each image, by path.
        parent: The run that the tables belong to, if any.

    Attributes:
        parent_decisions: The decisions that `parent` was trained with.
        unmatched_paths: Recorded paths that have a decision but no current image.
    """

    def __init__(
        self, labels: Mapping[str, str], digests: Mapping[str, str], parent: ParentRun | None
    ) -> None:
        self._labels, self._digests, self._parent = dict(labels), digests, parent
        table = parent.table if parent else Table.from_paths([])
        self._parent_digests = get_digests(table)
        self._parent_labels = dict(zip(table.path, table.label, strict=True))
        matches = match_by_digest(self._parent_digests.items(), digests)
        self._current_paths = {old: new for (old, _), new in matches.items()}
        self._trained_labels = {new: self._parent_labels[old] for (old, _), new in matches.items()}
        self._added_digests = {x: digests[x] for x in digests if x not in self._trained_labels}
        self._renames: dict[str, str] = {}
        self.unmatched_paths: set[str] = set()
        # Inferring renames needs the decisions, and reading the decisions needs the renames.
        self.parent_decisions = self._read_parent_decisions()
        self._renames = self._infer_renames()
        if self._renames:
            self.parent_decisions = self._read_parent_decisions()
        self._labels |= {image: label for image, label in self.parent_decisions.items() if label}

    def read_decisions(self, path: Path, previous: Decisions | None = None) -> Decisions:
        """Reads one table, which may use classes that the `previous` decisions added.

        A suggested label has no effect by itself, and an unrecognized edit raises `UserError`.
        """
        columns = read_columns(path)
        _check_columns(columns, path)
        classes = filter(None, (*(previous or {}).values(), *self._labels.values()))
        class_by_key = {get_label_key(old): new for old, new in self._renames.items()}
        class_by_key |= {get_label_key(name): name for name in dict.fromkeys(classes)}
        images, keys = self.match_images(columns, path)
        # A run's table may list images that were deleted since, but not a different dataset.
        is_same_dataset = any(images) or bool(self._current_paths)
        is_page_file = self._is_run_file(path, DECISIONS_FILE)
        is_run_file = self._is_run_file(path, DECISIONS_FILE, CORRECTIONS_FILE)
        decisions: Decisions = {}
        confirmed_labels, unknown_paths, conflicts = {}, [], []
        for index, (image, (recorded_path, _)) in enumerate(zip(images, keys, strict=True)):
            row = {name: normalize_name(cells[index]) for name, cells in columns.items()}
            old_label = self._trained_labels.get(image) or self._parent_labels.get(recorded_path)
            if old_label and "suggested" in row and "check" not in row:  # Format 1.
                row["check"] = compute_row_checksum(old_label, row["suggested"])
            if is_page_file and old_label and row.get("new_label") == old_label:
                row |= {"decision": "keep", "new_label": ""}  # Format 2 stored keep as a label.
            location = f"The row of {image or recorded_path} in {path.name}"
            requested = _parse_row(row, self._labels.get(image, ""), class_by_key, location)
            if image:
                if not requested and row.get("label") and "check" not in row:
                    confirmed_labels[image] = self._labels[image]
                if any(decisions.setdefault(image, label) != label for label in requested):
                    conflicts.append(image)
            elif requested:
                is_recorded = (
                    is_run_file or "digest" in row or recorded_path in self._parent_digests
                )
                if is_recorded and is_same_dataset:
                    self.unmatched_paths.add(recorded_path)
                else:
                    unknown_paths.append(recorded_path)
        if unknown_paths:
            raise UserError(
                f"{path} lists images that are not in the data: "
                f"{format_truncated_list(unknown_paths)}. A row applies only to the file that it "
                "names, or to one with the same content. Correct these paths, or write them "
                "relative to data.path."
            )
        conflicts += [
            image for image, x in confirmed_labels.items() if decisions.get(image, x) != x
        ]
        if conflicts:
            raise UserError(f"{path} has two different corrections for {conflicts[0]}. Keep one.")
        return decisions

    def match_images(
        self, columns: Mapping[str, list[str]], path: Path
    ) -> tuple[list[str], list[ImageKey]]:
        """Returns each row's current image path or "", and its recorded key."""
        keys = self._identify_rows(columns, path)
        matches = {key: key[0] for key in keys if self._digests.get(key[0]) == key[1]}
        # The parent run's images are matched first, so that a decision for a deleted image cannot
        # transfer to its duplicate. An image that a run dropped is not among that run's images.
        actions = columns.get("decision", []) if self._is_run_file(path, CORRECTIONS_FILE) else []
        dropped = {key for key, action in zip(keys, actions, strict=False) if action == "drop"}
        pending = [key for key in keys if key not in matches and key not in dropped]
        in_parent = match_by_digest(pending, self._parent_digests)
        matches |= {key: self._current_paths.get(old, "") for key, old in in_parent.items()}
        added = match_by_digest((key for key in keys if key not in in_parent), self._added_digests)
        return [matches.get(key, added.get(key, "")) for key in keys], keys

    def _identify_rows(self, columns: Mapping[str, list[str]], path: Path) -> list[ImageKey]:
        """Takes each row's digest from its cell, the parent run's `splits.csv`, or the file."""
        cells = columns["path"]
        paths = [resolve_cell_path(cell, path.parent) for cell in cells]
        digests = [
            digest if is_digest(digest) else self._parent_digests.get(image, "")
            for image, digest in zip(paths, columns.get("digest", [""] * len(cells)), strict=True)
        ]
        unknown = [cell for cell, digest in zip(cells, digests, strict=True) if not digest]
        keys = identify_images(unknown, path, self._digests)
        missing = [cell for cell, (image, x) in keys.items() if not (x or image in self._digests)]
        if missing and self._is_run_file(path, LABEL_ISSUES_FILE, DECISIONS_FILE):
            # Formats 1 and 2 have no digests, and `splits.csv` is rewritten when the images move.
            matches = find_by_suffix(missing, path, self._parent_digests, complete=False)
            keys |= {cell: (old, self._parent_digests[old]) for cell, old in matches.items()}
        rows = zip(cells, paths, digests, strict=True)
        return [(image, digest) if digest else keys[cell] for cell, image, digest in rows]

    def _read_parent_decisions(self) -> Decisions:
        path = self._parent and self._parent.directory / CORRECTIONS_FILE
        return self.read_decisions(path) if path and path.exists() else {}

    def _infer_renames(self) -> dict[str, str]:
        label_pairs = (  # A relabeled image is no evidence of a class rename.
            (old_label, self._labels[image])
            for image, old_label in self._trained_labels.items()
            if self.parent_decisions.get(image, self._labels[image]) == self._labels[image]
        )
        return infer_class_renames(label_pairs, set(self._labels.values()))

    def _is_run_file(self, path: Path, *names: str) -> bool:
        return bool(self._parent and path.name in names and path.parent == self._parent.directory)


def _check_columns(columns: Mapping[str, list[str]], path: Path) -> None:
    if not columns.keys() & _EDITABLE_COLUMNS:
        raise UserError(f"{path} needs a 'label', 'new_label', 'decision' or 'drop' column.")
    for name in sorted(columns.keys() - _EDITABLE_COLUMNS - _GENERATED_COLUMNS - _NOTE_COLUMNS):
        if "suggested" in columns and any(columns[name]):
            raise UserError(
                f"{path} has a column '{name}' that is not understood. {_USAGE} "
                "Put comments under 'notes'."
            )


def _parse_row(
    row: dict[str, str], current_label: str, class_by_key: dict[str, str], location: str
) -> list[str | None]:
    """Returns the label, or `DROP`, that each edit in `row` requests.

    Args:
        row: The normalized cells, by column name.
        current_label: The image's label in the data.
        class_by_key: The known classes, by `get_label_key`.
        location: A description of the row, for error messages.
    """
    label, suggested, checksum = (row.get(name, "") for name in ("label", "suggested", "check"))
    decision, drop = row.get("decision", "").lower(), row.get("drop", "").lower()
    if decision and decision not in _DECISION_VALUES:
        raise UserError(f"{location} has the decision '{decision}'. {_USAGE}")
    if drop not in _BOOLEAN_VALUES:
        raise UserError(f"{location} has '{drop}' under 'drop'. Write true or false.")
    if drop in _TRUE_VALUES or decision == "drop":
        return [DROP]
    # An unedited label is stale if the image has been moved to another class since.
    label_hash, _, suggested_hash = checksum[1:].partition("-")
    is_current = get_label_key(label) == get_label_key(current_label)
    is_unedited = _matches_hash(label, label_hash) if checksum else is_current
    names = [name for name in ("" if is_unedited else label, row.get("new_label")) if name]
    if decision == "accept":
        names.append(suggested)
    if (decision == "accept" and not suggested) or (decision == "new" and not names):
        raise UserError(f"{location} has the decision '{decision}', but no label. {_USAGE}")
    labels = [_resolve_class(name, class_by_key, decision == "new", location) for name in names]
    if checksum and not (labels or decision) and not _matches_hash(suggested, suggested_hash):
        raise UserError(f"{location} has an edited 'suggested', which changes no label. {_USAGE}")
    return [*labels, current_label] if decision == "keep" else labels


def _resolve_class(
    name: str, class_by_key: dict[str, str], is_declared_new: bool, location: str
) -> str | None:
    """Returns the class for `name`. An unknown name adds a class, unless it is a likely typo."""
    if (key := get_label_key(name)) in class_by_key or is_declared_new:
        return class_by_key.get(key, name)
    if key == "drop":
        return DROP
    if close_keys := difflib.get_close_matches(key, class_by_key, n=1, cutoff=0.7):
        raise UserError(
            f"{location} has the unknown label '{name}'. Did you mean "
            f"'{class_by_key[close_keys[0]]}'? To make it a new class, write new under 'decision'."
        )
    if key in _DECISION_VALUES | _BOOLEAN_VALUES | _VERDICT_WORDS:
        raise UserError(f"{location} has '{name}' where a class belongs. {_USAGE}")
    return name


def _matches_hash(label: str, expected_hash: str) -> bool:
    """Allows for a spreadsheet's changes of case, and for its conversion of 007 to 7."""
    spellings = {label, label.capitalize(), label.lower()}
    spellings |= {label.zfill(width) for width in range(12) if label.isdigit()}
    return expected_hash in map(_hash_label, spellings)


def _hash_label(label: str) -> str:
    return hashlib.sha256(label.encode()).hexdigest()[:6]
