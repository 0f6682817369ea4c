"""The one place that makes device-dependent choices: precision, kernels, batch sizes, budgets."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from phantom_jax.core.logging import log_info
from phantom_jax.core.process import count_usable_cores

# `by_head` is for CPUs; the others are implementations of `jax.nn.dot_product_attention`.
AttentionKernel = Literal["by_head", "cudnn", "xla"]

# With fewer patches, int8 saves little time, and its rounding errors do not average out.
MIN_INT8_PIXELS = 112**2

_MAX_CPU_BATCH_SIZE = 64
_MAX_CPU_BATCH_PIXELS = 2**17  # Larger batches exceed the CPU's cache and run slower.
_ACCELERATOR_BATCH_SIZES = (1, 4, 16, 64, 256)
_MAX_ACCELERATOR_BATCH_PIXELS = 2**23
_MAX_DATA_MEMORY_FRACTION = 0.25
_INT8_CPU_FLAGS = ("avx512_vnni", "avx_vnni", "asimddp")  # Without these, int8 sums saturate.
# Nominal multiplications per second: of one CPU core, and of a modest accelerator.
_CORE_ENCODING_RATES = {"int8": 1.2e11, "bfloat16": 7e10, "float32": 3.5e10}
_ACCELERATOR_RATES = {"bfloat16": 1e13, "float32": 2e12}
_FINE_TUNING_SECONDS = 300

_overridden_policies: list["BackendPolicy"] = []


@dataclasses.dataclass(frozen=True)
class BackendPolicy:
    """The capabilities of the default JAX backend, and the choices that follow from them.

    Attributes:
        platform: `cpu`, `gpu` or `tpu`.
        precision: `bfloat16` if the device multiplies faster in it, otherwise `float32`.
        has_amx: Whether the CPU has Intel's bfloat16 matrix units.
        has_int8: Whether programs run on a CPU with instructions for int8 dot products.
        core_count: The CPU cores that this process may use.
        device_memory_bytes: The accelerator's memory limit; 0 on the CPU.
        inference_concurrency: Batches in flight. A second one uses the idle time between the
            first one's operations.
        fine_tuning_budget: Multiplications that automatic fine-tuning may spend. The default takes
            five minutes on two cores with bfloat16, and ten without. An accelerator has its own.
    """

    platform: str
    precision: str
    has_amx: bool = False
    has_int8: bool = False
    core_count: int = 2
    device_memory_bytes: int = 0
    inference_concurrency: int = 2
    fine_tuning_budget: float = 6e13

    @property
    def is_cpu(self) -> bool:
        """Whether programs run on the host, where `ops` uses its gather-based kernels."""
        return self.platform == "cpu"

    @property
    def encoding_rate(self) -> float:
        """The nominal multiplications per second of a frozen transformer, by default."""
        if self.is_cpu:
            return self.core_count * _CORE_ENCODING_RATES[self.select_precision(True)]
        return _ACCELERATOR_RATES[self.precision]

    def select_precision(self, can_quantize: bool) -> str:
        """Resolves `train.precision=auto`. Only frozen networks of linear layers `can_quantize`."""
        return "int8" if can_quantize and self.is_cpu and self.has_int8 else self.precision

    def resolve_precision(self, precision: str, can_quantize: bool) -> str:
        """Returns the nearest to a stored `precision` that this device has instructions for."""
        if precision == "int8":
            return self.select_precision(can_quantize)
        return "float32" if precision == "float32" else self.precision

    def uses_onnx_runtime(self, precision: str) -> bool:
        """Returns whether it runs a frozen encoder of a resolved `precision` faster than XLA.

        With AVX2 alone its kernels are no faster, and only its one stream per core gains.
        """
        has_advantage = self.has_int8 or self.core_count > self.inference_concurrency
        return self.is_cpu and precision != "bfloat16" and has_advantage

    def select_matmul_precision(self, dtype: DTypeLike) -> str:
        """Returns the `jax.default_matmul_precision` of a network whose layers compute in `dtype`.

        In a bfloat16 network on a GPU, the remaining float32 products may use TF32 tensor cores.
        """
        return "highest" if self.is_cpu or jnp.dtype(dtype) == jnp.float32 else "default"

    def select_attention_kernel(self, precision: str, training: bool) -> AttentionKernel | None:
        """Returns the kernel that is faster than plain float32 attention, or None if none is."""
        if precision != "bfloat16":
            return None
        if self.is_cpu:
            return "by_head" if self.has_amx and not training else None
        return "cudnn" if self.platform == "gpu" and _supports_cudnn_attention() else "xla"

    def get_inference_batch_sizes(
        self, image_size: tuple[int, int], is_transformer: bool, mask_count: int = 1
    ) -> list[int]:
        """Returns the batch sizes to compile a network for, in ascending order.

        Args:
            image_size: The input's `(height, width)`.
            is_transformer: Whether the backbone is a transformer.
            mask_count: How many copies of the feature map the head holds for each image.
        """
        pixel_count = math.prod(image_size)
        if self.is_cpu:
            size = max(_MAX_CPU_BATCH_PIXELS // pixel_count, 2 if is_transformer else 4)
            return [1, min(size, _MAX_CPU_BATCH_SIZE)]
        max_size = max(_MAX_ACCELERATOR_BATCH_PIXELS / pixel_count / mask_count, 1)
        return [size for size in _ACCELERATOR_BATCH_SIZES if size <= max_size]

    def can_keep_on_device(self, num_bytes: int) -> bool:
        """Returns whether training data of this size may stay on the device; never on the CPU."""
        return num_bytes < _MAX_DATA_MEMORY_FRACTION * self.device_memory_bytes


def get_backend_policy() -> BackendPolicy:
    """Returns the policy of the default backend. The first call initializes that backend."""
    return _overridden_policies[-1] if _overridden_policies else _detect_backend_policy()


@contextlib.contextmanager
def override_backend_policy(**fields: Any) -> Iterator[None]:
    """Replaces `fields` of the policy in all threads, such as `platform="gpu"` in a test.

    Functions that JAX has already traced keep the kernels that they were traced with.
    """
    _overridden_policies.append(dataclasses.replace(get_backend_policy(), **fields))
    try:
        yield
    finally:
        _overridden_policies.pop()


def matmul_precision(dtype: DTypeLike) -> contextlib.AbstractContextManager:
    """Returns the context to trace a network in, whose layers compute in `dtype`."""
    return jax.default_matmul_precision(get_backend_policy().select_matmul_precision(dtype))


@functools.cache
def _detect_backend_policy() -> BackendPolicy:
    device, cpu_info = jax.local_devices()[0], Path("/proc/cpuinfo")
    if device.platform == "cpu":
        return make_cpu_policy(cpu_info.read_text() if cpu_info.exists() else "")
    capability = str(getattr(device, "compute_capability", ""))
    memory_bytes = (device.memory_stats() or {}).get("bytes_limit", 0)
    return make_accelerator_policy(device.platform, capability, memory_bytes)


def make_cpu_policy(cpu_info: str) -> BackendPolicy:
    """Returns the policy of a CPU whose `/proc/cpuinfo` is `cpu_info`."""
    has_amx = "amx_bf16" in cpu_info
    # On Intel CPUs, the AVX-512 instructions for bfloat16 are slower than those for float32.
    has_fast_vectors = "avx512_bf16" in cpu_info and "GenuineIntel" not in cpu_info
    return BackendPolicy(
        platform="cpu",
        precision="bfloat16" if has_amx or has_fast_vectors else "float32",
        has_amx=has_amx,
        has_int8=any(flag in cpu_info for flag in _INT8_CPU_FLAGS),
        core_count=count_usable_cores(),
    )


def make_accelerator_policy(platform: str, capability: str, memory_bytes: int) -> BackendPolicy:
    """Returns the policy of a GPU or TPU. `capability` is an NVIDIA GPU's, such as `9.0`."""
    is_before_ampere = capability.startswith(("5.", "6.", "7."))
    precision = "float32" if is_before_ampere else "bfloat16"
    return BackendPolicy(
        platform,
        precision,
        device_memory_bytes=memory_bytes,
        fine_tuning_budget=_ACCELERATOR_RATES[precision] * _FINE_TUNING_SECONDS,
    )


@functools.cache
def _supports_cudnn_attention() -> bool:
    """Returns whether cuDNN can differentiate attention over an odd number of tokens.

    The trial is mapped over a device as training is. It uses one local device, because other
    hosts may never run it.
    """

    def compute_loss(x: jax.Array) -> jax.Array:
        return jax.nn.dot_product_attention(x, x, x, implementation="cudnn").sum()

    mesh = jax.sharding.Mesh(jax.local_devices()[:1], ("devices",))
    spec = jax.P("devices")
    trial = jax.shard_map(
        jax.grad(compute_loss), mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False
    )
    try:
        jax.jit(trial)(np.ones((2, 17, 6, 64), jnp.bfloat16)).block_until_ready()
    except Exception as error:  # JAX raises several types, for old GPUs and old cuDNN versions.
        reason = str(error).partition("\n")[0]
        log_info(f"cuDNN attention is unavailable, so XLA's slower kernel is used: {reason}")
        return False
    return True
