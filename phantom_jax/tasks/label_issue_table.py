"""The columns of `label_issues.csv`."""

from pathlib import Path

import numpy as np

from phantom_jax.data.corrections import compute_row_checksum
from phantom_jax.data.table import Table
from phantom_jax.estimators.label_noise import LabelIssues
from phantom_jax.inference.prediction_columns import round_significant
from phantom_jax.tasks.base import Results

# The report reads these rows from `results.json`, since the user may edit the CSV file.
_MAX_REPORTED_ISSUES = 20


def make_issue_columns(table: Table, issues: LabelIssues) -> tuple[dict[str, np.ndarray], Results]:
    """Formats the `issues` of the rows of `table`, whose suggestions are label names.

    Returns:
        The columns by name, sorted by descending score, and entries for `results.json`.
    """
    order = np.argsort(-issues.score, kind="stable")
    columns = {
        "path": table.path,
        "label": table.label,
        "suggested": issues.suggested,
        "score": round_significant(issues.score),
        "flagged": issues.flagged,
        "decision": np.full(len(table), ""),
        "new_label": np.full(len(table), ""),
        "split": table.split,
        "check": np.array(list(map(compute_row_checksum, table.label, issues.suggested))),
    }
    top_issues = [
        {
            "digest": table.digest[index],
            "file": Path(table.path[index]).name,
            "label": table.label[index],
            "suggested": issues.suggested[index],
        }
        for index in order[:_MAX_REPORTED_ISSUES]
    ]
    results = {"flagged_labels": int(issues.flagged.sum()), "suspects": top_issues}
    return {name: column[order] for name, column in columns.items()}, results
