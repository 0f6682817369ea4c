"""The training curves, as JSON lines and as TensorBoard events."""

import contextlib
import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from phantom_jax.core.files import atomic_write, translate_disk_full

LogFunction = Callable[[int, dict[str, float]], None]

_METRICS_FILE = "metrics.jsonl"


def read_log(directory: Path) -> list[dict[str, float]]:
    """Returns the logged rows, ignoring a truncated last line."""
    path = directory / _METRICS_FILE
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def remove_log(directory: Path) -> None:
    """Deletes the JSON lines and the TensorBoard events."""
    for path in [*directory.glob(_METRICS_FILE), *directory.glob("events.out.tfevents.*")]:
        path.unlink()


@contextlib.contextmanager
def open_log(directory: Path, start_step: int) -> Iterator[LogFunction]:
    """Yields `log(step, values)`, after dropping the rows of any step after `start_step`."""
    from tensorboardX.event_file_writer import EventsWriter  # Slow to import.
    from tensorboardX.proto.event_pb2 import Event

    lines = [json.dumps(row) + "\n" for row in read_log(directory) if row["step"] <= start_step]
    with atomic_write(directory / _METRICS_FILE) as temporary_path:
        temporary_path.write_text("".join(lines))

    # Not SummaryWriter, whose thread dies on a full disk and blocks the run.
    with (
        translate_disk_full(directory),
        contextlib.closing(EventsWriter(str(directory / "events"))) as events,
        (directory / _METRICS_FILE).open("a") as file,
    ):
        events.write_event(Event(step=start_step + 1, session_log={"status": "START"}))

        def log(step: int, values: dict[str, float]) -> None:
            print(json.dumps({"step": step} | values), file=file, flush=True)
            scalars = [{"tag": name, "simple_value": value} for name, value in values.items()]
            events.write_event(Event(wall_time=time.time(), step=step, summary={"value": scalars}))
            events.flush()

        yield log
