"""Atomic writes: undecodable names, Windows rename rules, and full disks."""

import errno
import json
import os
import re
from pathlib import Path

import pytest

from phantom_jax.core.errors import DiskFullError, UserError
from phantom_jax.core.files import atomic_write, write_csv, write_json
from phantom_jax.data.sources.table_readers import read_columns
from tests.core.helpers import limit_file_size
from tests.helpers import read_csv


def test_undecodable_file_names_round_trip_through_csv_and_json(tmp_path):
    columns = {"path": [os.fsdecode(b"/data/caf\xe9/\xff.png"), "/data/café.png", "=\udc80"]}
    write_csv(tmp_path / "a.csv", columns)
    write_json(tmp_path / "a.json", columns)
    assert read_columns(tmp_path / "a.csv") == columns
    assert json.loads((tmp_path / "a.json").read_text("utf-8")) == columns
    write_csv(tmp_path / "a.csv", {"label": ["a\ud800"]})
    assert read_csv(tmp_path / "a.csv") == [{"label": r"a\ud800"}]


def test_atomic_write_follows_windows_rename_rules(tmp_path, monkeypatch):
    def replace_unless_existing(source, destination):
        if destination.exists():
            raise PermissionError(errno.EACCES, "Access is denied")
        return source.rename(destination)

    monkeypatch.setattr(Path, "replace", replace_unless_existing)
    (tmp_path / "export").mkdir()
    with atomic_write(tmp_path / "export") as temporary:
        write_csv(temporary / "open.csv", {"label": ["old"]})
    with pytest.raises(UserError, match=r"open\.csv: Access is denied\. Close any program"):
        write_csv(tmp_path / "export" / "open.csv", {"label": ["new"]})
    assert read_csv(tmp_path / "export" / "open.csv") == [{"label": "old"}]


@pytest.mark.parametrize("write", [write_csv, write_json])
def test_full_disk_error_names_file_and_keeps_previous_content(write, tmp_path):
    path = tmp_path / "output"
    write(path, {"label": ["old"]})
    previous = path.read_bytes()
    with pytest.raises(DiskFullError, match=re.escape(f"write {path}:")), limit_file_size(100):
        write(path, {"label": ["new"] * 100})
    assert path.read_bytes() == previous and list(tmp_path.iterdir()) == [path]


def test_full_disk_error_omits_temporary_directory(tmp_path):
    path = tmp_path / "export" / "model.json"
    with (
        pytest.raises(DiskFullError, match=re.escape(f"write {path}:")),
        limit_file_size(0),
        atomic_write(path.parent) as temporary,
    ):
        write_json(temporary / path.name, {})
    assert not list(tmp_path.iterdir())
