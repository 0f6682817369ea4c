"""Writes a run's `report.html` from the content that its task returns."""

from typing import Any

from phantom_jax.config.options import Options
from phantom_jax.data.dataset import Dataset
from phantom_jax.inference.model import Model
from phantom_jax.report import summary
from phantom_jax.report.rendering import write_page
from phantom_jax.storage.run_directory import RunDirectory
from phantom_jax.storage.training_log import read_log
from phantom_jax.tasks.base import EvaluationResult, Task
from phantom_jax.tasks.sections import LineChart


def write_report(
    task: Task,
    model: Model,
    dataset: Dataset,
    options: Options,
    run_directory: RunDirectory,
    results: dict[str, Any],
    evaluation: EvaluationResult,
) -> None:
    """Writes `report.html` into `run_directory`.

    Args:
        task: The run's task, which supplies the template and its values.
        model: The calibrated model.
        dataset: The run's images, in all splits.
        options: The run's resolved options.
        run_directory: The run, whose training log is plotted.
        results: The content of `results.json`.
        evaluation: The scored images, and the model's outputs for them.
    """
    content = task.build_report(model, dataset, options, results, evaluation)
    values = content.values | {
        "name": run_directory.path.name,
        "results": results,
        "training_charts": _make_training_charts(read_log(run_directory.path), content.curves),
        "data_summary": summary.describe_data(dataset, options),
        "image_summary": summary.describe_images(options),
        "summary": summary.describe_results(results, dataset, run_directory),
        "next_step": task.choose_next_step(results, run_directory),
        "settings": options.to_flat_dict(),
    }
    write_page(content.template, values, run_directory.report)


def _make_training_charts(
    log: list[dict[str, float]], score_titles: dict[str, str]
) -> dict[str, LineChart]:
    """Returns charts of the loss and of the scores, whose titles are given by log key."""

    def make_chart(titles: dict[str, str], y_label: str) -> LineChart:
        lines = {}
        for key, title in titles.items():
            if records := [record for record in log if key in record]:
                lines[title] = [x["epoch"] for x in records], [x[key] for x in records]
        return LineChart(lines, "epoch", y_label)

    if not log:
        return {}
    return {
        "Training loss": make_chart({"loss": "loss"}, "loss"),
        "Scores during training": make_chart(score_titles, "score, %"),
    }
