"""A cross-validated ridge classifier on frozen features that is robust to label noise.

docs/methods.md describes the method. Rows must be in random order, because the first ones are used
as a random sample.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import optimize, sparse
from threadpoolctl import threadpool_limits

from phantom_jax.core.logging import progress_bar
from phantom_jax.estimators.label_noise import compute_clean_pseudocount, compute_flag_limits
from phantom_jax.estimators.probe_basis import NUM_COMPONENTS, Parts, ProbeBasis, fit_basis
from phantom_jax.estimators.ridge import LeaveOneOutRidge, LinearModel, RidgePath, RidgeSums
from phantom_jax.estimators.temperature import apply_symmetric_noise, softmax

_PENALTIES = (0.06, 0.2, 0.6, 2.0, 6.0, 20.0, 60.0)
_PRIOR_WEIGHTS = (0.0, 0.025, 0.05, 0.1, 0.2)
_DEFAULT_PRIOR_WEIGHT, _MIN_PRIOR_Z_SCORE = 0.1, 1.28
_MAX_CLEANING_ITERATIONS = 6
_CLEANING_TOLERANCE = 0.003  # Cleaning stops once it changes a smaller fraction of the labels.
_RARE_CLASS_BOOST = 0.5  # 0 would maximize accuracy, and 1 balanced accuracy.
_PRODUCTS_PER_LABEL = 12  # Gives the 1,176 products their full weight from 98 labels per class.
_CHUNK_SIZE, _MIN_ROWS_FOR_THREADS = 4096, 2500
# Above either limit, labels are not cleaned: least squares averages out noise over so many rows.
_MAX_ROWS_CLEANED, _MAX_SCORES_CLEANED = 20_000, 2**23
_MAX_SCORES_SAMPLED, _MIN_ROWS_SAMPLED = 2**16, 500

_DeferredFit = Callable[[], RidgePath]


class Probe(NamedTuple):
    """A fitted probe.

    Attributes:
        basis: Expands features into the terms that the classifiers take.
        parts: The argument of `basis.expand`.
        classifier: Fitted on all rows. It returns logits.
        fold_classifiers: For each fold ID, the classifier that was fitted without that fold.
        selection_logits: The logits of the first rows in the cross-validation that selected the
            hyperparameters, shape `[rows, classes]`.
        prior_weight: The selected weight of the zero-shot prior; 0 if it does not help.
    """

    basis: ProbeBasis
    parts: Parts
    classifier: LinearModel
    fold_classifiers: dict[int, LinearModel]
    selection_logits: np.ndarray
    prior_weight: float

    def predict(self, features: np.ndarray) -> np.ndarray:
        """Returns the logits of new rows, shape `[images, classes]`."""
        return self.classifier(self.basis.expand(features, self.parts))

    def predict_out_of_fold(self, features: np.ndarray, fold_ids: np.ndarray) -> np.ndarray:
        """Returns the out-of-fold logits of training rows, shape `[images, classes]`."""
        terms = self.basis.expand(features, self.parts)
        return _predict_by_fold(self.fold_classifiers, terms, fold_ids)


class _VectorScaling(NamedTuple):
    """Maps regression scores to logits. `noise_rate` and `loss` come from the same fit."""

    scale: Float[np.ndarray, " classes"]
    bias: Float[np.ndarray, " classes"]
    noise_rate: float
    loss: float

    def merge_into(self, model: LinearModel) -> LinearModel:
        return LinearModel(model.kernel * self.scale, model.bias * self.scale + self.bias)


class _Hyperparameters(NamedTuple):
    penalty: float
    prior_weight: float


@dataclasses.dataclass(frozen=True)
class _Regression:
    """The ridge regression on the terms of one basis. See `fit_probe` for the attributes.

    Attributes:
        scales: The scale of each leading term to use. With one for each channel, the products
            are left out.
        on_fit: Called after each decomposition.
    """

    features: np.ndarray
    labels: np.ndarray
    num_classes: int
    parts: Parts
    prior: np.ndarray | None
    basis: ProbeBasis
    scales: np.ndarray
    on_fit: Callable[[], None]

    def expand(self, rows: np.ndarray | slice) -> np.ndarray:
        has_products = len(self.scales) > self.features.shape[1]
        compute_terms = self.basis.expand if has_products else self.basis.center
        terms = compute_terms(self.features[rows], self.parts)
        return np.multiply(terms, self.scales, out=terms)

    def fit_folds(self, fold_ids: np.ndarray) -> tuple[dict[int, RidgePath], _DeferredFit]:
        """Regresses the one-hot labels without each fold, and defers the fit on all rows."""
        identity = sparse.eye_array(self.num_classes, dtype=np.float32, format="csr")

        @functools.cache  # Each row is then expanded once, instead of once per fit.
        def sum_fold(fold: int) -> RidgeSums:
            rows = np.flatnonzero(fold_ids == fold)
            chunks = np.array_split(rows, math.ceil(len(rows) / _CHUNK_SIZE))
            return RidgeSums.combine(
                RidgeSums.from_rows(self.expand(x), identity[self.labels[x]]) for x in chunks
            )

        def fit_path(rows: np.ndarray) -> RidgePath:
            if len(rows) > min(_MAX_ROWS_CLEANED, _MAX_SCORES_CLEANED / self.num_classes):
                path = RidgeSums.combine(map(sum_fold, np.unique(fold_ids[rows]))).decompose()
            else:
                one_hot = identity[self.labels[rows]].toarray()
                path = _fit_with_cleaning(LeaveOneOutRidge(self.expand(rows)), one_hot)
            self.on_fit()
            return path

        paths = {i: fit_path(np.flatnonzero(fold_ids != i)) for i in np.unique(fold_ids)}
        return paths, lambda: fit_path(np.arange(len(fold_ids)))

    def solve(self, path: RidgePath, values: _Hyperparameters) -> LinearModel:
        if self.prior is None or not values.prior_weight:
            return path.solve(values.penalty)
        prior = _pad_rows(self.prior - self.prior.mean(1, keepdims=True), len(self.scales))
        return path.solve(values.penalty, values.prior_weight * prior / self.scales[:, None])

    def cross_validate(
        self, paths: dict[int, RidgePath], fold_ids: np.ndarray, values: _Hyperparameters
    ) -> _VectorScaling:
        sample = _get_sample_slice(self.num_classes)
        models = {fold: self.solve(path, values) for fold, path in paths.items()}
        scores = _predict_by_fold(models, self._sample_terms, fold_ids[sample])
        class_sizes = np.bincount(self.labels, minlength=self.num_classes)
        return _fit_vector_scaling(scores, self.labels[sample], class_sizes)

    def search(self, fold_ids: np.ndarray) -> "_SearchResult":
        """Selects the hyperparameters by coordinate descent on the cross-validated loss."""
        paths, fit_all_rows = self.fit_folds(fold_ids)
        cross_validate = functools.cache(functools.partial(self.cross_validate, paths, fold_ids))

        def select(penalties: tuple[float, ...], weights: tuple[float, ...]) -> _Hyperparameters:
            grid = [_Hyperparameters(x, weight) for x in penalties for weight in weights]
            return min(grid, key=lambda values: cross_validate(values).loss)

        penalties = _select_penalties(len(self.labels))
        best = select(penalties, (0.0,))
        if self.prior is not None:
            best = select((best.penalty,), self._list_prior_weights())
            best = select(penalties, (best.prior_weight,))
        return _SearchResult(self, paths, fit_all_rows, best, cross_validate(best))

    def _list_prior_weights(self) -> tuple[float, ...]:
        """Returns the weights to search, or just one if most rows cannot be cross-validated."""
        if np.mean(np.bincount(self.labels)[self.labels] > 1) >= 0.5:
            return _PRIOR_WEIGHTS
        # The prior has seen no label, so its accuracy on them is out of sample.
        scores = (self._sample_terms / self.scales)[:, : self.features.shape[1]] @ self.prior
        chance, count = 1 / self.num_classes, len(scores)
        excess = np.sum(scores.argmax(1) == self.labels[:count]) - chance * count
        is_informative = excess > _MIN_PRIOR_Z_SCORE * math.sqrt(count * chance * (1 - chance))
        return (_DEFAULT_PRIOR_WEIGHT * bool(is_informative),)

    @functools.cached_property
    def _sample_terms(self) -> np.ndarray:
        return self.expand(_get_sample_slice(self.num_classes))


class _SearchResult(NamedTuple):
    regression: _Regression
    paths: dict[int, RidgePath]
    fit_all_rows: _DeferredFit
    values: _Hyperparameters
    scaling: _VectorScaling


def fit_probe(
    features: Float[np.ndarray, "images channels"],
    labels: Int[np.ndarray, " images"],
    num_classes: int,
    fold_ids: Int[np.ndarray, " images"],
    parts: Parts = 1,
    domains: np.ndarray | None = None,
    prior: Float[np.ndarray, "channels classes"] | None = None,
) -> Probe:
    """Fits the classifier, with the penalty, products and prior that cross-validate best.

    Args:
        features: Frozen features, in random order.
        labels: The given class indices.
        num_classes: Number of classes, at least 2.
        fold_ids: The cross-validation fold of each row.
        parts: The parts of a row, which are normalized separately.
        domains: If given, hyperparameters are selected by leaving out each domain; `[images]`.
        prior: Maps normalized features to zero-shot logits. The ridge shrinks toward a multiple of
            it instead of toward zero, so it becomes part of the classifier's kernel.

    Returns:
        The probe, with one additional classifier for each fold.
    """
    # With few labels per class, the products overfit, so their weight grows with the labels.
    channel_count = features.shape[1]
    product_count = math.comb(min(channel_count, NUM_COMPONENTS) + 1, 2)
    product_weight = min(len(labels) / num_classes * _PRODUCTS_PER_LABEL / product_count, 1.0)
    basis, scales = fit_basis(features[:_CHUNK_SIZE], parts, product_weight)
    all_scales = np.pad(scales, (0, product_count), constant_values=1)
    selection_ids = fold_ids if domains is None else domains
    fit_count = 1 + 2 * len(set(selection_ids)) + (0 if domains is None else len(set(fold_ids)))
    # On small matrices, thread synchronization dominates, and takes seconds on a busy machine.
    thread_limit = threadpool_limits(1 if len(labels) < _MIN_ROWS_FOR_THREADS else None, "blas")
    with thread_limit, progress_bar("Fitting heads", fit_count) as advance:
        arguments = features, labels, num_classes, parts, prior, basis
        regressions = (_Regression(*arguments, x, advance) for x in (all_scales, scales))
        searches = (regression.search(selection_ids) for regression in regressions)
        best = min(searches, key=lambda x: x.scaling.loss)
        regression, paths, fit_all_rows, values, scaling = best

        def make_classifier(path: RidgePath) -> LinearModel:
            kernel, bias = scaling.merge_into(regression.solve(path, values))
            return LinearModel(
                _pad_rows(kernel * regression.scales[:, None], len(all_scales)), bias
            )

        by_fold = {fold: make_classifier(path) for fold, path in paths.items()}
        terms = basis.expand(features[:_CHUNK_SIZE], parts)
        selection_logits = _predict_by_fold(by_fold, terms, selection_ids[:_CHUNK_SIZE])
        if domains is not None:
            paths, fit_all_rows = regression.fit_folds(fold_ids)
            scaling = regression.cross_validate(paths, fold_ids, values)
            by_fold = {fold: make_classifier(path) for fold, path in paths.items()}
        classifier = make_classifier(fit_all_rows())
    return Probe(basis, parts, classifier, by_fold, selection_logits, values.prior_weight)


def _pad_rows(kernel: np.ndarray, row_count: int) -> np.ndarray:
    return np.pad(kernel, ((0, row_count - len(kernel)), (0, 0)))


def _select_penalties(row_count: int) -> tuple[float, ...]:
    """Returns the prefix of `_PENALTIES` to search. Few rows would select a large one by chance."""
    max_penalty = max((row_count / 70) ** 2, _PENALTIES[1])
    return tuple(penalty for penalty in _PENALTIES if penalty <= max_penalty)


def _fit_with_cleaning(regression: LeaveOneOutRidge, one_hot: np.ndarray) -> RidgePath:
    """Iteratively moves each row's target toward the posterior of its true class.

    The posterior combines the given label in `one_hot` with the row's leave-one-out prediction.
    """
    labels, class_sizes, num_classes = one_hot.argmax(1), one_hot.sum(0), one_hot.shape[1]
    sample, targets = _get_sample_slice(num_classes), one_hot
    penalty_indices = range(len(_select_penalties(len(labels))))
    for iteration in range(_MAX_CLEANING_ITERATIONS):
        path, scalings = regression.fit(targets), {}
        for index in penalty_indices:
            scores = regression.predict_leave_one_out(path, targets, _PENALTIES[index], sample)
            scalings[index] = _fit_vector_scaling(scores, labels[sample], class_sizes)
        best, scaling = min(scalings.items(), key=lambda item: item[1].loss)
        penalty_indices = range(max(best - 1, 0), best + 1)  # Cleaner labels need no larger one.
        scores = regression.predict_leave_one_out(path, targets, _PENALTIES[best], slice(None))
        posterior = softmax(scores * scaling.scale + scaling.bias)
        posterior *= apply_symmetric_noise(one_hot, scaling.noise_rate, num_classes)
        posterior /= posterior.sum(1, keepdims=True)
        update = _limit_relabeling(posterior, one_hot, scaling.noise_rate) - targets
        targets = targets + update * (0.75 if iteration else 1)  # Undamped updates oscillate.
        if np.abs(update).sum() / 2 < _CLEANING_TOLERANCE * len(labels):
            break
    return regression.fit(targets)


def _limit_relabeling(posterior: np.ndarray, one_hot: np.ndarray, noise_rate: float) -> np.ndarray:
    """Interpolates toward `one_hot`, so that no rare class loses more labels than its limit.

    Args:
        posterior: The probabilities of each row's true class, shape `[rows, classes]`.
        one_hot: The given labels, of the same shape.
        noise_rate: The estimated fraction of uniformly flipped labels.
    """
    labels = one_hot.argmax(1)
    error_probability = 1 - (posterior * one_hot).sum(1)
    limits = compute_flag_limits(labels, error_probability, noise_rate)
    step = (limits / (np.bincount(labels, error_probability) + 1e-9)).clip(0, 1).astype(np.float32)
    return one_hot + step[labels, None] * (posterior - one_hot)


def _fit_vector_scaling(
    scores: np.ndarray, labels: np.ndarray, counts: np.ndarray
) -> _VectorScaling:
    """Fits the scaling and the noise rate to the labels, and then boosts rare classes.

    Regression shrinks a rare class's scores most, so the scale and the bias depend on class size.

    Args:
        scores: Out-of-sample regression scores, shape `[rows, classes]`.
        labels: The given class indices, shape `[rows]`.
        counts: The size of each class in the whole training set, shape `[classes]`.
    """
    is_predictable = counts[labels] > 1  # False for the only label of a class.
    # NumPy sums over a few classes much faster in column-major order.
    scores, labels = np.asfortranarray(scores[is_predictable], np.float64), labels[is_predictable]
    rows, num_classes = np.arange(len(labels)), len(counts)
    row_count = max(len(rows), 1)
    pseudocount = compute_clean_pseudocount(counts) * len(rows) / counts.sum()
    # A weak Gaussian prior keeps the parameters finite when every prediction is correct.
    prior_mean = np.array([2.3, 0, 0, 0.05])
    # Leaving out one of few labels weakens its class, which must not be attributed to rarity.
    prior_precision = np.array([1, 1 + pseudocount, 1 + pseudocount, 1])
    rarity = -np.log((counts + 1) / (counts + 1).mean())

    def compute_loss_and_gradient(params: np.ndarray) -> tuple[float, np.ndarray]:
        log_scale, scale_slope, bias_slope, noise_rate = params
        scaled = scores * np.exp(log_scale + scale_slope * rarity)
        probabilities = softmax(scaled + bias_slope * rarity)
        p_label = probabilities[rows, labels]
        likelihood = apply_symmetric_noise(p_label, noise_rate, num_classes)
        row_weights = p_label * (1 - noise_rate * num_classes / (num_classes - 1)) / likelihood
        logit_grad = probabilities * row_weights[:, None]
        logit_grad[rows, labels] -= row_weights
        scale_grad, bias_grad = (logit_grad * scaled).sum(0), logit_grad.sum(0)
        noise_grad = ((p_label - (1 - p_label) / (num_classes - 1)) / likelihood).sum()
        noise_grad += pseudocount / (1 - noise_rate)
        grad = np.array([scale_grad.sum(), scale_grad @ rarity, bias_grad @ rarity, noise_grad])
        prior_grad = (params - prior_mean) * prior_precision
        loss = (params - prior_mean) @ prior_grad / 2 - np.log(likelihood).sum()
        loss -= pseudocount * np.log1p(-noise_rate)
        return loss / row_count, (grad + prior_grad) / row_count

    bounds = [(0, 6), (-0.5, 1), (-2, 2), (1e-4, 0.9 * (1 - 1 / num_classes))]
    result = optimize.minimize(
        compute_loss_and_gradient, prior_mean, jac=True, bounds=bounds, options={"ftol": 1e-5}
    )
    log_scale, scale_slope, bias_slope, noise_rate = result.x
    scale = np.exp(log_scale + scale_slope * rarity).astype(np.float32)
    # A class without images is never predicted.
    bias = np.where(counts > 0, (bias_slope + _RARE_CLASS_BOOST) * rarity, -30).astype(np.float32)
    return _VectorScaling(scale, bias, float(noise_rate), result.fun)


def _predict_by_fold(
    models: dict[int, LinearModel], terms: np.ndarray, fold_ids: np.ndarray
) -> np.ndarray:
    """Applies `models[fold_ids[i]]` to each row `terms[i]`."""
    outputs = np.empty((len(terms), len(next(iter(models.values())).bias)), np.float32)
    for fold, model in models.items():
        outputs[fold_ids == fold] = model(terms[fold_ids == fold])
    return outputs


def _get_sample_slice(num_classes: int) -> slice:
    return slice(max(_MAX_SCORES_SAMPLED // num_classes, _MIN_ROWS_SAMPLED))
