"""Tables of a sweep's results: mean scores, paired differences, and each row's method."""

import dataclasses
import math
import statistics
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from phantom_jax.config.options import Options
from phantom_jax.methods import METHODS
from phantom_jax.ops import augmentation
from phantom_jax.report.latex import format_latex_table
from phantom_jax.report.markdown import format_markdown_table
from phantom_jax.sweeps import Cell, Sweep

# Added to a sweep's scores if any of its runs has them.
_UNCERTAINTY_SCORES = {"ECE": "ece", "error AUROC": "error_auroc"}


class SweepRun(NamedTuple):
    """One run, with its resolved `options`. `results` is None if it failed."""

    cell: Cell
    options: Options
    results: Mapping[str, Any] | None


@dataclasses.dataclass
class Entry:
    """One score in one row and column.

    Attributes:
        values: The score, by seed.
        differences: The score minus that of the first row, for each seed that both have.
    """

    score: str
    row: str
    column: str
    values: dict[Any, float] = dataclasses.field(default_factory=dict)
    differences: list[float] = dataclasses.field(default_factory=list)
    failure_count: int = 0

    @property
    def heading(self) -> str:
        return self.column or self.score


class Section(NamedTuple):
    """A table of formatted cells."""

    title: str
    header: list[str]
    rows: list[list[str]]


def collect_entries(sweep: Sweep, runs: Sequence[SweepRun]) -> list[Entry]:
    """Groups the scores of `runs` by score, row and column."""
    scores = dict(sweep.scores)
    for title, dotted_key in _UNCERTAINTY_SCORES.items():
        if any(_get_score(run.results, dotted_key) is not None for run in runs):
            scores.setdefault(title, dotted_key)
    entries: dict[tuple[str, str, str], Entry] = {}
    for title, dotted_key in scores.items():
        for cell, _, results in runs:
            key = title, cell.row, cell.column
            entry = entries.setdefault(key, Entry(*key))
            entry.failure_count += results is None
            if (value := _get_score(results, dotted_key)) is not None:
                entry.values[cell.parameters.get("seed")] = value
    for entry in entries.values():
        baseline = entries[entry.score, runs[0].cell.row, entry.column]
        if baseline is not entry:
            seeds = entry.values.keys() & baseline.values.keys()
            entry.differences = [entry.values[seed] - baseline.values[seed] for seed in seeds]
    return list(entries.values())


def make_csv_columns(entries: list[Entry]) -> dict[str, list[Any]]:
    """Returns the columns of `table.csv`."""
    return {
        "variant": [entry.row for entry in entries],
        "column": [entry.heading for entry in entries],
        "mean": [_compute_mean(entry.values.values()) for entry in entries],
        "deviation": [_compute_std(entry.values.values()) for entry in entries],
        "failed": [entry.failure_count for entry in entries],
        "runs": [len(entry.values) for entry in entries],
        "score": [entry.score for entry in entries],
        "difference": [_compute_mean(entry.differences) for entry in entries],
        "standard_error": [_compute_standard_error(entry.differences) for entry in entries],
    }


def make_sections(sweep: Sweep, runs: Sequence[SweepRun]) -> list[Section]:
    """Returns the tables of means and paired differences, then one of each row's method."""
    all_entries = collect_entries(sweep, runs)
    scores = list(dict.fromkeys(entry.score for entry in all_entries))
    # Without crossed keys, the scores are the columns of a single table.
    has_crossed_keys = any(entry.column for entry in all_entries)
    sections = []
    for table_scores in [[score] for score in scores] if has_crossed_keys else [scores]:
        entries = [entry for entry in all_entries if entry.score in table_scores]
        name = ", ".join(table_scores)
        name = name[0].upper() + name[1:]
        is_main = table_scores[0] in sweep.scores
        title = f"{name}, in percent: mean ± deviation over seeds"
        sections.append(_make_mean_section(title, entries, sweep if is_main else Sweep()))
        if is_main and any(entry.differences for entry in entries):
            sections.append(_make_difference_section(name, entries))
    methods: dict[str, list[str]] = {}
    for run in runs:
        methods.setdefault(run.cell.row, []).append(describe_additions(run.options))
    rows = [[row, " | or: ".join(dict.fromkeys(texts))] for row, texts in methods.items()]
    return [*sections, Section("What each row trains", ["", "Method, head and additions"], rows)]


def describe_additions(options: Options) -> str:
    """Describes the method, its head, and each option that takes effect beyond the plain method."""
    if "auto" in (options.model.head, options.model.tuning):
        return "unknown, since it failed"
    head = METHODS[options.method].head or options.model.head
    if head in ("probe", "whitened"):
        effect = ", which cleans labels and boosts rare classes" if head == "probe" else ""
        return f"the closed-form {head} head{effect}, in place of {options.method}"
    is_fine_tuned = options.model.tuning == "full"
    has_mean_loss = options.method == "phantom" and options.phantom.own_weight
    additions = {
        "Mixup": options.mix.mixup,
        "label correction": options.train.correct_labels,
        "a cross-entropy on the image's own mean": has_mean_loss,
        "weight masks": options.model.masked,
        "averaged weights": options.train.weights == "average",
        "early stopping": options.train.weights == "best",
        options.mix.style: is_fine_tuned and options.mix.style != "none",
    }
    names = ", ".join(name for name, is_enabled in additions.items() if is_enabled)
    augmentations = augmentation.describe_augmentation(options.augment)
    inputs = augmentations if is_fine_tuned else "frozen features"
    return f"{options.method}, {head} head, {inputs}; adds {names or 'nothing'}"


def format_markdown(sweep: Sweep, sections: list[Section]) -> str:
    """Returns the content of `table.md`."""
    tables = [
        f"{title}\n\n{format_markdown_table(header, rows)}" for title, header, rows in sections
    ]
    return "\n\n".join(filter(None, [*tables, _format_notes(sweep)])) + "\n"


def format_latex(sweep: Sweep, sections: list[Section]) -> str:
    """Returns the content of `table.tex`. The notes go into the first caption."""
    tables = (
        format_latex_table(f"{title}. {'' if index else _format_notes(sweep)}", header, rows)
        for index, (title, header, rows) in enumerate(sections)
    )
    return "\n\n".join(tables) + "\n"


def _format_notes(sweep: Sweep) -> str:
    return f"{'Published figures are in brackets.' if sweep.published else ''} {sweep.note}".strip()


def _make_mean_section(title: str, entries: list[Entry], sweep: Sweep) -> Section:
    columns = list(dict.fromkeys(entry.heading for entry in entries))
    header = [*columns, "average"] if sweep.average else columns
    rows = []
    for name in dict.fromkeys([*(entry.row for entry in entries), *sweep.published]):
        measured, means = {}, []
        for entry in (entry for entry in entries if entry.row == name):
            measured[entry.heading] = _format_mean(entry.values.values(), _compute_std)
            if entry.failure_count:
                measured[entry.heading] += f" [{entry.failure_count} failed]"
            elif entry.values:
                means.append(_compute_mean(entry.values.values()))
        if len(means) == len(columns):
            measured["average"] = f"{100 * statistics.fmean(means):.2f}"
        published = {key: f"({value})" for key, value in sweep.published.get(name, {}).items()}
        cells = [f"{measured.get(key, '')} {published.get(key, '')}".strip() for key in header]
        rows.append([name if measured else f"{name}, not run", *cells])
    return Section(title, ["", *header], rows)


def _make_difference_section(score_name: str, entries: list[Entry]) -> Section:
    baseline = entries[0].row
    rows: dict[str, dict[str, str]] = {}
    for entry in entries:
        if entry.row != baseline:
            text = _format_mean(entry.differences, _compute_standard_error, sign="+")
            rows.setdefault(entry.row, {})[entry.heading] = text
    title = f"{score_name}, less that of {baseline} on the same seeds: mean ± standard error"
    header = ["", *next(iter(rows.values()))]
    return Section(title, header, [[name, *cells.values()] for name, cells in rows.items()])


def _format_mean(values: Collection[float], spread: Callable[..., float], sign: str = "") -> str:
    """Formats "mean ± spread" in percent. A single value has no spread."""
    mean = f"{100 * _compute_mean(values):{sign}.2f}" if values else ""
    return f"{mean} ± {100 * spread(values):.2f}" if len(values) > 1 else mean


def _compute_mean(values: Collection[float]) -> float:
    return statistics.fmean(values) if values else math.nan


def _compute_std(values: Collection[float]) -> float:
    return statistics.stdev(values) if len(values) > 1 else math.nan


def _compute_standard_error(values: Collection[float]) -> float:
    return _compute_std(values) / math.sqrt(len(values) or 1)


def _get_score(results: Any, dotted_key: str) -> float | None:
    for name in dotted_key.split("."):
        results = None if results is None else results.get(name)
    return results
