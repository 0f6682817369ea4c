import os
import subprocess
import sys

import pytest

SCRIPT = "import phantom_jax.core.process as p; p.prepare_process(); import jax; jax.jit(abs)(1.0)"


@pytest.mark.slow
def test_corrupt_compilation_cache_entry_is_rewritten(tmp_path):
    environment = os.environ | {
        "PHANTOM_JAX_CACHE": tmp_path,
        "JAX_COMPILATION_CACHE_DIR": tmp_path / "compiled",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    subprocess.run([sys.executable, "-c", SCRIPT], env=environment, check=True)
    [entry] = tmp_path.glob("compiled/jit_abs*")
    os.truncate(entry, 20)
    process = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, capture_output=True)
    assert entry.stat().st_size > 20
    assert not process.stderr
