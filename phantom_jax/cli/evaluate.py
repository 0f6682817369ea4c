"""Evaluates a finished run on its test split, or on other data."""

from phantom_jax.core.logging import print_summary
from phantom_jax.pipeline.finished_runs import evaluate_run
from phantom_jax.report.summary import describe_skipped
from phantom_jax.storage.run_directory import RunDirectory
from phantom_jax.tasks.classification.summary import describe_failing_classes, describe_worst_class
from phantom_jax.tasks.registry import get_task


def run(workdir: str, rerank: bool, overrides: dict[str, str]) -> None:
    """Runs `phantom-jax evaluate`."""
    result = evaluate_run(RunDirectory(workdir), overrides, rerank)
    output_directory = result.directory.path
    file_names = sorted(path.name for path in output_directory.iterdir())
    leaked_count = result.results["images_trained_on"]
    print_summary(
        failing=describe_failing_classes(result.results),
        test=get_task(result.config.task).describe_scores(result.results),
        worst=describe_worst_class(result.results),
        skipped=describe_skipped(result.dataset.skipped),
        overlap=f"the model was trained on {leaked_count:,} of these images"
        if leaked_count
        else "",
        outputs=f"{output_directory}: {', '.join(file_names)}",
    )
