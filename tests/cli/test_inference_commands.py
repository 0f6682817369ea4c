"""The `predict`, `evaluate` and `export` commands on a classifier."""

import shutil

import pytest

from phantom_jax.core.errors import UserError
from tests.helpers import (
    CLASS_COLORS,
    read_csv,
    read_results,
    run_cli,
    write_class_directories,
    write_image,
)

pytestmark = pytest.mark.slow


def run_predict(model, source, output):
    run_cli("predict", f"--model={model}", f"--input={source}", f"--output={output}")
    return read_csv(output)


def test_predict_on_an_export_reproduces_the_runs_predictions(finished_run, tmp_path):
    export = tmp_path / "export"
    run_cli("export", f"--workdir={finished_run}", f"--output={export}", "--formats=timm")
    run_predict(export, finished_run / "predictions.csv", tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_bytes() == (finished_run / "predictions.csv").read_bytes()


def test_predict_writes_an_error_row_for_an_unreadable_image(finished_run, tmp_path):
    write_image(tmp_path / "in" / "b.png", 0, CLASS_COLORS["red"], size=(50, 9))
    (tmp_path / "in" / "a.jpg").write_text("not an image")
    unreadable, readable = run_predict(finished_run, tmp_path / "in", tmp_path / "out.csv")
    assert (readable["prediction"], readable["error"]) == ("red", "")
    assert unreadable["prediction"] == ""
    assert unreadable["error"].startswith("unreadable")


def test_only_an_unmodified_output_is_overwritten(finished_run, image_directory, tmp_path):
    output = tmp_path / "out.csv"
    assert len(run_predict(finished_run, image_directory, output)) == 60
    assert len(run_predict(finished_run, image_directory / "red" / "0.png", output)) == 1
    with pytest.raises(UserError, match="is kept"):
        run_predict(finished_run, output, output)
    output.write_text(output.read_text() + "my note")
    with pytest.raises(UserError, match="is kept"):
        run_predict(finished_run, image_directory, output)
    with pytest.raises(UserError, match="not empty"):
        run_cli("export", f"--workdir={finished_run}", f"--output={tmp_path}")
    assert output.read_text().endswith("my note")


def test_evaluate_reproduces_the_run_and_matches_classes_by_name(finished_run, tmp_path):
    run = shutil.copytree(finished_run, tmp_path / "run")
    run_cli("evaluate", f"--workdir={run}")
    assert read_results(run / "evaluations" / "test")["nll"] == read_results(run)["nll"]

    other = write_class_directories(tmp_path / "other", count=4, seed=1)
    (other / "blue").rename(other / "zebra")
    (other / "red").rename(other / "Red")
    run_cli("evaluate", f"--workdir={run}", f"--config.data.path={other}")
    results = read_results(run / "evaluations" / "other")
    assert results["accuracy"] == 1
    assert (results["images"], results["images_of_unknown_classes"]) == (8, 4)
    assert read_results(run) == read_results(finished_run)
