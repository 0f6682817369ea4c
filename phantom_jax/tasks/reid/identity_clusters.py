"""`cluster`: groups images of unknown identities."""

from collections.abc import Iterable

import numpy as np
from jaxtyping import Float, Int

from phantom_jax.core.errors import UserError
from phantom_jax.data.images.inputs import ImageLike, preprocess_image_list, to_image_list
from phantom_jax.estimators.cluster_confidence import estimate_confidence
from phantom_jax.estimators.clustering import cluster_embeddings
from phantom_jax.estimators.match_thresholds import UNCALIBRATED_MESSAGE, MatchThresholds
from phantom_jax.inference.model import Embedder, Model

MAX_CLUSTER_IMAGES = 20_000


def cluster(
    model: Model, images: ImageLike | Iterable[ImageLike], *, return_confidence: bool = False
) -> Int[np.ndarray, " images"] | tuple[Int[np.ndarray, " images"], Float[np.ndarray, " images"]]:
    """Clusters images by identity, at the threshold that was best on the model's held-out data.

    Args:
        model: A re-identification model.
        images: Up to 20,000 images, in any form that `Model.embed` accepts.
        return_confidence: Whether to return a pair of the cluster IDs and their confidence.

    Returns:
        Each image's cluster ID, counted from 1 by descending size, or 0 for a singleton. The
        confidence of an image's cluster is the mean probability that a member has the same
        identity as the rest of the cluster. It is NaN for ID 0.

    Raises:
        ValueError: An image cannot be read, there are too many, or the model has no threshold.

    Example:
        phantom_jax.cluster(model, sorted(Path("today").glob("*.jpg")))
    """
    images = to_image_list(images)
    thresholds = get_cluster_calibration(model, len(images))
    pixels = preprocess_image_list(images, model.preprocessing)
    embeddings = model.embed_preprocessed(pixels).embeddings
    ids = cluster_embeddings(embeddings, thresholds.clustering_parameters)
    if return_confidence:
        return ids, estimate_confidence(embeddings, ids, thresholds.logistic_coefficients)
    return ids


def get_cluster_calibration(model: Model, image_count: int) -> MatchThresholds:
    """Returns the model's thresholds, or raises `UserError` if it cannot cluster the images."""
    if image_count > MAX_CLUSTER_IMAGES:
        raise UserError(
            f"{image_count:,} images are too many to cluster. Pass at most "
            f"{MAX_CLUSTER_IMAGES:,} at a time."
        )
    if not isinstance(model, Embedder):
        raise UserError("Clustering by identity needs a model that was trained with --config=reid.")
    thresholds = model.match_thresholds
    if not thresholds or np.isnan(thresholds.clustering_parameters).any():
        raise UserError(UNCALIBRATED_MESSAGE)
    return thresholds
