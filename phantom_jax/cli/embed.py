"""Computes the embeddings of images, and writes them to a NumPy archive."""

import numpy as np

from phantom_jax.cli.inputs import resolve_paths
from phantom_jax.core.errors import format_truncated_list
from phantom_jax.core.files import atomic_write
from phantom_jax.core.logging import print_summary
from phantom_jax.core.outputs import mark_replaceable
from phantom_jax.data.images.streaming import ImageStream
from phantom_jax.data.sources import readers
from phantom_jax.inference.model import load
from phantom_jax.storage import schema


def run(model: str, input: str, output: str, overrides: dict[str, str]) -> None:
    """Runs `phantom-jax embed`."""
    source, output_path = resolve_paths(input, output, ".npz")
    paths = readers.read_inputs(source, readers.parse_read_options(overrides).columns).table.path
    embedder = load(model)
    images = ImageStream(paths, embedder.preprocessing)
    result = embedder.embed_preprocessed(images)
    is_readable = images.get_readable_mask()
    arrays = schema.to_stored(result, schema.EMBEDDINGS)
    with atomic_write(output_path) as temporary, temporary.open("wb") as file:
        np.savez(
            file, path=paths[is_readable].astype(str), reliability=result.reliability, **arrays
        )
    mark_replaceable(output_path)
    unreadable = format_truncated_list(paths[~is_readable].tolist())
    print_summary(
        embedded=f"{is_readable.sum():,} images",
        skipped=unreadable and f"unreadable: {unreadable}",
        output=str(output_path),
    )
