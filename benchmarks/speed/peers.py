"""The PyTorch baselines for each backend. The target is twice the speed of the fastest."""

import os


def get_torch_options(backend):
    workers = min(os.cpu_count(), 16)
    if backend == "cpu":
        return {
            "PyTorch channels-last bfloat16": {"bfloat16": True},
            "PyTorch float32": {},
        }
    return {
        "PyTorch AMP, channels-last": {"workers": workers, "bfloat16": True},
        "PyTorch AMP, half the workers": {"workers": workers // 2, "bfloat16": True},
        "PyTorch AMP, compiled": {"workers": workers, "bfloat16": True, "compiled": True},
    }
