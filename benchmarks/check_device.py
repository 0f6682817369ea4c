"""Checks that the device trains correctly: gradients, bfloat16 and resuming.

    python -m benchmarks.check_device [--tiny]

Without an accelerator it runs on the CPU, with an accelerator's convolution and pooling kernels.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.processes import build_command_line, measure_function

CONFIG_BY_METHOD = {"phantom": "quickstart", "ual": "quickstart_reid"}
# The largest relative errors allowed, for the loss and for all gradients as one vector. Rounding
# moves some units across their ReLU, so gradients differ by far more than the rounding itself: on a
# fresh ResNet-18, by 0.3 under PyTorch's autocast too. Unrelated gradients differ by 1 or more.
TOLERANCES = {"float32": (1e-4, 0.02), "bfloat16": (0.02, 0.75)}


def save_gradients(file, backbone, precisions, use_gpu_kernels):
    import jax

    from benchmarks.speed.phantom import make_trainer
    from phantom_jax.ops.backend import override_backend_policy
    from phantom_jax.training import devices

    arrays, backend = {}, "gpu" if use_gpu_kernels else "cpu"
    for method, name in CONFIG_BY_METHOD.items():
        for precision in precisions:
            settings = {"model.backbone": backbone, "train.precision": precision}
            trainer = make_trainer(name, settings | {"train.batch_size": 32})
            state = devices.replicate(trainer.init_state())
            compute_gradients = jax.pmap(
                trainer.step.compute_gradients, devices.AXIS_NAME, in_axes=(0, 0, None)
            )
            with override_backend_policy(platform=backend):
                gradients, *_, metrics = devices.to_host(
                    compute_gradients(state, trainer.get_batch(0), 0)
                )
            leaves = [metrics["loss"], *jax.tree.leaves(gradients)]
            arrays[f"{method} {precision}"] = np.concatenate([leaf.ravel() for leaf in leaves])
    np.savez(file, **arrays)


def check_gradients(temp_directory, backbone):
    paths = temp_directory / "cpu.npz", temp_directory / "device.npz"
    function_name = f"{__spec__.name}:save_gradients"
    measure_function(
        function_name, paths[0], backbone, ["float32"], False, environment={"JAX_PLATFORMS": "cpu"}
    )
    measure_function(function_name, paths[1], backbone, list(TOLERANCES), True)
    cpu, device = map(np.load, paths)
    for name, actual in device.items():
        method, precision = name.split()
        expected = cpu[f"{method} float32"]
        loss, gradients = (
            np.linalg.norm((actual - expected)[part]) / np.linalg.norm(expected[part])
            for part in (slice(1), slice(1, None))
        )
        yield (
            loss <= TOLERANCES[precision][0] and gradients <= TOLERANCES[precision][1],
            f"{name} against float32 on the CPU: loss {loss:.1e}, gradients {gradients:.1e}",
        )


def check_resume(temp_directory):
    settings = {"train.steps": 200, "train.batch_size": 16, "train.checkpoint_every_steps": 10}
    runs = temp_directory / "uninterrupted", temp_directory / "resumed"
    environment = "env", "XLA_FLAGS=--xla_gpu_deterministic_ops=true"
    reference_command, interrupted_command = (
        [
            *environment,
            *build_command_line("--config=quickstart", f"--workdir={run}", settings=settings),
        ]
        for run in runs
    )
    subprocess.run(reference_command, check=True, stdout=subprocess.DEVNULL)
    process = subprocess.Popen(interrupted_command, stdout=subprocess.DEVNULL)
    while process.poll() is None and not any(runs[1].glob("checkpoints/*0")):
        time.sleep(0.01)
    process.kill()
    process.wait()
    stderr = subprocess.run(interrupted_command, check=True, capture_output=True, text=True).stderr
    expected, actual = ((run / "model" / "model.safetensors").read_bytes() for run in runs)
    yield (
        "Resuming" in stderr and expected == actual,
        "resuming a killed run gives identical weights",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tiny", action="store_true", help="use the ConvNet, not ResNet-18")
    backbone, failed = "convnet" if parser.parse_args().tiny else "resnet18", False
    with tempfile.TemporaryDirectory() as temp_directory:
        for check in (
            check_gradients(Path(temp_directory), backbone),
            check_resume(Path(temp_directory)),
        ):
            for passed, text in check:
                print("ok    " if passed else "FAILED", text, flush=True)
                failed |= not passed
    sys.exit(failed)


if __name__ == "__main__":
    main()
