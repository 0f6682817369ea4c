"""Match thresholds and probabilities from impostor scores. No identity's features are stored."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy import special

from phantom_jax.estimators.clustering import fit_clustering_parameters, pool_similarities
from phantom_jax.estimators.logistic import fit_logistic
from phantom_jax.estimators.open_set_validation import (
    COHORT_WEIGHT,
    SET_SIZES,
    FitFunction,
    IdentityFeatures,
    IdentityFold,
    compute_cohort_normalized_score,
    compute_impostor_scores,
    iterate_image_folds,
)

IMAGE_GALLERY, IDENTITY_GALLERY = 0, 1  # Gallery kinds: one entry per image, or per identity.
_NUM_GALLERY_SIZES = 24  # Powers of two.
_TAIL_PROBABILITY = 0.1
_SAFETY_FACTOR = 0.8  # An estimate targets this fraction of the allowed false-match rate.
_MAX_MARGIN_FRACTION = 0.75
_MIN_EXPECTED_MATCHES = 0.4  # Of rate * identity_count. Up to this value, the margin is largest.
UNCALIBRATED_MESSAGE = (
    "This model was trained without held-out identities, so it has no impostor scores to set a "
    "threshold by. Train it again with data.validation_fraction=0.2."
)


class MatchThresholds(NamedTuple):
    """The distribution of an impostor's top score, in galleries of 1, 2, 4, ... entries.

    The score is the cosine similarity for `IMAGE_GALLERY`, and the cohort-normalized score for
    `IDENTITY_GALLERY`.

    Attributes:
        tail_quantile: The score that 10% of impostors exceed.
        tail_scale: The mean excess above `tail_quantile`. The tail is modeled as exponential.
        logistic_coefficients: The coefficients of `compute_match_probability`.
        clustering_parameters: The parameters of `cluster_embeddings`.
    """

    tail_quantile: Float[np.ndarray, "kinds gallery_sizes set_sizes"]
    tail_scale: Float[np.ndarray, "kinds gallery_sizes set_sizes"]
    logistic_coefficients: Float[np.ndarray, " 2"]
    clustering_parameters: Float[np.ndarray, " 3"]

    def compute_thresholds(self, kind: int, gallery_size: int, rate: float) -> np.ndarray:
        """Returns the threshold for the false-match `rate`, for each of the `SET_SIZES`."""
        excess = self.tail_scale[kind] * np.log(_TAIL_PROBABILITY / (_SAFETY_FACTOR * rate))
        thresholds = self.tail_quantile[kind] + excess
        return np.array([np.interp(np.log2(gallery_size), range(len(x)), x) for x in thresholds.T])


def interpolate_by_set_size(values: np.ndarray, sizes: Sequence[int] | np.ndarray) -> np.ndarray:
    """Interpolates `values`, one for each of the `SET_SIZES`, at `sizes` on a log scale."""
    return np.interp(np.log2(sizes), np.log2(SET_SIZES), values)


def fit_match_thresholds(
    folds: Sequence[IdentityFold], images: IdentityFeatures, fit_embedding: FitFunction
) -> MatchThresholds:
    """Fits the impostor score tails, the Platt scaling and the clustering parameters.

    Impostors are scored both against their fold's gallery and against one another, and the higher
    tail is used.

    Args:
        folds: Pairs of embedded impostors and an embedded gallery.
        images: The features before embedding, which provide the genuine queries.
        fit_embedding: Fits an embedding on a subset of `images`.

    Returns:
        The fitted statistics.
    """
    tails = np.empty((2, 2, _NUM_GALLERY_SIZES, len(SET_SIZES)))
    scenarios = [(impostors, impostors) for impostors, _ in folds], folds
    for kind, size_index in np.ndindex(2, len(SET_SIZES)):
        candidates = np.array([_fit_tails(x, kind, SET_SIZES[size_index]) for x in scenarios])
        if kind == IDENTITY_GALLERY:
            held_out_count = min(len(set(x.identity_ids)) for x, _ in folds)
            _extend_tails(candidates[0], candidates[1], held_out_count)
        highest = candidates.sum(-1).argmax(0)
        tails[:, kind, :, size_index] = candidates[highest, range(_NUM_GALLERY_SIZES)].T
    matrices = _score_impostors(folds, IDENTITY_GALLERY, 1)
    top_scores = [_compute_top_scores(x, x.shape[1], IDENTITY_GALLERY) for x in matrices]
    identity_ids = images.identity_ids
    genuine = score_genuine_queries(iterate_image_folds(images, fit_embedding), identity_ids)
    coefficients = fit_platt_scaling(*genuine, np.concatenate(top_scores))
    parameters = fit_clustering_parameters(pool_similarities(folds, identity_ids), identity_ids)
    return MatchThresholds(tails[0], tails[1], coefficients, parameters)


def _fit_tails(folds: Sequence[IdentityFold], kind: int, set_size: int) -> np.ndarray:
    """Returns the tail's quantile and scale, shape `[gallery_sizes, 2]`.

    Beyond the available gallery size, the exceedance probability grows in proportion to the size.
    """
    matrices = _score_impostors(folds, kind, set_size)
    max_size, tails = min(x.shape[1] for x in matrices), []
    for exponent in range(_NUM_GALLERY_SIZES):
        if 2**exponent < 2 * max_size:
            size = min(2**exponent, max_size)
            scores = np.concatenate([_compute_top_scores(x, size, kind) for x in matrices])
            quantile = np.quantile(scores, 1 - _TAIL_PROBABILITY) if len(scores) else -1
            excess = scores[scores > quantile].astype(np.float64) - quantile
            scale = excess.sum() / max(len(excess), 1)
        # The cohort's similarities also grow with the gallery, which cancels most of the growth.
        growth = scale * (1 if kind == IMAGE_GALLERY else 1 - COHORT_WEIGHT)
        tails.append((quantile + growth * np.log(2**exponent / size), scale))
    return np.array(tails)


def _extend_tails(tails: np.ndarray, reference: np.ndarray, measured_size: int) -> None:
    """Continues `tails` beyond `measured_size` parallel to `reference`, in place.

    A cohort-normalized score falls until a gallery is large enough to supply a close cohort. The
    few held-out identities end before that point, so their own extrapolation is far too high.

    Args:
        tails: The result of `_fit_tails` for impostors against one another.
        reference: The same against their fold's gallery, which is larger.
        measured_size: The number of identities behind `tails`.
    """
    index = int(np.log2(measured_size))
    tails[index + 1 :] = reference[index + 1 :]
    tails[index + 1 :, 0] += np.sum(tails[index] - reference[index])


def _score_impostors(folds: Sequence[IdentityFold], kind: int, set_size: int) -> list[np.ndarray]:
    """Returns each fold's similarities, shape `[impostor images, gallery entries]`."""
    matrices = []
    for impostors, gallery in folds:
        ids = gallery.identity_ids if kind == IMAGE_GALLERY else np.unique(gallery.identity_ids)
        entries = gallery.features if kind == IMAGE_GALLERY else gallery.compute_templates()[ids]
        scores = compute_impostor_scores(impostors, set_size, entries, ids)
        if kind == IMAGE_GALLERY:  # Consecutive images share an identity, which lowers the top.
            scores = np.random.default_rng(0).permutation(scores, axis=1)
        matrices.append(scores)
    return matrices


def _compute_top_scores(scores: np.ndarray, gallery_size: int, kind: int) -> np.ndarray:
    """Returns each impostor's top score in up to eight disjoint galleries of `gallery_size`."""
    gallery_count = min(scores.shape[1] // gallery_size, 8)
    galleries = scores[:, : gallery_count * gallery_size].reshape(-1, gallery_size)
    galleries = galleries[np.isfinite(galleries).any(1)]
    return galleries.max(1) if kind == IMAGE_GALLERY else compute_cohort_normalized_score(galleries)


def compute_match_threshold(
    top_scores: np.ndarray, identity_ids: np.ndarray, rate: float, is_held_out: bool
) -> tuple[float, bool]:
    """Computes the score that a new impostor exceeds with a probability of at most `rate`.

    The images of one identity are not independent, so each identity counts as one sample, and the
    new impostor as one more (conformal risk control). That bound requires many held-out
    identities. Otherwise the threshold is an estimate, which also targets less than `rate`.

    Args:
        top_scores: The top score of each impostor image, shape `[images]`.
        identity_ids: The identity of each impostor image, shape `[images]`.
        rate: The allowed false-match rate.
        is_held_out: Whether the impostors were excluded from every fit.

    Returns:
        The threshold, and whether it is a certified bound.
    """
    _, identity_indices, counts = np.unique(identity_ids, return_inverse=True, return_counts=True)
    conformal_weight = rate * (len(counts) + 1) - 1
    is_certified = is_held_out and conformal_weight >= rate * len(counts) / 2
    max_weight = conformal_weight
    if not is_certified:
        max_weight = min(conformal_weight, _SAFETY_FACTOR * rate * len(counts))
    order = np.argsort(top_scores)[::-1]
    rank = np.searchsorted((1 / counts)[identity_indices[order]].cumsum(), max_weight, "right")
    return float(top_scores[order[min(rank, len(order) - 1)]]), is_certified


def compute_margin(
    threshold: float, median_score: float, identity_count: int, rate: float
) -> float:
    """Computes the safety margin of a threshold estimated from too few identities for `rate`.

    A small gallery seldom contains two similar identities, although real impostors include some.
    The margin is a fraction of the gap to the median genuine score, so it is 0 if genuine queries
    score no higher than impostors.

    Args:
        threshold: The result of `compute_match_threshold`.
        median_score: The median score of the gallery's held-out images.
        identity_count: The number of identities in the gallery.
        rate: The allowed false-match rate.

    Returns:
        The non-negative value to add to `threshold`.
    """
    fraction = _MAX_MARGIN_FRACTION * min(_MIN_EXPECTED_MATCHES / (rate * identity_count), 1)
    return fraction * max(median_score - threshold, 0)


def compute_match_probability(scores: np.ndarray, logistic_coefficients: np.ndarray) -> np.ndarray:
    """Converts cohort-normalized `scores` to the probability that the top identity is correct."""
    return special.expit(logistic_coefficients[0] * scores + logistic_coefficients[1])


def score_genuine_queries(
    folds: Iterable[tuple[np.ndarray, np.ndarray]],
    identity_ids: np.ndarray,
    cohort_weight: float = COHORT_WEIGHT,
) -> tuple[Float[np.ndarray, " queries"], Bool[np.ndarray, " queries"]]:
    """Scores the held-out images of enrolled identities.

    Args:
        folds: The result of `iterate_image_folds`.
        identity_ids: The identity of every image, shape `[images]`.
        cohort_weight: Passed to `compute_cohort_normalized_score`.

    Returns:
        Each held-out image's cohort-normalized score, and whether its top identity is correct.
    """
    scores, is_correct = [np.zeros(0)], [np.zeros(0, bool)]
    for rows, similarities in folds:
        scores.append(compute_cohort_normalized_score(similarities, cohort_weight))
        is_correct.append(similarities.argmax(1) == identity_ids[rows])
    return np.concatenate(scores), np.concatenate(is_correct)


def fit_platt_scaling(
    genuine_scores: np.ndarray, is_correct: np.ndarray, impostor_scores: np.ndarray
) -> np.ndarray:
    """Fits the coefficients of `compute_match_probability`.

    Args:
        genuine_scores: From `score_genuine_queries`, shape `[queries]`.
        is_correct: From `score_genuine_queries`, shape `[queries]`.
        impostor_scores: Shape `[impostors]`. Their total weight equals that of the genuine queries.

    Returns:
        The slope and the intercept. They are NaN without impostors or without a correct match.
    """
    if not len(impostor_scores) or not is_correct.any():
        return np.full(2, np.nan)
    counts = len(genuine_scores), len(impostor_scores)
    weights = np.repeat([1, counts[0] / counts[1]], counts)
    is_match = np.r_[is_correct, np.zeros(len(impostor_scores), bool)]
    return fit_logistic(np.r_[genuine_scores, impostor_scores], is_match, weights)
