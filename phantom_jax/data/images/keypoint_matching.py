"""Detects images that differ by resizing, recompression, mirroring, rotation, crop or brightness.

No network is involved. Each image has two views: view `2 * i` is image `i`, and view `2 * i + 1`
is its mirror image.

1. ORB descriptors (Rublee et al., 2011), which are rotation-invariant, are cut into 32-bit visual
   words. Views that share rare words are candidate pairs.
2. RANSAC estimates an affine transform between the keypoints of a pair.
3. The pair is accepted if the aligned images correlate after band-pass filtering.
"""

import collections
import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from phantom_jax.core.logging import progress_bar
from phantom_jax.data.images.collection import ImageCollection
from phantom_jax.data.images.preprocessing import parallel_map

_SIDE, _THUMBNAIL_SIDE = 128, 64  # Images are compared at one of these sizes, in pixels.
_MIN_KEYPOINTS, _MAX_KEYPOINTS, _MAX_TOTAL_KEYPOINTS = 12, 80, 4_000_000
_DESCRIPTOR_BYTES = 32
_MAX_WORD_FREQUENCY = 200  # Exclusive. A word's frequency is the number of views that contain it.
_MIN_CANDIDATE_SCORE = 1.0
_MAX_REJECTED_CANDIDATES = 3  # Per image.
_VIEW_BATCH_SIZE = 4096  # Even, so that both views of an image are in one batch.
_MIN_INLIERS = 8
_MIN_OVERLAP = 0.4
_MIN_CORRELATION_TO_REFINE = 0.4
_MIN_CORRELATION = {_SIDE: 0.85, _THUMBNAIL_SIDE: 0.93}  # Distinct thumbnails differ less.


class _Keypoints(NamedTuple):
    coordinates: np.ndarray  # `[keypoints, 2]`
    descriptors: np.ndarray  # `[keypoints, _DESCRIPTOR_BYTES]`


class _InvertedIndex(NamedTuple):
    """One posting per rare word and view that contains it, sorted by word and then by view."""

    views: np.ndarray
    frequencies: np.ndarray
    remaining_counts: np.ndarray  # The number of later postings of the same word.


def find_near_duplicates(images: ImageCollection) -> np.ndarray:
    """Returns, for each image, the lowest index in its group of near-duplicates, shape `[n]`."""
    image_count = len(images)
    side = _SIDE if max(images.preprocessing.image_size) > _THUMBNAIL_SIDE else _THUMBNAIL_SIDE
    keypoint_count = min(_MAX_KEYPOINTS * side // _SIDE, _MAX_TOTAL_KEYPOINTS // image_count)
    keypoint_count = max(keypoint_count, _MIN_KEYPOINTS)

    def read_grayscale(index: int) -> np.ndarray:
        gray = cv2.cvtColor(images.read(slice(index, index + 1))[0], cv2.COLOR_RGB2GRAY)
        interpolation = cv2.INTER_AREA if min(gray.shape) > side else cv2.INTER_LINEAR
        return cv2.resize(gray, (side, side), interpolation=interpolation)

    def detect_in_both_views(index: int) -> list[_Keypoints]:
        image = read_grayscale(index)
        return [_detect_keypoints(view, keypoint_count) for view in (image, cv2.flip(image, 1))]

    keypoints: list[_Keypoints] = []  # By view.
    with progress_bar("Finding near-duplicates", image_count) as update_progress:
        for view_keypoints in parallel_map(detect_in_both_views, range(image_count)):
            keypoints += view_keypoints
            update_progress()

    groups = DisjointSet(range(image_count))
    rejection_counts = collections.Counter[int]()
    for target, view in _find_candidate_pairs(keypoints):
        source, is_mirrored = divmod(view, 2)
        rejection_count = max(rejection_counts[target], rejection_counts[source])
        if groups.connected(target, source) or rejection_count >= _MAX_REJECTED_CANDIDATES:
            continue
        transform = _estimate_transform(keypoints[view], keypoints[2 * target])
        if transform is not None and _verify_match(
            read_grayscale(target),
            read_grayscale(source)[:, :: -1 if is_mirrored else 1],
            transform,
        ):
            groups.merge(target, source)
        else:
            rejection_counts.update((target, source))
    roots = [groups[index] for index in range(image_count)]
    _, first_indices, inverse = np.unique(roots, return_index=True, return_inverse=True)
    return first_indices[inverse]


def _detect_keypoints(image: np.ndarray, max_count: int) -> _Keypoints:
    patch = 21 if len(image) == _SIDE else 15
    orb = cv2.ORB.create(max_count, 1.2, 3, 2 * patch // 3 + 1, patchSize=patch, fastThreshold=5)
    points, descriptors = orb.detectAndCompute(image, None)
    if not points:
        return _Keypoints(np.zeros((0, 2), np.float32), np.zeros((0, _DESCRIPTOR_BYTES), np.uint8))
    return _Keypoints(np.asarray(cv2.KeyPoint.convert(points)), descriptors)


def _find_candidate_pairs(keypoints: list[_Keypoints]) -> Iterator[tuple[int, int]]:
    """Yields `(image, view of another image)` by descending score of their shared rare words."""
    view_count = len(keypoints)
    views = np.arange(view_count).repeat([len(view.coordinates) for view in keypoints])
    words = np.concatenate([view.descriptors for view in keypoints]).view(np.uint32)
    indexes = [_build_inverted_index(column, views) for column in words.T]
    pairs, scores = [], []
    for start in range(0, view_count, _VIEW_BATCH_SIZE):
        codes = np.concatenate([_encode_shared_words(x, start, view_count) for x in indexes])
        pair_ids, frequencies = np.divmod(np.sort(codes), _MAX_WORD_FREQUENCY)
        first_indices = np.flatnonzero(np.diff(pair_ids, prepend=-1))
        pair_scores = np.add.reduceat((2 * frequencies) ** -0.5, first_indices)
        pairs.append(pair_ids[first_indices[pair_scores > _MIN_CANDIDATE_SCORE]])
        scores.append(pair_scores[pair_scores > _MIN_CANDIDATE_SCORE])
    order = np.argsort(-np.concatenate(scores), kind="stable")
    return (divmod(pair_id, view_count) for pair_id in np.concatenate(pairs)[order].tolist())


def _build_inverted_index(words: np.ndarray, views: np.ndarray) -> _InvertedIndex:
    """Indexes the uint32 `words`, shape `[keypoints]`, by the `views` that contain them."""
    postings = np.sort(words.astype(np.int64) << 31 | views)
    postings = postings[np.diff(postings, prepend=-1) > 0]
    last_indices = np.flatnonzero(np.diff(postings >> 31, append=-1))
    frequencies = np.diff(last_indices, prepend=-1)
    remaining = last_indices.repeat(frequencies) - np.arange(len(postings))
    frequencies = frequencies.repeat(frequencies)
    is_rare = (frequencies > 1) & (frequencies < _MAX_WORD_FREQUENCY)
    views = np.int32(postings[is_rare] & 2**31 - 1)
    return _InvertedIndex(views, np.uint8(frequencies[is_rare]), np.uint8(remaining[is_rare]))


def _encode_shared_words(index: _InvertedIndex, start: int, view_count: int) -> np.ndarray:
    """Returns `pair_id * _MAX_WORD_FREQUENCY + frequency` for each word shared by a pair.

    It covers the batch of views from `start`. `pair_id` is `image * view_count + view`. Each
    posting is paired with only the next three of its word, which keeps the cost linear.
    """
    batch = np.flatnonzero((index.views >= start) & (index.views < start + _VIEW_BATCH_SIZE))
    codes = []
    for offset in (1, 2, 3):
        postings = batch[index.remaining_counts[batch] >= offset]
        left, right = index.views[postings].astype(np.int64), index.views[postings + offset]
        pair_ids = left // 2 * view_count + (right ^ left & 1)  # Mirror both if `left` is mirrored.
        pair_codes = pair_ids * _MAX_WORD_FREQUENCY + index.frequencies[postings]
        codes.append(pair_codes[left // 2 != right // 2])
    return np.concatenate(codes)


def _estimate_transform(source: _Keypoints, target: _Keypoints) -> np.ndarray | None:
    """Returns the `[2, 3]` affine transform from `source` to `target`, given enough inliers."""
    if min(len(source.coordinates), len(target.coordinates)) < _MIN_INLIERS:
        return None
    matcher = cv2.BFMatcher(cv2.NORM_HAMMING, crossCheck=True)
    matches = matcher.match(source.descriptors, target.descriptors)
    if len(matches) < _MIN_INLIERS:
        return None
    source_points = source.coordinates[[match.queryIdx for match in matches]]
    target_points = target.coordinates[[match.trainIdx for match in matches]]
    transform, inliers = cv2.estimateAffine2D(
        source_points, target_points, ransacReprojThreshold=2.5, maxIters=200
    )
    return transform if transform is not None and inliers.sum() >= _MIN_INLIERS else None


def _verify_match(target: np.ndarray, source: np.ndarray, transform: np.ndarray) -> bool:
    """Thresholds the correlation. A borderline pair is retried after ECC refines the transform."""
    threshold = _MIN_CORRELATION[len(target)]
    correlation = _compute_correlation(target, source, transform)
    if _MIN_CORRELATION_TO_REFINE < correlation <= threshold:
        with contextlib.suppress(cv2.error):  # ECC does not always converge.
            initial = cv2.invertAffineTransform(transform).astype(np.float32)
            stop = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 10, 1e-3)
            _, warp = cv2.findTransformECC(target, source.copy(), initial, cv2.MOTION_AFFINE, stop)
            correlation = _compute_correlation(target, source, cv2.invertAffineTransform(warp))
            threshold = (1 + 2 * threshold) / 3  # Refinement also helps images that are only alike.
    return correlation > threshold


def _compute_correlation(target: np.ndarray, source: np.ndarray, transform: np.ndarray) -> float:
    """Correlates band-passed images where neither is black (rotation pads with black)."""
    warped = cv2.warpAffine(source.astype(np.float32), transform, target.shape)
    mask = (np.minimum(target, warped) > 3).astype(np.uint8)
    mask = cv2.erode(mask, np.ones((5, 5), np.uint8), borderValue=0)
    if mask.sum() < _MIN_OVERLAP * max((source > 3).sum(), (target > 3).sum(), 100):
        return 0
    weights = mask.astype(np.float32)

    def apply_band_pass(image: np.ndarray) -> np.ndarray:
        fine, coarse = (
            cv2.GaussianBlur(image * weights, (0, 0), sigma)
            / (cv2.GaussianBlur(weights, (0, 0), sigma) + 1e-6)
            for sigma in (1, 3)
        )
        return (fine - coarse)[mask > 0]

    x, y = apply_band_pass(target), apply_band_pass(warped)
    return x @ y / (np.sqrt((x @ x) * (y @ y)) + 1e-6)
