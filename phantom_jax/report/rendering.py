"""Renders templates to self-contained HTML files, with no scripts and no network requests."""

import collections
from pathlib import Path
from typing import Any

import jinja2

from phantom_jax.core.files import atomic_write
from phantom_jax.report import charts
from phantom_jax.tasks.intervals import format_interval
from phantom_jax.tasks.sections import EmbeddingPlot, LineChart


def write_page(template: str, values: dict[str, Any], path: Path) -> None:
    """Renders a template to `path`.

    Args:
        template: A file name in `templates/`.
        values: The template's variables. Charts and image cards are `tasks.sections` objects.
        path: The output file.

    Raises:
        jinja2.UndefinedError: If the template uses a variable or attribute that is missing.
    """
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("phantom_jax.report"),
        undefined=jinja2.StrictUndefined,
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"percent": "{:.1%}".format, "count": "{:,}".format}
    environment.globals |= {
        "format_interval": format_interval,
        "shorten_path": lambda path: "/".join(Path(path).parts[-3:]),
        "render_thumbnail": charts.render_thumbnail,
        "render_line_chart": _render_line_chart,
        "render_embedding_plot": _render_embedding_plot,
    }
    html = environment.get_template(template).render(values)
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(html, encoding="utf-8", errors="backslashreplace")


def _render_line_chart(chart: LineChart) -> str:
    return charts.render_line_chart(chart.lines, chart.x_label, chart.y_label, chart.diagonal)


def _render_embedding_plot(plot: EmbeddingPlot) -> tuple[str, dict[str, str]]:
    """Returns a data URI and the colors of the most frequent labels. Other labels are gray.

    Both are empty if all embeddings are equal, since t-SNE is undefined then.
    """
    if (plot.embeddings == plot.embeddings[:1]).all():
        return "", {}
    label_counts = collections.Counter(plot.labels).most_common(len(charts.COLORS))
    legend = dict(zip(sorted(label for label, _ in label_counts), charts.COLORS, strict=False))
    colors = [legend.get(label, charts.GRAY) for label in plot.labels]
    return charts.render_embedding_plot(plot.embeddings, colors, plot.is_error), legend
