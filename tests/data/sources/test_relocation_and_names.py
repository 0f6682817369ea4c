from pathlib import Path

from phantom_jax.data.images.digests import compute_digests
from phantom_jax.data.sources.name_normalization import normalize_name
from phantom_jax.data.sources.relocation import infer_relocation
from tests.helpers import write_class_directories


def test_relocation_finds_a_moved_project_and_a_renamed_data_directory(tmp_path):
    data = write_class_directories(tmp_path / "project" / "data", count=5)
    paths = sorted(map(str, data.rglob("*.png")))
    digests, project = compute_digests(paths), data.parent.rename(tmp_path / "moved")
    for recorded_digests in (digests, ()):
        move = infer_relocation(paths, project / "run", recorded_digests)
        assert move(str(data)) == str(project / "data")
    project = project.rename(data.parent)
    write_class_directories(project / "decoy", count=5, seed=1)
    data.rename(project / "renamed")
    Path(paths[0].replace(str(data), str(project / "renamed"))).unlink()
    assert infer_relocation(paths, project / "run", digests)(str(data)) == str(project / "renamed")


def test_lone_surrogates_are_escaped():
    assert normalize_name("a\ud800\udcff") == "a\\ud800\\xff"
