"""The phantom's overhead relative to dul, for one step on a batch that is on the device already."""

from benchmarks.processes import measure_function
from benchmarks.speed.timing import time_interleaved
from benchmarks.speed.workloads import Workload

HEADER = ["Model", "dul, ms", "phantom, ms", "Cost"]


def measure_rows(context):
    for workload in context.workloads[:2]:
        image_directory = context.get_training_directory(workload)
        dul, phantom = measure_function(
            f"{__name__}:measure_step_seconds", workload, image_directory, ["dul", "phantom"]
        ).result
        yield (
            workload.title,
            f"{1e3 * dul:.1f}",
            f"{1e3 * phantom:.1f}",
            f"{phantom / dul - 1:+.1%}",
        )


def measure_step_seconds(workload, image_directory, methods):
    from phantom_jax.core.process import prepare_process

    prepare_process()
    steps = [make_step_function(Workload(*workload), image_directory, method) for method in methods]
    return time_interleaved(steps, 80)


def make_trainer(config_name, overrides):
    from phantom_jax.config.request import make_request
    from phantom_jax.pipeline.auto_config import resolve_auto_config, resolve_model_config
    from phantom_jax.pipeline.stages import load_dataset
    from phantom_jax.training.initial_weights import load_initial_weights
    from phantom_jax.training.trainer import Trainer

    config = make_request(config_name, overrides).config
    config = resolve_model_config(config, load_initial_weights(config.model))
    dataset = load_dataset(config)
    return Trainer(resolve_auto_config(config, dataset), dataset)


def make_step_function(workload, image_directory, method):
    import jax

    from phantom_jax.training import devices

    overrides = workload.make_overrides(image_directory) | {"method": method}
    trainer = make_trainer(workload.config, overrides)
    state = devices.replicate(trainer.init_state())
    batch = jax.pmap(lambda batch: batch, devices.AXIS_NAME)(trainer.get_batch(0))

    def run_step():
        nonlocal state
        state, _ = jax.block_until_ready(trainer.train_step(state, batch))

    return run_step
