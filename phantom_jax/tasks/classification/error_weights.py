"""Fits how a fine-tuned network's error probability grows with atypicality, on corrupted images."""

from collections.abc import Iterator

import numpy as np

from phantom_jax import corruptions
from phantom_jax.data.dataset import Dataset
from phantom_jax.data.images.collection import ImageCollection
from phantom_jax.estimators.calibration import Calibration, RawOutputs
from phantom_jax.estimators.error_probability import MIN_IMAGES, fit_error_weights
from phantom_jax.inference.model import Model

_STRENGTH_RANGES = {
    "noise": (0.1, 1.0),
    "blur": (10, 50),
    "darkness": (0.1, 0.7),
    "occlusion": (0.1, 0.6),
    "scramble": (2, 8),
}
_MAX_CORRUPTED_IMAGES = 1000
_VARIANTS_PER_IMAGE = 2


def fit_error_weights_on_corruptions(
    model: Model, data: Dataset, clean_outputs: RawOutputs, temperature: float, noise_rate: float
) -> np.ndarray | None:
    """Fits the weights of `compute_error_probability` on clean and corrupted images.

    Args:
        model: A fine-tuned classifier.
        data: Held-out images, in random order.
        clean_outputs: The model's outputs for `data`.
        temperature: The fitted temperature.
        noise_rate: The label noise rate that was fitted with it.

    Returns:
        The weights, or None if there are too few images or the weights would not help.
    """
    indices = np.arange(len(data.targets))
    if len(indices) // 2 * (1 + _VARIANTS_PER_IMAGE) < MIN_IMAGES:
        return None
    corrupted_indices = indices[:_MAX_CORRUPTED_IMAGES]
    corrupted_outputs = _compute_corrupted_outputs(model, data.images[corrupted_indices])
    source_indices = np.r_[indices, corrupted_indices.repeat(_VARIANTS_PER_IMAGE)]
    outputs = RawOutputs(*map(np.concatenate, zip(clean_outputs, corrupted_outputs, strict=True)))
    calibration = Calibration(temperature)
    probabilities, uncertainty, signals = calibration.compute_probabilities_and_signals(outputs)
    matches_label = probabilities.argmax(1) == data.targets[source_indices]
    is_first_fold = source_indices % 2 == 0
    weights = fit_error_weights(
        uncertainty, signals, matches_label, is_first_fold, noise_rate, len(model.classes)
    )
    return weights if weights.any() else None


def _compute_corrupted_outputs(model: Model, images: ImageCollection) -> RawOutputs:
    """Runs corrupted variants, which depend only on their image, through the feature cache."""
    variants = range(_VARIANTS_PER_IMAGE)
    keys = np.array([f"{digest} copy {n}" for digest in images.digests for n in variants], object)
    missing = model.feature_store.find_missing(keys)

    def iterate_missing_variants() -> Iterator[np.ndarray]:
        for key_index in missing:
            image_index, variant = divmod(key_index, _VARIANTS_PER_IMAGE)
            kind_rng = np.random.default_rng(int(images.digests[image_index], 16))
            kind = kind_rng.permutation(list(_STRENGTH_RANGES))[variant]
            rng = np.random.default_rng(list(keys[key_index].encode()))
            [image] = images.read(np.array([image_index]))
            strength = rng.uniform(*_STRENGTH_RANGES[kind])
            yield corruptions.degrade(image, kind, strength, rng, model.normalize)

    model.feature_store.compute(keys[missing], iterate_missing_variants(), len(missing))
    return RawOutputs(*model.run_heads(model.feature_store.read(keys), *RawOutputs._fields))
