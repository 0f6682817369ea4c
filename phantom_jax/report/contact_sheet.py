"""Writes the HTML contact sheet of `phantom-jax cluster`, with one cluster per row."""

from pathlib import Path
from typing import Any

import numpy as np

from phantom_jax.data.images.preprocessing import Preprocessing, parallel_map
from phantom_jax.estimators.cluster_confidence import LOW_CONFIDENCE_THRESHOLD
from phantom_jax.ops.folds import group_indices_by_value
from phantom_jax.report.rendering import write_page
from phantom_jax.tasks.sections import ImageCard

_MAX_CLUSTERS, _MAX_IMAGES_PER_CLUSTER, _MAX_SINGLETONS = 300, 20, 200


def write_contact_sheet(
    paths: np.ndarray,
    cluster_ids: np.ndarray,
    confidence: np.ndarray,
    preprocessing: Preprocessing,
    output_path: Path,
) -> None:
    """Writes the thumbnails of each cluster, and then those of the singletons.

    Args:
        paths: Image files, shape `[n]`.
        cluster_ids: Cluster numbers from 1, or 0 for a singleton, shape `[n]`.
        confidence: The confidence of each image's cluster, shape `[n]`.
        preprocessing: How to decode the images.
        output_path: The HTML file.
    """

    def make_card(path: str) -> ImageCard:
        return ImageCard(preprocessing.read(path), path, "")

    def make_section(indices: np.ndarray) -> dict[str, Any]:
        cluster_id = cluster_ids[indices[0]]
        max_count = _MAX_IMAGES_PER_CLUSTER if cluster_id else _MAX_SINGLETONS
        return {
            "cluster_id": cluster_id,
            "size": len(indices),
            "confidence": confidence[indices[0]],
            "is_low_confidence": confidence[indices[0]] < LOW_CONFIDENCE_THRESHOLD,
            "cards": list(parallel_map(make_card, paths[indices[:max_count]].tolist())),
        }

    clusters = sorted(group_indices_by_value(cluster_ids), key=lambda x: cluster_ids[x[0]] == 0)
    shown = [indices for indices in clusters if cluster_ids[indices[0]] <= _MAX_CLUSTERS]
    values = {
        "name": output_path.stem,
        "sections": map(make_section, shown),  # Lazy, so that one cluster's pixels are in memory.
        "omitted_count": len(clusters) - len(shown),
    }
    write_page("contact_sheet.html", values, output_path)
