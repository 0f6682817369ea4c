"""Timing within one process."""

import statistics
import timeit


def time_interleaved(implementations, rounds):
    """Returns each function's median seconds. Interleaving spreads load changes over all."""
    times = [
        [timeit.timeit(function, number=1) for function in implementations]
        for _ in range(rounds + 1)
    ]
    return [statistics.median(x) for x in zip(*times[1:], strict=True)]


def measure_median_seconds(function, rounds=3):
    """Returns the median duration, after one warm-up call."""
    return time_interleaved([function], rounds)[0]
