"""Times each feature against a baseline, on whichever device is present, and prints the tables.

    pip install ".[peers]"
    python -m benchmarks.speed [TABLE ...] [--tiny] [--model TEXT]

Each implementation runs in its own process. All tables take about an hour on two CPU cores.
"""

import argparse
import importlib
import os
import tempfile
from pathlib import Path

from benchmarks.speed.machine import detect_machine
from benchmarks.speed.workloads import BenchmarkContext
from phantom_jax.report.markdown import format_markdown_table

TABLES = (
    *("encoding", "classify", "startup", "training", "phantom", "inference", "search"),
    *("functions", "galleries", "multiquery", "retrieval", "growth", "profile"),
)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tables", nargs="*", help=f"any of {', '.join(TABLES)}; default: all")
    parser.add_argument("--tiny", action="store_true", help="run a smoke test")
    parser.add_argument(
        "--model", default="", help="time only the models with this in their titles"
    )
    args = parser.parse_args()
    if unknown_tables := set(args.tables) - set(TABLES):
        parser.error(f"unknown tables {sorted(unknown_tables)}; choose from {', '.join(TABLES)}")
    with tempfile.TemporaryDirectory() as temp_directory:
        os.environ["PHANTOM_JAX_CACHE"] = str(Path(temp_directory) / "cache")
        context = BenchmarkContext(Path(temp_directory), detect_machine(), args.tiny, args.model)
        print(context.machine, flush=True)
        for name in args.tables or TABLES:
            table = importlib.import_module(f"benchmarks.speed.{name}")
            rows = [[str(cell) for cell in row] for row in table.measure_rows(context)]
            print(f"\n{table.__doc__}\n\n{format_markdown_table(table.HEADER, rows)}", flush=True)


if __name__ == "__main__":
    main()
