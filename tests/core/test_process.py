"""Process-wide settings."""

import os
import subprocess
import sys

import pytest

from tests.helpers import ROOT


@pytest.mark.slow
def test_prepare_process_adds_xla_flag_once_and_keeps_existing_flags():
    code = (
        "import os; from phantom_jax.core.process import prepare_process; "
        "prepare_process(); prepare_process(); print(os.environ['XLA_FLAGS'])"
    )
    environment = os.environ | {"XLA_FLAGS": "--existing=1"}
    output = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, env=environment)
    names = [flag.partition("=")[0] for flag in output.decode().split()]
    assert names == ["--xla_cpu_scheduler_type", "--existing"]
