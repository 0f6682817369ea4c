"""Recalibrates a finished run, for another target or on trusted labels."""

from phantom_jax.core.logging import print_summary
from phantom_jax.pipeline.finished_runs import calibrate_run
from phantom_jax.pipeline.summaries import describe_result
from phantom_jax.storage.run_directory import RunDirectory


def run(workdir: str, overrides: dict[str, str]) -> None:
    """Runs `phantom-jax calibrate`."""
    print_summary(**describe_result(calibrate_run(RunDirectory(workdir), overrides)))
