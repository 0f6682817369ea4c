"""Load-tests a `phantom-jax serve` that it starts on loopback, beside the rate of `predict`.

python -m benchmarks.serve MODEL IMAGE_DIRECTORY [--requests=10000] [--bad-fraction=0.1]

The two alternate five times, so that a change of the host's load affects both.
"""

import argparse
import collections
import http.client
import json
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

import phantom_jax
from phantom_jax.core.process import prepare_process

CLIENT_COUNT = 16


def send_requests(port, cases):
    """Sends `(body, label)` cases over one connection. A label of None expects the status 400."""
    connection, outcomes = http.client.HTTPConnection("127.0.0.1", port, timeout=120), []
    for body, label in cases:
        connection.request("POST", "/predict", body)
        response = connection.getresponse()
        [row] = json.load(response).get("predictions", [{}])
        is_expected = (response.status, row.get("prediction")) == (200 if label else 400, label)
        outcomes.append((response.status, "expected" if is_expected else "unexpected"))
    return outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("images")
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--bad-fraction", type=float, default=0.1)
    args = parser.parse_args()
    prepare_process()
    model = phantom_jax.load(args.model)
    predictions = model.predict(args.images)
    bodies = [Path(path).read_bytes() for path in predictions.paths]
    rng = random.Random(0)
    cases = [
        (rng.choice([b"", b"text", body[:40]]), None)
        if rng.random() < args.bad_fraction
        else (body, label)
        for body, label in rng.choices(
            [*zip(bodies, predictions.labels, strict=True)], k=args.requests
        )
    ]
    command = [sys.executable, "-m", "phantom_jax.main", "serve", f"--model={args.model}"]
    server = psutil.Popen([*command, "--port=0"], stdout=subprocess.PIPE, text=True)
    try:
        port = int(next(x for x in server.stdout if "http://" in x).rpartition(":")[2])
        for segment in (cases[index::5] for index in range(5)):
            start = time.perf_counter()
            predict_rate = len(model.predict(args.images).paths) / (time.perf_counter() - start)
            start = time.perf_counter()
            shards = [segment[index::CLIENT_COUNT] for index in range(CLIENT_COUNT)]
            with ThreadPoolExecutor(CLIENT_COUNT) as pool:
                results = pool.map(send_requests, [port] * CLIENT_COUNT, shards)
                outcomes = collections.Counter(x for result in results for x in result)
            rate = outcomes[200, "expected"] / (time.perf_counter() - start)
            print(
                f"serve: {rate:.1f} images/s, {rate / predict_rate:.0%} of predict's rate, "
                f"{server.memory_info().rss / 2**20:.0f} MiB, {dict(outcomes)}"
            )
    finally:
        server.terminate()
    print(f"Exit status after SIGTERM: {int(server.wait())}")


if __name__ == "__main__":
    main()
