"""Corrections apply to the image that they were made for, after moves, renames and deletions."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from phantom_jax.core.errors import UserError
from phantom_jax.core.files import write_csv
from phantom_jax.data.corrections import (
    compute_row_checksum,
    make_decision_columns,
    read_corrections,
)
from phantom_jax.storage.run_directory import RunDirectory
from tests.data.helpers import load_dataset
from tests.helpers import write_class_directories, write_image


def load_changes(data, corrections):
    """Returns the labels that differ from their directory names, with None for dropped images."""
    dataset = load_dataset(data, corrections=corrections)
    labels = dict(zip(dataset.table.path, dataset.get_training_labels(), strict=True))
    return {
        path.relative_to(data).as_posix(): labels.get(str(path))
        for path in data.rglob("*.png")
        if labels.get(str(path)) != path.parent.name
    }


def write_run(data, directory, decisions, has_digests=True, corrections=""):
    """Writes the tables of a reviewed run. Without digests, they are in format 2."""
    run, dataset = RunDirectory(directory), load_dataset(data, corrections=corrections)
    table = dataset.table.replace(label=dataset.get_training_labels())
    run.write_splits(table, table.label)
    run.config.touch()
    run.write_corrections(dataset)
    issues = {"path": table.path, "label": table.label, "suggested": table.label}
    issues["check"] = [compute_row_checksum(label, label) for label in table.label]
    decisions = {str(data / name): label for name, label in decisions.items()}
    if has_digests:
        run.write_label_issues(issues, table)
        write_csv(run.decisions, make_decision_columns(decisions, table))
    else:
        write_csv(run.label_issues, issues)
        actions = ["new" if label else "drop" for label in decisions.values()]
        labels = [label or "" for label in decisions.values()]
        write_csv(run.decisions, {"path": decisions, "decision": actions, "new_label": labels})
    if not decisions:
        run.decisions.unlink()
    return run


@pytest.fixture
def data(tmp_path):
    return write_class_directories(tmp_path / "project" / "data", count=5)


@pytest.mark.parametrize("cell", ["{other}/red/0.png", "other/red/0.png"])
@pytest.mark.parametrize("is_deleted", [False, True])
def test_row_does_not_match_different_image_with_same_file_name(data, tmp_path, cell, is_deleted):
    other = write_class_directories(tmp_path / "other", count=5, seed=1)
    write_csv(tmp_path / "fixes.csv", {"path": [cell.format(other=other)], "label": ["blue"]})
    if is_deleted:
        shutil.rmtree(other)
    with pytest.raises(UserError, match="not in the data"):
        load_dataset(data, corrections=tmp_path / "fixes.csv")


def test_row_matches_by_content_or_by_path_relative_to_data(data, tmp_path):
    copy = shutil.copy(data / "red/3.png", write_image(tmp_path / "other/red/0.png", 0))
    write_csv(tmp_path / "fixes.csv", {"path": [copy, "green/1.png"], "label": ["blue"] * 2})
    assert load_changes(data, tmp_path / "fixes.csv") == dict.fromkeys(
        ["red/3.png", "green/1.png"], "blue"
    )


@pytest.mark.parametrize("has_digests", [True, False])
class TestRunDecisions:
    def test_decisions_for_another_dataset_are_rejected(self, data, tmp_path, has_digests):
        run = write_run(data, tmp_path / "run", {"red/0.png": "blue"}, has_digests)
        other = write_class_directories(tmp_path / "other", count=5, seed=1)
        shutil.rmtree(data)
        with pytest.raises(UserError, match="not in the data"):
            load_dataset(other.rename(data), corrections=run.label_issues)

    def test_decisions_follow_moves_renames_and_deletions(self, data, tmp_path, has_digests):
        decisions = {"red/0.png": "blue", "red/1.png": None, "red/2.png": "green"}
        run = write_run(data, tmp_path / "run", decisions, has_digests)
        (data / "red/0.png").rename(data / "green/moved.png")
        (data / "red/1.png").rename(data / "red/0.png")
        (data / "red/4.png").replace(data / "red/2.png")
        data = data.rename(tmp_path / "renamed")
        table = run.label_issues.rename(run.path / "my edits.csv")
        assert load_changes(data, table) == {"green/moved.png": "blue", "red/0.png": None}

    def test_drop_does_not_transfer_to_remaining_duplicate(self, data, tmp_path, has_digests):
        duplicate = Path(shutil.copy(data / "red/0.png", data / "blue/copy.png"))
        first = write_run(data, tmp_path / "first", {"blue/copy.png": None}, has_digests)
        second = write_run(data, tmp_path / "second", {}, corrections=first.label_issues)
        assert load_changes(data, second.label_issues) == {"blue/copy.png": None}
        duplicate.unlink()
        assert load_changes(data, first.label_issues) == {}
        assert load_changes(data, second.label_issues) == {}

    def test_decisions_use_new_name_of_renamed_class(self, data, tmp_path, has_digests):
        decisions = {"red/0.png": "red", "blue/0.png": "red", "green/0.png": "purple"}
        first = write_run(data, tmp_path / "first", decisions, has_digests)
        decisions = {"green/0.png": "purple", "green/1.png": "purple"}  # A keep and a relabel.
        second = write_run(data, tmp_path / "second", decisions, has_digests, first.label_issues)
        (data / "red").rename(data / "crimson")
        expected = {"blue/0.png": "crimson", "green/0.png": "purple"}
        assert load_changes(data, first.label_issues) == expected
        assert load_changes(data, second.label_issues) == expected | {"green/1.png": "purple"}


def test_label_issues_saved_elsewhere_include_the_page_decisions(data, tmp_path):
    run = write_run(data, tmp_path / "run", {"red/0.png": "blue"})
    assert load_changes(data, run.label_issues.rename(tmp_path / "x.csv")) == {"red/0.png": "blue"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("path,label\nred/0.png,blue\nred/1.png,DROP\nred/2.png,red", ["blue", None, "red"]),
        ("path;drop\nred/0.png;\nred/1.png;x", ["red", None, "red"]),
        (
            "path,label,suggested,flagged\nred/0.png,red,blue,TRUE\n"
            "red/1.png,green,blue,True\nred/2.png,red,blue,false",
            ["red", "green", "red"],
        ),
    ],
)
def test_corrections_change_labels_but_not_splits(text, expected, tmp_path):
    (write_class_directories(tmp_path, count=8) / "fixes.csv").write_text(text)
    before, after = (
        load_dataset(tmp_path),
        load_dataset(tmp_path, corrections=tmp_path / "fixes.csv"),
    )
    labels = dict(zip(after.table.path, np.array(after.classes)[after.targets], strict=True))
    assert [labels.get(str(tmp_path / f"red/{n}.png")) for n in range(3)] == expected
    assert list(before.table.split[np.isin(before.table.path, after.table.path)]) == list(
        after.table.split
    )


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("red/0.png,bleu", "Did you mean 'blue'"),
        ("red/9.png,blue", "not in the data"),
        ("red/0.png,red\nred/0.png,blue", "two different"),
    ],
)
def test_invalid_corrections_are_rejected(rows, message, tmp_path):
    (write_class_directories(tmp_path, count=3) / "fixes.csv").write_text(f"path,label\n{rows}")
    with pytest.raises(UserError, match=message):
        load_dataset(tmp_path, corrections=tmp_path / "fixes.csv")


@pytest.mark.parametrize(
    ("edits", "expected"),
    [
        ({}, "red"),
        ({"decision": "Keep", "notes": "a sunset"}, "red"),
        ({"decision": "accept"}, "blue"),
        ({"decision": "drop"}, None),
        ({"new_label": "green"}, "green"),
        ({"label": "green"}, "green"),
        # The label cell is unedited, and the file has since moved to another class.
        ({"label": "green", "check": compute_row_checksum("green", "blue")}, "red"),
        ({"suggested": "green"}, "!edited 'suggested'"),
        ({"correct_label": "green"}, "!'correct_label' that is not understood"),
        ({"new_label": "Green "}, "green"),
        ({"new_label": "purple"}, "purple"),
        ({"new_label": "greem"}, "!Did you mean 'green'"),
        ({"new_label": "greem", "decision": "new"}, "greem"),
        ({"new_label": "ok"}, "!where a class belongs"),
        ({"path": "/before/the/move/a.png", "decision": "accept"}, "blue"),
        ({"decision": "ok"}, "!the decision 'ok'"),
        ({"decision": "keep", "new_label": "green"}, "!two different"),
    ],
)
def test_only_explicit_edits_change_a_flagged_label(edits, expected, tmp_path):
    """An `expected` that starts with "!" is the pattern of an error message."""
    row = {"path": "a.png", "label": "red", "suggested": "blue", "flagged": "True", "decision": ""}
    row |= {"new_label": "", "check": compute_row_checksum("red", "blue")} | edits
    write_csv(path := tmp_path / "issues.csv", {name: [cell] for name, cell in row.items()})
    labels = {(image := str(tmp_path / "a.png")): "red", "b": "blue", "c": "green"}
    if expected and expected.startswith("!"):
        with pytest.raises(UserError, match=expected[1:]):
            read_corrections(path, labels)
    else:
        assert read_corrections(path, labels).get(image, "red") == expected
