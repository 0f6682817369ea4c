"""Reads a manifest: a table with one row per image."""

import math
import os
import re
from pathlib import Path

import numpy as np

from phantom_jax.core.errors import UserError, make_unknown_name_error
from phantom_jax.data.images.image_files import append_box, split_box
from phantom_jax.data.sources import column_roles, multi_label
from phantom_jax.data.sources.arrow_files import read_arrow_table
from phantom_jax.data.sources.column_roles import parse_flag
from phantom_jax.data.sources.name_normalization import (
    SPLIT_NAMES,
    UNLABELED,
    parse_label,
    parse_metadata_value,
    parse_split_name,
)
from phantom_jax.data.sources.path_resolution import (
    ANNOTATION_DIRECTORY_NAMES,
    PathResolver,
    resolve_cell_path,
)
from phantom_jax.data.sources.scanning import scan_directory
from phantom_jax.data.sources.table_readers import (
    ARROW_SUFFIXES,
    RawTable,
    get_format_name,
    read_raw_table,
)
from phantom_jax.data.table import TEST, TRAIN, ReadOptions, SourceListing, Table

MODEL_LABELED = "model-labelled"  # In the `source` column of the table that labeling writes.

_NUMBER = re.compile(r"-?\d*\.?\d+(?:[eE][+-]?\d+)?")


def read_manifest(path: Path, options: ReadOptions = ReadOptions()) -> SourceListing:  # noqa: B008
    """Returns the images that the table at `path` lists, which may be in any directory."""
    table = read_manifest_table(path, options)
    roles = column_roles.assign_column_roles(table, path, options, infer_label=True)
    return parse_manifest_rows(table, roles, path, options)


def read_manifest_table(path: Path, options: ReadOptions) -> RawTable:
    """Returns the header and cells of the table at `path`, without interpreting them."""
    if path.suffix.lower() in ARROW_SUFFIXES:
        return read_arrow_table(path, options.columns)
    return read_raw_table(path, lambda cell: column_roles.is_path_header(cell, options.columns))


def parse_manifest_rows(
    table: RawTable,
    roles: column_roles.ColumnRoles,
    path: Path,
    options: ReadOptions,
    resolver: PathResolver | None = None,
) -> SourceListing:
    """Converts a table's cells to paths, labels, splits and metadata.

    Args:
        table: The header and rows.
        roles: The column indices of each role.
        path: The table's file. Relative image paths start from its directory.
        options: Whether labels are required, and the explicit column names.
        resolver: Finds images that are not at their listed path. By default, it searches the
            table's directory.

    Returns:
        One row per label of each table row, and a description of the columns used.
    """
    metadata = {
        role: list(map(parse_metadata_value, table.get_column(roles[role][0])))
        for role in roles.keys() & {"domain", "camera", "group"}
    }
    splits = [table.default_split] * len(table.rows)
    if "split" in roles:
        splits = _parse_splits(table, roles["split"][0], path)
    label_lists = _parse_labels(table, roles, path, options)
    if "source" in table.header:  # Scores against a model's own labels would be inflated.
        for index, cell in enumerate(table.get_column(table.header.index("source"))):
            if cell == MODEL_LABELED:
                label_lists[index] = []
    files = _resolve_files(table, roles["path"][0], splits, path, resolver)
    if "bbox" in roles:
        files = list(map(append_box, files, parse_boxes(table, roles["bbox"], path)))
    if not options.require_labels:
        label_lists = [["|".join(labels)] for labels in label_lists]
    label_lists = [labels or [""] for labels in label_lists]
    images = Table.from_paths(files, split=splits, **metadata)
    images = images[np.repeat(np.arange(len(images)), list(map(len, label_lists)))]
    images = images.replace(label=[label for labels in label_lists for label in labels])
    is_unlabeled = images.split == UNLABELED
    images.label[is_unlabeled] = images.split[is_unlabeled] = ""
    assignments = ", ".join(
        f"{role}={'+'.join(table.header[i] for i in x) if len(x) < 5 else 'one-hot columns'}"
        for role, x in roles.items()
    )
    encoding = table.guessed_encoding and f" (as {table.guessed_encoding} text)"
    source = f"as {get_format_name(path)} from {path.name}{encoding}"
    return SourceListing(images, f"{source}, with {assignments}")


def _resolve_files(
    table: RawTable, column: int, splits: list[str], path: Path, resolver: PathResolver | None
) -> list[str]:
    """Returns each row's absolute path, searching for the files that are not where listed."""
    cells = table.get_column(column)
    if "" in cells:
        line = list(table.rows)[cells.index("")]
        raise UserError(f"Line {line} of {path} has no path. Add one, or remove the row.")
    files = [resolve_cell_path(cell, path.parent) for cell in cells]
    missing = [i for i, file in enumerate(files) if not os.path.isfile(split_box(file)[0])]  # noqa: PTH113
    if not missing:
        return files
    is_beside_images = path.parent.name.lower() in ANNOTATION_DIRECTORY_NAMES
    image_root = path.parent.parent if is_beside_images else path.parent
    resolver = resolver or PathResolver(scan_directory(image_root).get_image_paths())
    # Rows that list different directories must not resolve to the same file.
    listed_directories = dict.fromkeys(set(files) - {files[index] for index in missing}, "")
    for index in missing:
        name, box = split_box(cells[index])
        match = resolver.find(name, path.name, splits[index] or parse_split_name(path.stem).split)
        directory = os.path.dirname(name.replace("\\", "/"))  # noqa: PTH120
        if match and (
            listed_directories.setdefault(match, directory) == directory or not directory
        ):
            files[index] = append_box(match, box)
    return files


def _parse_splits(table: RawTable, column: int, path: Path) -> list[str]:
    """Parses split names, or a Boolean column such as `is_train`."""
    cells, name = table.get_column(column), column_roles.normalize_column_name(table.header[column])
    if name.startswith("is") and (true_split := parse_split_name(name[2:]).split):
        false_split = TEST if true_split == TRAIN else TRAIN
        return [true_split if parse_flag(cell) else false_split for cell in cells]
    for cell in sorted(set(cells)):
        if parse_metadata_value(cell) and not parse_split_name(cell).split:
            raise make_unknown_name_error(f"split in {path.name}:", cell, SPLIT_NAMES)
    return [parse_split_name(cell).split for cell in cells]


def _parse_labels(
    table: RawTable, roles: column_roles.ColumnRoles, path: Path, options: ReadOptions
) -> list[list[str]]:
    """Returns the labels of each row, from one or more columns of names or one-hot columns."""
    columns, setting = roles.get("label", []), column_roles.parse_column_setting(options.columns)
    if "label" not in setting and column_roles.has_class_name_headers(table, columns, path):
        names = {index: parse_label(table.header[index]) for index in columns}
        return [
            [name for index, name in names.items() if parse_flag(row[index])]
            for row in table.rows.values()
        ]
    label_lists: list[list[str]] = [[] for _ in table.rows]
    for index in columns:
        cells = table.get_column(index)
        parsed = {cell: parse_label(cell) for cell in set(cells)}
        lists = multi_label.parse_label_lists(parsed.values())
        if options.require_labels and ("tag" in setting or "label" not in setting):
            plain_cells = {cell for cell, labels in lists.items() if labels == [cell]}
            name = table.header[index]
            compound = multi_label.split_compound_labels(plain_cells, name, options.is_reid)
            if compound and "tag" not in setting:
                row = next(row for row, cell in enumerate(cells) if parsed[cell] in compound)
                image = f"{table.get_column(roles['path'][0])[row]} (line {list(table.rows)[row]})"
                labels = compound[parsed[cells[row]]]
                raise multi_label.make_multi_label_error(path, image, labels, options, name)
            lists |= compound
        for labels, cell in zip(label_lists, cells, strict=True):
            labels += lists.get(parsed[cell], [])
    return label_lists


def parse_boxes(table: RawTable, columns: list[int], path: Path) -> list[tuple[float, ...]]:
    """Returns each row's `(x, y, width, height)`, or an empty tuple if it has no box."""
    meaning = column_roles.find_box_columns(table.header)[1] if columns[1:] else "corner"
    texts = [" ".join(parse_metadata_value(row[i]) for i in columns) for row in table.rows.values()]
    # Within one column, a comma separates the numbers.
    marks = _infer_number_marks(" ".join(texts), path) if columns[1:] else {}
    boxes = []
    for line, text in zip(table.rows, texts, strict=True):
        box = tuple(map(float, _NUMBER.findall(text.translate(marks))))
        if len(box) not in (0, 4) or not all(map(math.isfinite, box)):
            raise UserError(
                f"Line {line} of {path} has the bbox '{text[:80]}'. Write x, y, width and height."
            )
        if box and meaning == "corners":
            box = (*box[:2], box[2] - box[0], box[3] - box[1])
        elif box and meaning == "center":
            box = (box[0] - box[2] / 2, box[1] - box[3] / 2, *box[2:])
        boxes.append(box)
    return boxes


def _infer_number_marks(text: str, path: Path) -> dict[int, str]:
    """Returns the `str.translate` table that removes digit grouping and decimal commas."""
    if not (ambiguous := re.search(r"\d+,\d+", text)):
        return {}
    decimal_marks = re.findall(r"([.,])(?!\d{3}\b)\d", text) + re.findall(r"\b0([.,])\d", text)
    if not decimal_marks:
        raise UserError(
            f"The box coordinate '{ambiguous[0]}' in {path} may have a decimal comma or a "
            "thousands separator. Write it with a decimal point, or without the separator."
        )
    if "," not in decimal_marks:
        return {ord(","): ""}
    return {ord(","): ".", ord("."): "." if "." in decimal_marks else ""}
