"""The probe's feature map: frozen features plus the products of their principal components.

The products give a linear classifier nonlinear decision boundaries, as a kernel does, without
storing training images. `expand` accepts NumPy or JAX arrays, so fitting and inference share it.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import linalg

from phantom_jax.ops.normalization import l2_normalize

NUM_COMPONENTS = 48
_MAX_VARIANCE_GAIN = 10  # A constant part must not amplify rounding errors.

# The parts of a feature vector: the number of equally wide parts, or the width of each.
Parts = int | tuple[int, ...]


class ProbeBasis(NamedTuple):
    """The mean of the training features, after `l2_normalize_parts`, and their PCA components."""

    mean: Float[np.ndarray, " channels"]
    components: Float[np.ndarray, "channels components"]

    def center(self, features: Any, parts: Parts) -> Any:
        """Computes the linear terms of `expand`, shape `[images, channels]`."""
        return l2_normalize(l2_normalize_parts(features, parts) - self.mean)

    def expand(self, features: Any, parts: Parts) -> Any:
        """Computes the terms that the probe classifies.

        Args:
            features: NumPy or JAX array, shape `[images, channels]`.
            parts: The parts of a row, which are normalized separately.

        Returns:
            The centered features followed by the pairwise products, shape `[images, terms]`.
        """
        centered = self.center(features, parts)
        projected = centered @ self.components
        identity = np.eye(self.components.shape[1], dtype=np.float32)
        first, second = np.triu_indices(len(identity))
        # An off-diagonal product represents both orders of its factors, so it is weighted higher.
        weights = np.where(first == second, 1, 2**0.5).astype(np.float32)
        products = (projected @ (identity[:, first] * weights)) * (projected @ identity[:, second])
        return centered.__array_namespace__().concat([centered, products], axis=1)


def fit_basis(
    features: Float[np.ndarray, "images channels"], parts: Parts, product_weight: float = 1.0
) -> tuple[ProbeBasis, Float[np.ndarray, " channels"]]:
    """Fits the PCA.

    Args:
        features: A random sample of the training features.
        parts: The parts of a row, which are normalized separately.
        product_weight: The scale of the products.

    Returns:
        The basis, and a scale for each channel that equalizes the parts' mean variance, so that one
        encoder does not dominate another. The components include it; the linear terms do not.
    """
    normalized = l2_normalize_parts(features, parts)
    centered = l2_normalize(normalized - normalized.mean(0))
    variances = np.square(centered).mean(0) + 1e-12
    scales = np.empty_like(variances)
    for part in get_part_slices(parts, len(scales)):
        scales[part] = min(variances.mean() / variances[part].mean(), _MAX_VARIANCE_GAIN) ** 0.5
    scaled = centered * scales
    largest = max(len(scales) - NUM_COMPONENTS, 0), len(scales) - 1
    _, eigenvectors = linalg.eigh(scaled.T @ scaled, subset_by_index=largest)
    components = scales[:, None] * eigenvectors * product_weight**0.5
    return ProbeBasis(normalized.mean(0), np.ascontiguousarray(components)), scales


def l2_normalize_parts(features: Any, parts: Parts) -> Any:
    """Normalizes each part of the rows of `features` `[images, channels]` separately."""
    slices = get_part_slices(parts, features.shape[1])
    return features.__array_namespace__().concat(
        [l2_normalize(features[:, part]) for part in slices], axis=1
    )


def get_part_slices(parts: Parts, channel_count: int) -> list[slice]:
    """Returns the channels of each part of a row that is `channel_count` wide."""
    widths = (channel_count // parts,) * parts if isinstance(parts, int) else parts
    return list(itertools.starmap(slice, itertools.pairwise([0, *itertools.accumulate(widths)])))
