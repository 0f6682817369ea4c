"""Retrieval scoring, re-ranking, fog and MC-dropout, on generated inputs."""

import dataclasses
import importlib.util
import math
import time
import tracemalloc

import numpy as np

from benchmarks.processes import measure_function
from benchmarks.speed.timing import measure_median_seconds
from phantom_jax import corruptions, evaluate_retrieval
from phantom_jax.ops.normalization import l2_normalize

HEADER = ["Case", "Result"]


def measure_rows(context):
    for case in ("scoring", "memory", "reranking", "fog", "masks"):
        yield measure_function(f"{__name__}:measure_{case}", 30 if context.tiny else 1).result


def make_embeddings(queries: int, gallery: int, identities: int) -> list[np.ndarray]:
    """Returns 512-d query and gallery embeddings, IDs and cameras, with an mAP near 50%."""
    rng = np.random.default_rng(0)
    means, arrays = rng.standard_normal((identities, 512), np.float32) / 2.6, []
    for count in (queries, gallery):
        ids = rng.integers(0, identities, count)
        noise = rng.standard_normal((count, 512), np.float32)
        arrays += [np.add(noise, means[ids], out=noise), ids, rng.integers(0, 6, count)]
    return arrays


def compute_distances(query, gallery):
    return 1 - l2_normalize(query) @ l2_normalize(gallery).T


def score_by_sorting(query, ids, cameras, gallery, gallery_ids, gallery_cameras):
    """Returns the mAP, from a full sort of each query's distances."""
    orders, precisions = compute_distances(query, gallery).argsort(1), []
    for order, identity, camera in zip(orders, ids, cameras, strict=True):
        is_match = gallery_ids[order] == identity
        ranks = 1 + np.flatnonzero(is_match[~is_match | (gallery_cameras[order] != camera)])
        precisions.append(np.mean(np.arange(1, len(ranks) + 1) / ranks))
    return float(np.mean(precisions))


def measure_scoring(size_divisor):
    """Also times torchreid's compiled evaluator, if `rank_cy` can be imported."""
    arrays = make_embeddings(3368 // size_divisor, 15913 // size_divisor, 750 // size_divisor)
    query, ids, cameras, gallery, gallery_ids, gallery_cameras = arrays
    implementations = {
        "phantom_jax": lambda: evaluate_retrieval(*arrays).map,
        "NumPy full sort": lambda: score_by_sorting(*arrays),
    }
    if importlib.util.find_spec("rank_cy"):
        evaluate = importlib.import_module("rank_cy").evaluate_cy
        labels = ids, gallery_ids, cameras, gallery_cameras
        implementations["torchreid, Cython"] = lambda: evaluate(
            compute_distances(query, gallery), *labels, 50, False
        )[1]
    times = {
        name: measure_median_seconds(implementation)
        for name, implementation in implementations.items()
    }
    results = (
        f"{name}: {seconds:.2f} s, mAP {implementations[name]():.6f}"
        for name, seconds in times.items()
    )
    return f"Scoring {len(query):,} x {len(gallery):,}", "; ".join(results)


def trace_evaluation(title, counts, size_divisor, rerank):
    arrays = make_embeddings(*(count // size_divisor for count in counts))
    tracemalloc.start()
    start = time.perf_counter()
    evaluate_retrieval(*arrays, rerank=rerank)
    seconds, peak = time.perf_counter() - start, tracemalloc.get_traced_memory()[1]
    return (
        f"{title} {len(arrays[0]):,} x {len(arrays[3]):,}",
        f"{seconds:.0f} s, and {peak / 2**30:.2f} GB beyond the embeddings",
    )


def measure_memory(size_divisor):
    return trace_evaluation("Scoring", (3368, 520_000, 25_000), size_divisor, rerank=False)


def measure_reranking(size_divisor):
    return trace_evaluation("Re-ranking", (11_659, 82_161, 3060), size_divisor, rerank=True)


def measure_fog(_):
    image = np.random.default_rng(0).integers(0, 256, (256, 128, 3), np.uint8)

    def apply_fog_per_pixel() -> None:
        result = image / 255
        for y, x in np.ndindex(256, 128):
            transmission = math.exp(-0.3 * max(10 - 0.04 * math.hypot(y - 6, x - 64), 0))
            result[y, x] = result[y, x] * transmission + (1 - transmission)

    our_seconds = measure_median_seconds(lambda: corruptions.fog(image), 50)
    loop_seconds = measure_median_seconds(apply_fog_per_pixel)
    return (
        "Fog at 256x128",
        f"{1e6 * our_seconds:.0f} us, {loop_seconds / our_seconds:,.0f}x a per-pixel loop",
    )


def measure_masks(size_divisor):
    import jax

    from phantom_jax.data.images.preprocessing import Preprocessing
    from phantom_jax.encoders.spec import get_encoder_spec
    from phantom_jax.inference.model import make_model
    from phantom_jax.models.network import Architecture, Network
    from phantom_jax.models.ual_head import Masking
    from phantom_jax.storage.bundle import Bundle

    size, times = (128, 64), {}
    images = np.random.default_rng(0).integers(0, 256, (512 // size_divisor, *size, 3), np.uint8)
    base = Architecture(get_encoder_spec("resnet18"), "weighted", 512, 0, False, 1, 751, 2, None)
    for count in (1, 10):
        architecture = dataclasses.replace(base, masking=Masking(0.7, count))
        shapes = Network(architecture).get_variable_shapes((*size, 3))
        variables = jax.tree.map(lambda x: np.full(x.shape, 0.01, x.dtype), shapes)
        model = make_model(
            Bundle("reid", architecture, Preprocessing(size, "stretch"), [], variables)
        )
        times[count] = measure_median_seconds(lambda model=model: model.embed(images), 4)
    return "Ten masks on ResNet-18", f"{times[10] / times[1]:.2f}x the time of one pass"
