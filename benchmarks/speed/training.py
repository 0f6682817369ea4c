"""Training from JPEG files. Other seconds are start-up, decoding, compiling and finishing."""

import statistics

from benchmarks.processes import measure_function
from benchmarks.speed.peers import get_torch_options
from benchmarks.speed.workloads import EPOCHS
from phantom_jax.storage.training_log import read_log

HEADER = ["Model", "Implementation", "Images/s", "Speedup", "Of peak", "Other, s", "Peak GB"]


def measure_rows(context):
    machine = context.machine
    for workload in context.workloads:
        image_directory = context.get_training_directory(workload)
        (run, measurement) = context.train_once(workload)
        our_speed = statistics.median(
            r["images_per_second"] for r in read_log(run) if r["epoch"] > 1
        )
        name = "phantom_jax"
        if machine.backend != "cpu" or context.tiny:
            methods = [workload.method]
            [step] = measure_function(
                "benchmarks.speed.phantom:measure_step_seconds", workload, image_directory, methods
            ).result
            name += f", device idle {max(1 - our_speed * step / workload.batch_size, 0):.0%}"
        implementations = {name: (our_speed, machine.precision, measurement)}
        for name, options in get_torch_options(machine.backend).items():
            measurement = measure_function(
                "benchmarks.speed.torch_peer:train", workload, image_directory, options
            )
            speed, flops = measurement.result
            implementations[name] = (
                speed,
                "bfloat16" if "bfloat16" in options else "float32",
                measurement,
            )
        for name, (speed, precision, measurement) in implementations.items():
            training_seconds = EPOCHS * workload.steps * workload.batch_size / speed
            yield (
                workload.title,
                name,
                f"{speed:,.0f}",
                f"{our_speed / speed:.2f}x",
                f"{speed * flops / machine.peaks[precision]:.0%}",
                f"{measurement.seconds - training_seconds:.0f}",
                f"{measurement.peak_memory_gb:.1f}",
            )
