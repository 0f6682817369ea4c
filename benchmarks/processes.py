"""Runs a command or a function in a fresh process, and measures its time and memory."""

import contextlib
import importlib
import json
import os
import subprocess
import sys
import tempfile
import time
from typing import Any, NamedTuple

import psutil


class Measurement(NamedTuple):
    """`peak_memory_gb` is summed over the process and its children, excluding mapped files."""

    result: Any
    seconds: float
    peak_memory_gb: float


def build_command_line(*arguments, settings=None):
    overrides = [f"--config.{key}={value}" for key, value in (settings or {}).items()]
    return [sys.executable, "-m", "phantom_jax.main", *map(str, arguments), *overrides]


def measure_cli(*arguments, settings=None):
    return _measure(build_command_line(*arguments, settings=settings), {})


def measure_python(*arguments):
    return _measure([sys.executable, *map(str, arguments)], {})


def measure_function(function, *arguments, environment=None):
    """Calls `module:name`. Its arguments and its result are passed as JSON."""
    command = [sys.executable, "-m", __spec__.name, function, json.dumps(arguments, default=str)]
    measurement = _measure(command, environment or {})
    return measurement._replace(result=json.loads(measurement.result.splitlines()[-1]))


def _measure(command, environment):
    with tempfile.TemporaryFile("w+") as output:
        start_time, peak_bytes = time.perf_counter(), 0
        process = psutil.Popen(command, stdout=output, env=os.environ | environment)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                memory_infos = [x.memory_info() for x in (process, *process.children(True))]
                peak_bytes = max(
                    peak_bytes, sum(memory.rss - memory.shared for memory in memory_infos)
                )
                process.wait(0.2)
        seconds = time.perf_counter() - start_time
        if process.wait():
            raise subprocess.CalledProcessError(process.wait(), command)
        output.seek(0)
        return Measurement(output.read(), seconds, peak_bytes / 2**30)


if __name__ == "__main__":
    module, name = sys.argv[1].split(":")
    print(json.dumps(getattr(importlib.import_module(module), name)(*json.loads(sys.argv[2]))))
