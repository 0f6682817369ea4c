"""Per-sample label statistics that training accumulates, and online label correction."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

_SAMPLE_EMA_RATE = 0.3
_CLASS_EMA_RATE = 0.02
_WARMUP_FRACTION = 0.2
_MAX_RUNNER_UP_RATIO = 0.12
_MAX_CLASS_MEAN_RATIO = 0.5


class LabelStatistics(NamedTuple):
    """Running statistics whose size per sample is independent of the number of classes.

    Self-confidence is the predicted probability of a sample's given label. Fields have shape
    `[samples]` unless stated otherwise.

    Attributes:
        targets: Current training target, which may differ from the given label.
        self_confidence_sum: Sum of the self-confidence over all visits.
        visit_count: Number of terms in `self_confidence_sum`.
        self_confidence_ema: Exponential moving average (EMA) of the self-confidence.
        runner_up_class: Class other than the given label with the highest probability EMA.
        runner_up_probability_ema: Probability EMA of `runner_up_class`.
        class_mean_probability: EMA of `self_confidence_ema` over each class, shape `[classes]`.
    """

    targets: Any
    self_confidence_sum: Any
    visit_count: Any
    self_confidence_ema: Any
    runner_up_class: Any
    runner_up_probability_ema: Any
    class_mean_probability: Any

    @classmethod
    def from_targets(cls, targets: Any, num_classes: int) -> Self:
        """Returns zeroed statistics for integer `targets` of shape `[samples]`."""
        zeros, visit_count = jnp.zeros(len(targets)), jnp.zeros(len(targets), jnp.int32)
        return cls(targets, zeros, visit_count, zeros, targets, zeros, jnp.zeros(num_classes))

    def update(
        self,
        indices: Int[Array, " batch"],
        given_labels: Int[Array, " batch"],
        logits: Float[Array, "batch classes"],
    ) -> Self:
        """Returns the statistics after one visit to the samples at the dataset `indices`."""
        probabilities = jax.nn.softmax(logits)
        rows = jnp.arange(len(indices))
        given, runner_up = (rows, given_labels), (rows, self.runner_up_class[indices])
        ema = jnp.zeros_like(probabilities).at[given].set(self.self_confidence_ema[indices])
        ema = ema.at[runner_up].add(self.runner_up_probability_ema[indices])
        ema += _SAMPLE_EMA_RATE * (probabilities - ema)
        other_ema = ema.at[given].set(-1)
        zeros = jnp.zeros_like(self.class_mean_probability)
        class_counts = zeros.at[given_labels].add(1)
        batch_mean = zeros.at[given_labels].add(ema[given]) / jnp.maximum(class_counts, 1)
        decay = (1 - _CLASS_EMA_RATE) ** class_counts
        runner_up_ema = self.runner_up_probability_ema.at[indices].set(other_ema.max(1))
        return self._replace(
            self_confidence_sum=self.self_confidence_sum.at[indices].add(probabilities[given]),
            visit_count=self.visit_count.at[indices].add(1),
            self_confidence_ema=self.self_confidence_ema.at[indices].set(ema[given]),
            runner_up_class=self.runner_up_class.at[indices].set(other_ema.argmax(1)),
            runner_up_probability_ema=runner_up_ema,
            class_mean_probability=batch_mean + (self.class_mean_probability - batch_mean) * decay,
        )

    def correct_targets(
        self, indices: Int[Array, " batch"], given_labels: Int[Array, " batch"], progress: Array
    ) -> Int[Array, " batch"]:
        """Replaces labels whose self-confidence is far below both the runner-up and the class mean.

        The class mean condition protects a rare or hard class, in which all samples have low
        self-confidence. A correction is reverted as soon as either condition fails.

        Args:
            indices: Dataset indices of the samples.
            given_labels: Their labels in the dataset.
            progress: Completed fraction of training. Nothing is corrected during the warmup.

        Returns:
            The runner-up class of each corrected sample, and the given label of the others.
        """
        self_confidence = self.self_confidence_ema[indices]
        is_mislabeled = (
            (progress >= _WARMUP_FRACTION)
            & (self_confidence < _MAX_RUNNER_UP_RATIO * self.runner_up_probability_ema[indices])
            & (self_confidence < _MAX_CLASS_MEAN_RATIO * self.class_mean_probability[given_labels])
        )
        return jnp.where(is_mislabeled, self.runner_up_class[indices], given_labels)

    def compute_mean_self_confidence(self) -> Float[np.ndarray, " samples"]:
        """Returns the mean self-confidence over all visits, or NaN for an unvisited sample."""
        mean = self.self_confidence_sum / np.maximum(self.visit_count, 1)
        return np.where(self.visit_count > 0, mean, np.nan)
