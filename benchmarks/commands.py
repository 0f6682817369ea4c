"""Times every command on real images, from process start to exit, beside a timm script.

python -m benchmarks.commands CLASS_DIRECTORY IDENTITY_DIRECTORY [--counts 40 240]

For each count, it trains on that many images and predicts as many others, so each directory needs
twice the largest count. The encoders must be downloaded already. The caches start empty, so the
first count also pays for preparing the encoders; repeat it to see both times.
The baseline of `classify` is benchmarks/script.py. That of the others only encodes the same images
with timm's DINOv2-S, which any script for their job must do.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.processes import build_command_line, measure_cli, measure_python
from phantom_jax.core.cache import get_cache_directory
from phantom_jax.report.markdown import format_markdown_table

_IMAGES_PER_IDENTITY = 4
_CLASSES = "--config=classify --config.data.path=classes"
_IDENTITIES = "--config=reid --config.data.path=identities --config.model.tuning=frozen"
_QUERIES = "--model=reid --input=new_identities"
# The arguments of each command, and `script` or the directory that its baseline encodes.
_COMMANDS = {
    "inspect": (f"inspect {_CLASSES}", None),
    "classify": (f"{_CLASSES} --workdir=run", "script"),
    "calibrate": ("calibrate --workdir=run --config.abstain.target_error=0.02", None),
    "export": ("export --workdir=run --output=exported", None),
    "sweep": (f"sweep {_CLASSES} --workdir=sweep --over seed=1,2", None),
    "serve": ("serve --model=run --port=0", None),
    "review": ("review --workdir=run", None),
    "predict": ("predict --model=run --input=new_classes --output=p.csv", "new_classes"),
    "evaluate": ("evaluate --workdir=run --config.data.path=new_classes", "new_classes"),
    "label": ("label --input=new_classes --workdir=labeling --output=next.csv", "new_classes"),
    "reid": (f"{_IDENTITIES} --workdir=reid", "identities"),
    "multiquery": ("multiquery --workdir=reid --main-only", None),
    "identify": (f"identify {_QUERIES} --gallery=identities --output=i.csv", "new_identities"),
    "search": (f"search {_QUERIES} --gallery=identities --output=s.csv", "new_identities"),
    "cluster": (f"cluster {_QUERIES} --output=c.csv", "new_identities"),
    "embed": (f"embed {_QUERIES} --output=e.npz", "new_identities"),
}
_SERVER_NAMES = ("serve", "review")  # They never exit, so only their start is timed.


def copy_samples(source, name, count, max_per_directory):
    """Copies `count` images into `name` and as many others into `new_{name}`, by subdirectory."""
    directories = [sorted(path.iterdir()) for path in sorted(source.iterdir())]
    limit = max_per_directory or -(-count // len(directories))
    pairs = [
        pair
        for files in directories
        for pair in zip(files[: 2 * limit : 2], files[1::2], strict=False)
    ]
    for pair in pairs[:count]:
        for file, root in zip(pair, (name, f"new_{name}"), strict=True):
            Path(root, file.parent.name).mkdir(parents=True, exist_ok=True)
            shutil.copy(file, Path(root, file.parent.name))


def measure_baseline(name, bfloat16):
    module, directory = ("script", "classes") if name == "script" else ("timm_tokens", name)
    return measure_python("-m", f"benchmarks.{module}", directory, *["--bfloat16"] * bfloat16)


def measure_server_start(arguments):
    """Returns the seconds until the server prints its URL."""
    start_time = time.perf_counter()
    with subprocess.Popen(build_command_line(*arguments), stdout=subprocess.PIPE) as server:
        next(line for line in server.stdout if b"http://" in line)
        seconds = time.perf_counter() - start_time
        server.terminate()
    return seconds


def measure_rows(bfloat16):
    """Yields a row for each command, on the samples in the working directory."""
    baselines = {}
    for name, (command, baseline) in _COMMANDS.items():
        if name in _SERVER_NAMES:
            yield [name, f"{measure_server_start(command.split()):.1f}", "", "", ""]
            continue
        if baseline and "--gallery" not in command:  # A gallery is encoded only once.
            for kind in ("features", "images"):
                shutil.rmtree(get_cache_directory(kind))
        _, seconds, peak_memory_gb = measure_cli(*command.split())
        print(f"{name}: {seconds:.1f} s", file=sys.stderr)
        comparison = ["", ""]
        if baseline:
            if baseline not in baselines:
                baselines[baseline] = measure_baseline(baseline, bfloat16).seconds
            comparison = [f"{baselines[baseline]:.1f}", f"{baselines[baseline] / seconds:.1f}x"]
        yield [name, f"{seconds:.1f}", f"{peak_memory_gb:.1f}", *comparison]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("classes", type=lambda path: Path(path).resolve())
    parser.add_argument("identities", type=lambda path: Path(path).resolve())
    parser.add_argument("--counts", type=int, nargs="+", default=[40, 240])
    parser.add_argument("--bfloat16", action="store_true", help="run timm in bfloat16")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        os.environ.update(PHANTOM_JAX_CACHE=f"{directory}/cache", PYTHONPATH=str(Path.cwd()))
        os.environ["HF_HUB_OFFLINE"] = "1"  # Otherwise timm waits for the hub at every start.
        for count in args.counts:
            os.chdir(tempfile.mkdtemp(dir=directory))
            copy_samples(args.classes, "classes", count, None)
            copy_samples(args.identities, "identities", count, _IMAGES_PER_IDENTITY)
            header = [f"{count:,} images", "Seconds", "Peak GB", "Script, s", "Speedup"]
            print(format_markdown_table(header, list(measure_rows(args.bfloat16))), flush=True)


if __name__ == "__main__":
    main()
