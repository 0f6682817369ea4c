"""The fraction of a CPU training step during which each kind of operation runs, by XLA's trace."""

import tempfile
import timeit
from pathlib import Path

from benchmarks.processes import measure_function
from benchmarks.speed.phantom import make_step_function
from benchmarks.speed.workloads import Workload

# Name prefixes of XLA's library kernels, and our calls that it may not fuse.
OPERATION_PREFIXES = {"Matrix products and sums": "ynn_", "Gathers and pooling": "jit_"}
HEADER = ["Model", *OPERATION_PREFIXES]
STEPS = 5


def measure_rows(context):
    for workload in context.workloads if context.machine.backend == "cpu" else ():
        fractions = measure_function(
            f"{__name__}:profile_step", workload, context.get_training_directory(workload)
        ).result
        yield workload.title, *(f"{fraction:.0%}" for fraction in fractions)


def profile_step(workload, image_directory):
    from phantom_jax.core.process import prepare_process

    prepare_process()
    import jax

    workload = Workload(*workload)
    step = make_step_function(workload, image_directory, workload.method)
    step()
    with tempfile.TemporaryDirectory() as directory:
        with jax.profiler.trace(directory):
            total_seconds = timeit.timeit(step, number=STEPS)
        [file] = Path(directory).rglob("*.xplane.pb")
        planes = jax.profiler.ProfileData.from_file(str(file)).planes
    events = [event for plane in planes for line in plane.lines for event in line.events]
    events = [event for event in events if "hlo_op" in dict(event.stats)]
    event_groups = (
        [event for event in events if event.name.startswith(x)] for x in OPERATION_PREFIXES.values()
    )
    return [_sum_busy_seconds(x) / total_seconds for x in event_groups]


def _sum_busy_seconds(events):
    """Returns the length of the union of the events' intervals. Independent operations overlap."""
    total = latest_end = 0
    for event in sorted(events, key=lambda event: event.start_ns):
        total += max(event.end_ns - max(event.start_ns, latest_end), 0)
        latest_end = max(latest_end, event.end_ns)
    return total / 1e9
