"""The device that is present, and how fast it multiplies matrices."""

import os
import timeit
from importlib.metadata import version
from typing import NamedTuple

from benchmarks.processes import measure_function

_PRECISIONS = ("float32", "bfloat16")


class Machine(NamedTuple):
    """`precision` is what `auto` trains in, and `peaks` has the FLOP/s of each."""

    backend: str
    device: str
    precision: str
    peaks: dict[str, float]

    def __str__(self):
        peaks = ", ".join(
            f"{peak / 1e9:,.0f} GFLOP/s in {name}" for name, peak in self.peaks.items()
        )
        versions = ", ".join(f"{name} {version(name)}" for name in ("jax", "torch", "faiss-cpu"))
        return f"{self.device}, {os.cpu_count()} cores; {peaks}; {versions}"


def detect_machine():
    return Machine(*measure_function(f"{__name__}:measure_device").result)


def measure_device():
    from phantom_jax.core.process import prepare_process

    prepare_process()
    import jax
    import jax.numpy as jnp

    from phantom_jax.ops.backend import get_backend_policy
    from phantom_jax.training import devices

    policy = get_backend_policy()

    @jax.jit
    def multiply(x, y):
        precision = "highest" if x.dtype == jnp.float32 else None
        return jnp.dot(x, y, precision=precision, preferred_element_type=jnp.float32)

    def measure_peak_flops(dtype):
        size = 2048 if policy.is_cpu else 8192
        x, y = jax.random.normal(jax.random.key(0), (2, size, size), dtype)
        times = timeit.repeat(lambda: multiply(x, y).block_until_ready(), number=1, repeat=60)
        return 2 * size**3 / min(times)

    peaks = {name: measure_peak_flops(name) for name in _PRECISIONS}
    return policy.platform, devices.describe_devices(), policy.precision, peaks
