import pytest

from phantom_jax.core.errors import UserError
from tests.helpers import run_cli


@pytest.mark.slow
def test_output_must_not_be_a_run_file_or_have_another_format(
    image_directory, finished_run, tmp_path, monkeypatch
):
    arguments = "predict", f"--model={finished_run}", f"--input={image_directory}"
    with pytest.raises(UserError, match="belongs to the run"):
        run_cli(*arguments, f"--output={finished_run}/splits.csv")
    with pytest.raises(UserError, match=r"Use --output=.*x\.csv"):
        run_cli(*arguments, f"--output={tmp_path}/x.xlsx")
    run_cli(*arguments, f"--output={tmp_path}/x.csv")
    # Overwriting an earlier output does not depend on the cache.
    monkeypatch.setenv("PHANTOM_JAX_CACHE", str(tmp_path / "empty"))
    run_cli(*arguments, f"--output={tmp_path}/x.csv")
