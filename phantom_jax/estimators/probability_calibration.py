"""`calibrate`: temperature scaling, abstention and prediction sets for any model's outputs."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike

from phantom_jax.config.options import SETTINGS, AbstainOptions
from phantom_jax.core.errors import UserError
from phantom_jax.core.process import count_usable_cores
from phantom_jax.estimators import probability_arrays
from phantom_jax.estimators.calibration import Calibration, RawOutputs
from phantom_jax.estimators.confidence_bounds import compute_conformal_threshold
from phantom_jax.estimators.temperature import fit_temperature, get_max_fit_images, softmax
from phantom_jax.estimators.thresholds import CalibrationData, LabeledOutputs, fit_thresholds

_MAX_THRESHOLD_ROWS, _MAX_TEMPERATURE_ROWS = 30_000, 4000
_CHUNK_VALUES = 2**18  # With smaller chunks, the threads mostly wait for the interpreter lock.
_ROUNDING_MARGIN = 5e-5  # Keeps rows that are tied with a threshold inside it, in float32.


class CalibratedOutputs(NamedTuple):
    """The result of `ProbabilityCalibration.apply`.

    Attributes:
        probabilities: The temperature-scaled probabilities.
        confidence: The highest probability of each row.
        abstain: Whether to withhold the prediction, so that the others meet the target error.
        prediction_sets: A mask of classes that contains the label with the requested coverage. It
            always contains the prediction.
        predictions: The column index of the highest probability.
    """

    probabilities: Float[np.ndarray, "rows classes"]
    confidence: Float[np.ndarray, " rows"]
    abstain: Bool[np.ndarray, " rows"]
    prediction_sets: Bool[np.ndarray, "rows classes"]
    predictions: Int[np.ndarray, " rows"]


@dataclasses.dataclass(frozen=True)
class ProbabilityCalibration:
    """The result of `calibrate`. Its fields are plain values, which JSON can store.

    Attributes:
        num_classes: The number of columns of `pred_probs`.
        floor: Replaces smaller probabilities before the logarithm.
        temperature: The divisor of the log-probabilities.
        max_uncertainty: The threshold on one minus the confidence, above which to abstain.
        min_probability: The threshold for membership of a prediction set.
        guarantee: Whether the target error is `certified` or `estimated`.
        target_met: False if no threshold meets the target, so that every row is abstained on.
    """

    num_classes: int
    floor: float
    temperature: float
    max_uncertainty: float
    min_probability: float
    guarantee: str
    target_met: bool

    def apply(self, pred_probs: ArrayLike) -> CalibratedOutputs:
        """Calibrates the same model's probabilities for new rows, shape `[rows, classes]`."""
        array = probability_arrays.validate_probabilities(pred_probs)
        if array.shape[1] != self.num_classes:
            raise UserError(
                f"pred_probs has {array.shape[1]} columns, expected {self.num_classes}. "
                "Pass the outputs of the model that was calibrated."
            )
        probabilities, sets = (np.empty(array.shape, x, order="F") for x in (np.float32, bool))
        confidence, abstain = np.empty(len(array), np.float32), np.empty(len(array), bool)
        predictions, size = np.empty(len(array), np.intp), _CHUNK_VALUES // self.num_classes + 1

        def apply_to_chunk(start: int) -> None:
            rows = slice(start, start + size)
            top = predictions[rows] = array[rows].argmax(1)
            chunk = np.array(array[rows], np.float32, order="F")
            np.log(np.maximum(chunk, self.floor, out=chunk), out=chunk)
            chunk -= chunk.max(1, keepdims=True)
            np.exp(np.multiply(chunk, 1 / self.temperature, out=chunk), out=chunk)
            # Summing the other classes preserves the ranking where 1 - confidence rounds to 0.
            top_indices = np.arange(len(top)), top
            chunk[top_indices] = 0
            others = chunk.sum(1)
            chunk[top_indices] = 1
            scale = confidence[rows] = 1 / (1 + others)
            probabilities[rows] = np.multiply(chunk, scale[:, None], out=chunk)
            sets[rows] = chunk >= np.minimum(scale, self.min_probability)[:, None]
            abstain[rows] = others * scale > self.max_uncertainty

        if len(array) <= size:
            apply_to_chunk(0)
        else:
            with ThreadPoolExecutor(count_usable_cores()) as pool:
                list(pool.map(apply_to_chunk, range(0, len(array), size)))
        return CalibratedOutputs(probabilities, confidence, abstain, sets, predictions)


def calibrate(
    pred_probs: ArrayLike,
    labels: ArrayLike,
    target_error: float = AbstainOptions.target_error,
    *,
    set_coverage: float = AbstainOptions.set_coverage,
    confidence: float = AbstainOptions.confidence,
    noisy_labels: bool = False,
    seed: int = 0,
) -> ProbabilityCalibration:
    """Fits a temperature, an abstention threshold and conformal prediction sets for any model.

    The methods are those of a run, including its protection of rare classes. The thresholds are
    fitted on a random sample of up to 30,000 rows, and the temperature on up to 4,000 of those.

    Args:
        pred_probs: Class probabilities for rows that the model was neither fitted nor selected on,
            shape `[rows, classes]`.
        labels: The column index of each row's class, shape `[rows]`.
        target_error: The maximum error rate among the predictions that are not abstained on.
        set_coverage: The fraction of prediction sets that contain the label, on average.
        confidence: The probability with which a `certified` threshold meets `target_error`.
        noisy_labels: Whether to allow for uniformly flipped `labels`, which prevents certification.
        seed: The seed that splits the rows between fitting and certification.

    Returns:
        `ProbabilityCalibration`. Its `apply(pred_probs)` returns `probabilities`, `confidence`,
        `abstain`, `prediction_sets` and `predictions`.

    Raises:
        ValueError: An array has an invalid shape or value, or a fraction is out of range.

    Example:
        calibration = phantom_jax.calibrate(held_out_probs, held_out_labels, target_error=0.02)
        calibration.apply(new_probs).abstain
    """
    values = {"target_error": target_error, "set_coverage": set_coverage, "confidence": confidence}
    options = AbstainOptions(
        **{name: SETTINGS[f"abstain.{name}"].parse(name, x) for name, x in values.items()}
    )
    array = probability_arrays.validate_probabilities(pred_probs)
    targets = probability_arrays.validate_class_indices(labels, array)
    max_count = min(_MAX_THRESHOLD_ROWS, get_max_fit_images(array.shape[1]))
    sample = probability_arrays.sample_rows(len(array), max_count, seed)
    floor = probability_arrays.compute_probability_floor(sampled := array.take(sample, axis=0))
    logits, nans = probability_arrays.to_logits(sampled, floor), np.full(len(sample), np.nan)
    outputs = LabeledOutputs(RawOutputs(logits, nans, nans, nans, nans), targets[sample])
    fitting_count = min(len(sample) // 2, _MAX_TEMPERATURE_ROWS)
    fitting = outputs.select_rows(slice(fitting_count))
    checking = outputs.select_rows(slice(fitting_count, None))
    temperature, _ = fit_temperature(fitting.raw.logits, fitting.labels, noisy_labels)
    certifying_count = 0 if noisy_labels else len(checking.labels)
    data = CalibrationData(fitting, checking, certifying_count, is_trusted=not noisy_labels)
    calibration, results = fit_thresholds(Calibration(temperature), data, options)

    # One fitted parameter barely biases the quantile, and all rows reduce its variance.
    label_probability = softmax(logits / temperature)[np.arange(len(sample)), outputs.labels]
    min_probability = compute_conformal_threshold(label_probability, options.set_coverage)
    return ProbabilityCalibration(
        array.shape[1],
        floor,
        temperature,
        float(calibration.max_uncertainty) * (1 + _ROUNDING_MARGIN),
        min_probability * (1 - _ROUNDING_MARGIN),
        results["guarantee"],
        results["target_met"],
    )
