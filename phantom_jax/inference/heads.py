"""Runs a model's heads on extracted features."""

import jax
import numpy as np

from phantom_jax.encoders.mode import PrecisionPolicy
from phantom_jax.features.extractor import concatenate_batches, pad_batch
from phantom_jax.features.programs import Features, compute_head_outputs
from phantom_jax.storage.bundle import Bundle

_BATCH_SIZE = 128

_jit_head_outputs = jax.jit(compute_head_outputs, static_argnums=(0, 1, 2))


class HeadRunner:
    """Pads every batch to one size, so that a row's outputs do not depend on the row count."""

    def __init__(self, bundle: Bundle) -> None:
        self._static_arguments = bundle.architecture, bool(bundle.classes), PrecisionPolicy()
        variables = {
            collection: {name: x for name, x in modules.items() if name != "backbone"}
            for collection, modules in bundle.variables.items()
        }
        self._state = jax.device_put((variables, bundle.typicality, bundle.class_means))

    def __call__(self, features: Features, *names: str) -> list[np.ndarray]:
        """Computes outputs of `compute_head_outputs`.

        Args:
            features: Arrays of shape `[n, ...]` by name. Without `statistics`, atypicality is NaN.
            *names: The outputs to return.

        Returns:
            One array of shape `[n, ...]` per name.
        """
        variables, typicality, class_means = self._state
        state = variables, typicality if "statistics" in features else None, class_means
        count = len(next(iter(features.values())))
        size = _BATCH_SIZE if count > 1 else 1
        batches = []
        for start in range(0, max(count, 1), size):
            batch = {name: pad_batch(x[start : start + size], size) for name, x in features.items()}
            outputs = _jit_head_outputs(*self._static_arguments, *state, batch)
            batches.append([np.asarray(outputs[name])[: count - start] for name in names])
        return concatenate_batches(batches)
