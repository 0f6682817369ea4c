import jax
import pytest

from phantom_jax.ops import backend
from phantom_jax.ops.backend import (
    BackendPolicy,
    get_backend_policy,
    make_accelerator_policy,
    make_cpu_policy,
    override_backend_policy,
)


@pytest.mark.parametrize(
    ("platform", "side", "is_transformer", "expected"),
    [
        ("cpu", 28, False, [1, 64]),
        ("cpu", 112, True, [1, 10]),
        ("cpu", 448, True, [1, 2]),
        ("cpu", 448, False, [1, 4]),
        ("gpu", 28, False, [1, 4, 16, 64, 256]),
        ("gpu", 224, True, [1, 4, 16, 64]),
        ("gpu", 4096, True, [1]),
    ],
)
def test_inference_batch_sizes_decrease_with_image_size(platform, side, is_transformer, expected):
    policy = BackendPolicy(platform, "float32")
    assert policy.get_inference_batch_sizes((side, side), is_transformer) == expected


@pytest.mark.parametrize(
    ("has_amx", "precision", "training", "expected"),
    [
        (True, "bfloat16", False, "by_head"),
        (True, "bfloat16", True, None),
        (True, "float32", False, None),
        (False, "bfloat16", False, None),
    ],
)
def test_by_head_attention_requires_bfloat16_inference_with_amx(
    has_amx, precision, training, expected
):
    policy = BackendPolicy("cpu", "bfloat16", has_amx)
    assert policy.select_attention_kernel(precision, training) == expected


def test_accelerator_batch_size_is_divided_by_the_mask_count():
    policy = BackendPolicy("gpu", "bfloat16")
    assert policy.get_inference_batch_sizes((256, 128), False)[-1] == 256
    assert policy.get_inference_batch_sizes((256, 128), False, mask_count=10)[-1] == 16


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        (make_cpu_policy("avx2"), ["float32", "float32", "float32"]),
        (make_cpu_policy("avx2 avx_vnni"), ["float32", "float32", "int8"]),
        (make_cpu_policy("avx512_vnni avx512_bf16"), ["float32", "bfloat16", "int8"]),
        (make_cpu_policy("GenuineIntel avx512_bf16"), ["float32", "float32", "float32"]),
        (make_cpu_policy("GenuineIntel amx_bf16"), ["float32", "bfloat16", "bfloat16"]),
        (make_accelerator_policy("gpu", "7.5", 2**30), ["float32", "float32", "float32"]),
        (make_accelerator_policy("gpu", "10.0", 2**30), ["float32", "bfloat16", "bfloat16"]),
    ],
)
def test_stored_precision_resolves_to_one_with_hardware_support(policy, expected):
    precisions = ("float32", "bfloat16", "int8")
    assert [policy.resolve_precision(x, can_quantize=True) for x in precisions] == expected
    assert policy.resolve_precision("int8", can_quantize=False) != "int8"


@pytest.mark.parametrize(
    ("fields", "precision", "expected"),
    [
        ({"has_int8": True}, "int8", True),
        ({"has_int8": True}, "bfloat16", False),
        ({"core_count": 2}, "float32", False),
        ({"core_count": 8}, "float32", True),
        ({"core_count": 8, "platform": "gpu"}, "float32", False),
    ],
)
def test_onnx_runtime_is_used_only_on_cpus_where_it_is_faster(fields, precision, expected):
    policy = BackendPolicy(**{"platform": "cpu", "precision": "float32"} | fields)
    assert policy.uses_onnx_runtime(precision) == expected


def test_gpu_has_its_own_budget_and_matmul_precision():
    cpu, gpu = make_cpu_policy("avx512_bf16"), make_accelerator_policy("gpu", "9.0", 2**30)
    assert gpu.fine_tuning_budget > 10 * cpu.fine_tuning_budget
    assert gpu.select_matmul_precision("bfloat16") == "default"
    assert gpu.select_matmul_precision("float32") == "highest"


@pytest.mark.slow
def test_cudnn_trial_fails_only_for_lack_of_cudnn(monkeypatch):
    run_trial, attend = backend._supports_cudnn_attention.__wrapped__, jax.nn.dot_product_attention
    assert not run_trial()
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda *x, implementation: attend(*x))
    assert run_trial()


def test_data_stays_on_device_below_a_quarter_of_its_memory():
    policy = BackendPolicy("gpu", "bfloat16", device_memory_bytes=400)
    assert policy.can_keep_on_device(99) and not policy.can_keep_on_device(100)
    assert not BackendPolicy("cpu", "float32").can_keep_on_device(1)


def test_override_is_undone_after_an_exception():
    original = get_backend_policy()
    with pytest.raises(RuntimeError), override_backend_policy(platform="tpu"):
        assert get_backend_policy().platform == "tpu"
        raise RuntimeError
    assert get_backend_policy() == original
