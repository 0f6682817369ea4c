"""Exact top 10 among 512-d unit embeddings, compared with faiss's IndexFlatIP, on the CPU."""

import numpy as np

import phantom_jax
from benchmarks.processes import measure_function
from benchmarks.speed.timing import measure_median_seconds
from phantom_jax.metrics.similarity import compute_inverse_norms

HEADER = ["Queries x gallery", "Ours, ms", "faiss, ms", "Speedup", "Same rows", "Peak GB"]
QUERY_COUNTS = (1, 2, 8, 30, 1000)


def measure_rows(context):
    for gallery_size in (2000,) if context.tiny else (10_000, 1_000_000):
        measurement, baseline = (
            measure_function(f"{__name__}:measure_search", gallery_size, use_faiss)
            for use_faiss in (False, True)
        )
        for query_count, (seconds, actual), (baseline_seconds, expected) in zip(
            QUERY_COUNTS, measurement.result, baseline.result, strict=True
        ):
            yield (
                f"{query_count:,} x {gallery_size:,}",
                *(f"{1e3 * x:,.1f}" for x in (seconds, baseline_seconds)),
                f"{baseline_seconds / seconds:.2f}x",
                f"{np.mean(np.sort(actual) == np.sort(expected)):.2%}",
                f"{measurement.peak_memory_gb:.1f}, faiss {baseline.peak_memory_gb:.1f}",
            )


def measure_search(gallery_size, use_faiss):
    points = np.random.default_rng(0).standard_normal(
        (max(QUERY_COUNTS) + gallery_size, 512), np.float32
    )
    points *= compute_inverse_norms(points)[:, None]
    query, gallery = np.split(points, [max(QUERY_COUNTS)])
    if use_faiss:
        import faiss

        index = faiss.IndexFlatIP(512)
        index.add(gallery)

    def search(count):
        if use_faiss:
            return index.search(query[:count], 10)[1]
        return phantom_jax.nearest(query[:count], gallery, 10).rows

    return [
        (
            measure_median_seconds(lambda n=n: search(n), 3 if n * gallery_size > 10**6 else 31),
            search(n).tolist(),
        )
        for n in QUERY_COUNTS
    ]
