"""Runs a frozen encoder in ONNX Runtime, from a graph that is traced once and cached on disk."""

import contextlib
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from phantom_jax.core.cache import evict_cache_entries, get_cache_directory
from phantom_jax.core.errors import UserError
from phantom_jax.core.files import atomic_write
from phantom_jax.core.process import count_usable_cores
from phantom_jax.encoders.spec import EncoderSpec
from phantom_jax.features.programs import Features
from phantom_jax.ops.normalization import l2_normalize
from phantom_jax.ops.onnx_session import create_session

GRAPH_VERSION = 1  # Increment when the graph of any encoder changes.
MAX_GRAPH_BYTES = 2 * 10**9  # A protocol buffer holds at most 2 GiB.
# The minimum cosine between the int8 and the float32 features of every calibration image.
MIN_INT8_COSINE = 0.99
# The fractions of the linear layers, from the input on, that are tried in float32. Rounding there
# does most harm: in DINOv2 it erases the small differences between patches of a plain background.
_FLOAT_FRACTIONS = (0.02, 0.1, 0.18, 0.34, 0.5)
_CALIBRATION_IMAGE_COUNT = 4
_CANVAS_SIDE = 448
# With more concurrent calls than cores, they would evict each other's data from the CPU's cache.
_CORE_SEMAPHORE = threading.Semaphore(count_usable_cores())


class OnnxEncoder:
    """Maps a batch of images to features on the calling thread. Threads may call it at once."""

    def __init__(
        self,
        function: Callable[[Any], Features],
        encoder: EncoderSpec,
        image_size: tuple[int, int],
        quantize: bool,
        fingerprint: str,
    ) -> None:
        """Loads the cached graph, or else traces, optimizes and caches it.

        Args:
            function: Maps normalized images `[n, *image_size, 3]` to features, in portable JAX.
            encoder: The encoder that `function` computes.
            image_size: `(height, width)`.
            quantize: Whether to use int8 in as many linear layers as `MIN_INT8_COSINE` allows.
            fingerprint: The cache key, which identifies all other arguments.
        """
        self._quantize = quantize
        # Whole rows, because broadcasting three values over the last axis is several times slower.
        black = np.zeros((image_size[1], 3), np.uint8)
        self._offset = encoder.normalize(black)
        self._scale = (encoder.normalize(black + 255) - self._offset) / 255
        file_name = f"{fingerprint}-{GRAPH_VERSION}.onnx"
        with contextlib.suppress(Exception):  # ONNX Runtime's errors have no other common base.
            path = get_cache_directory("graphs") / file_name
            os.utime(path)  # Cache eviction is by modification time.
            self._session = create_session(path, thread_count=1)
            return
        images = self._normalize(draw_calibration_images(image_size)) if quantize else None
        graph = _build_graph(function, image_size, images)
        self._session = create_session(_cache_graph(graph, file_name), thread_count=1)

    def __call__(self, images: np.ndarray) -> Features:
        """Maps uint8 or normalized images `[n, height, width, 3]`, `n > 0`, to features."""
        images = self._normalize(images) if images.dtype == np.uint8 else np.float32(images)
        with _CORE_SEMAPHORE:
            return _run_session(self._session, images[:, None] if self._quantize else [images])

    def _normalize(self, images: np.ndarray) -> np.ndarray:
        return images * self._scale + self._offset


def draw_calibration_images(image_size: tuple[int, int]) -> np.ndarray:
    """Draws a line on white, and overlapping shapes whose statistics resemble those of photos.

    They replace the user's images, so that a graph depends on nothing but its encoder.

    Returns:
        Uint8 images of shape `[n, *image_size, 3]`.
    """
    rng, side, images = np.random.default_rng(0), _CANVAS_SIDE, []
    for index in range(_CALIBRATION_IMAGE_COUNT):
        canvas = Image.new("RGB", (side, side), "white")
        draw = ImageDraw.Draw(canvas)
        points = side / 2 + rng.normal(0, side / 15, (40, 2)).cumsum(0)
        draw.line(points.ravel().tolist(), "black", width=3)
        for radius in np.geomspace(side / 2, 3, 100 * index**2):
            center, radii = rng.uniform(0, side, 2), rng.uniform(0.3 * radius, radius, 2)
            color = rng.normal(rng.uniform(0, 255), 40, 3).clip(0, 255).astype(int)
            draw_shape = draw.ellipse if rng.random() < 0.5 else draw.rectangle
            draw_shape([*(center - radii), *(center + radii)], tuple(color.tolist()))
        images.append(canvas.resize(image_size[::-1], Image.Resampling.BICUBIC))
    return np.array(images)


def _build_graph(
    function: Callable[[Any], Features], image_size: tuple[int, int], images: np.ndarray | None
) -> bytes:
    """Returns a serialized graph, quantized with the normalized `images` unless they are None."""
    from phantom_jax.ops.onnx_fusion import FusedGraphBuilder  # A warm start does not need onnx.
    from phantom_jax.ops.onnx_graph import trace_function

    trace = trace_function(function, image_size, np.float32)

    def serialize_graph(**options: Any) -> bytes:
        return FusedGraphBuilder(**options).build_model(trace).SerializeToString()

    if images is None:
        return serialize_graph()

    def run_graph(graph: bytes) -> Features:
        return _run_session(create_session(graph, count_usable_cores()), images[:, None])

    expected = run_graph(serialize_graph(record_ranges=True))
    ranges = sorted(
        (int(name), np.stack([x.min(0), x.max(0)]))
        for name, x in expected.items()
        if name.isdigit()
    )
    for fraction in _FLOAT_FRACTIONS:
        graph = serialize_graph(input_ranges=dict(ranges[round(fraction * len(ranges)) :]))
        actual = run_graph(graph)
        cosines = np.vecdot(l2_normalize(actual["pooled"]), l2_normalize(expected["pooled"]))
        if cosines.min() >= MIN_INT8_COSINE:
            return graph
    return serialize_graph()


def _cache_graph(graph: bytes, file_name: str) -> Path | bytes:
    """Returns the path of the cached `graph`, or the graph itself if it cannot be written."""
    evict_cache_entries("graphs")
    try:
        path = get_cache_directory("graphs") / file_name
        with atomic_write(path) as temporary_path:
            temporary_path.write_bytes(graph)
    except (OSError, UserError):  # A read-only or full disk costs only start-up time.
        return graph
    return path


def _run_session(session: Any, batches: Any) -> Features:
    """Runs `session` on each batch of normalized images, and concatenates the outputs by name."""
    names = [output.name for output in session.get_outputs()]
    results = [session.run(names, {"images": batch}) for batch in batches]
    return dict(zip(names, map(np.concatenate, zip(*results, strict=True)), strict=True))
