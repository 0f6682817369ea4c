"""Clusters unlabeled images by identity, and writes a manifest and a contact sheet."""

import numpy as np

from phantom_jax.cli.inputs import (
    describe_review_command,
    describe_unreadable,
    make_image_columns,
    resolve_paths,
)
from phantom_jax.core.logging import print_summary
from phantom_jax.core.outputs import mark_replaceable, validate_output_path, write_output_csv
from phantom_jax.data.images.streaming import ImageStream
from phantom_jax.data.sources import readers
from phantom_jax.estimators.cluster_confidence import LOW_CONFIDENCE_THRESHOLD, estimate_confidence
from phantom_jax.estimators.clustering import cluster_embeddings
from phantom_jax.inference.model import load
from phantom_jax.inference.prediction_columns import round_significant
from phantom_jax.report.contact_sheet import write_contact_sheet
from phantom_jax.tasks.reid.identity_clusters import get_cluster_calibration


def run(model: str, input: str, output: str, overrides: dict[str, str]) -> None:
    """Runs `phantom-jax cluster`."""
    source, output_path = resolve_paths(input, output, ".csv")
    sheet_path = validate_output_path(str(output_path.with_suffix(".html")), ".html")
    paths = readers.read_inputs(source, readers.parse_read_options(overrides).columns).table.path
    embedder = load(model)
    calibration = get_cluster_calibration(embedder, len(paths))
    images = ImageStream(paths, embedder.preprocessing)
    embeddings = embedder.embed_preprocessed(images).embeddings
    is_readable = images.get_readable_mask()
    cluster_ids = cluster_embeddings(embeddings, calibration.clustering_parameters)  # 0: singleton.
    confidence = estimate_confidence(embeddings, cluster_ids, calibration.logistic_coefficients)
    is_uncertain = confidence < LOW_CONFIDENCE_THRESHOLD

    columns = {
        "cluster": [cluster_id or "" for cluster_id in cluster_ids.tolist()],
        "confidence": round_significant(confidence),
        "caution": np.where(is_uncertain, "may mix individuals", ""),
    }
    write_output_csv(output_path, make_image_columns(paths, images, columns))
    write_contact_sheet(
        paths[is_readable], cluster_ids, confidence, embedder.preprocessing, sheet_path
    )
    mark_replaceable(sheet_path)
    uncertain_count = len(set(cluster_ids[is_uncertain]))
    caution = (
        f"{uncertain_count:,} of the clusters may mix individuals (confidence under "
        f"{LOW_CONFIDENCE_THRESHOLD:g}); check those first"
    )
    print_summary(
        grouped=f"{np.count_nonzero(cluster_ids):,} images into {cluster_ids.max():,} clusters; "
        f"{np.sum(cluster_ids == 0):,} are singletons",
        caution=caution if uncertain_count else "",
        skipped=describe_unreadable(images),
        output=f"{output_path}, which training accepts as data.path",
        sheet=str(sheet_path),
        next=describe_review_command(model, output_path),
    )
