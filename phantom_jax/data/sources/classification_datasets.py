"""Reads RAF-DB and the PACS split lists. Office-Home and plain PACS are domain directories."""

import re
from pathlib import Path

from phantom_jax.core.errors import UserError
from phantom_jax.data.sources.scanning import find_dataset_root
from phantom_jax.data.sources.table_readers import read_list_file
from phantom_jax.data.table import TEST, TRAIN, VALIDATION, SourceListing, Table

_RAF_CLASSES = ("surprise", "fear", "disgust", "happiness", "sadness", "anger", "neutral")
_RAF_LABEL_FILE = "EmoLabel/list_patition_label.txt"  # Sic.
_RAF_ROW = re.compile(r"((train|test)_\d+)\.jpg\s+([1-7])")
_RAF_FILE_NAME = re.compile(r"(train|test)_\d+_aligned\.jpg")
_PACS_LIST_FILE = "splits/art_painting_train_kfold.txt"
_PACS_ROW = re.compile(r"(([^/]+)/([^/]+)/[^/]+?)\s+\d+")


def read_classification_dataset(root: Path) -> SourceListing | None:
    """Reads RAF-DB, or PACS with split lists, at most two levels below `root`; else None."""
    if directory := find_dataset_root(root, [_RAF_LABEL_FILE]):
        rows = read_list_file(directory / _RAF_LABEL_FILE, _RAF_ROW)
        table = Table.from_paths(
            [str(directory / "Image" / "aligned" / f"{row[1]}_aligned.jpg") for row in rows],
            label=[_RAF_CLASSES[int(row[3]) - 1] for row in rows],
            split=[TRAIN if row[2] == "train" else TEST for row in rows],
        )
        return SourceListing(table, "as RAF-DB")
    if directory := find_dataset_root(root, [_PACS_LIST_FILE]):
        return SourceListing(_read_pacs(directory), "as PACS, by its split lists")
    return None


def apply_raf_db_class_names(table: Table) -> Table:
    """Replaces the labels 1 to 7 by class names if `table` is RAF-DB in class directories."""
    class_names = {str(index): name for index, name in enumerate(_RAF_CLASSES, 1)}
    file_matches = (_RAF_FILE_NAME.fullmatch(Path(path).name) for path in table.path)
    if set(table.label) <= set(class_names) and all(file_matches):
        return table.replace(label=[class_names[label] for label in table.label])
    return table


def _read_pacs(root: Path) -> Table:
    """Reads the train and crossval lists. A domain's test list is their union, so it is unused."""
    candidates = (root, root / "images", root / "kfold")
    image_root = next((path for path in candidates if (path / "photo").is_dir()), None)
    if image_root is None:
        raise UserError(f"{root} has PACS's split lists but no domain directories. Add them.")
    rows = [
        (str(image_root / row[1]), row[2], row[3], split)
        for name, split in (("train", TRAIN), ("crossval", VALIDATION))
        for list_file in sorted((root / "splits").glob(f"[!.]*_{name}_kfold.txt"))
        for row in read_list_file(list_file, _PACS_ROW)
    ]
    paths, domains, labels, splits = zip(*rows, strict=True)
    return Table.from_paths(paths, label=labels, domain=domains, split=splits)
