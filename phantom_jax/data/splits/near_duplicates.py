"""Groups near-duplicate images, so that they cannot leak between splits."""

import collections
import hashlib
import re

import numpy as np

from phantom_jax.core.cache import evict_cache_entries, get_cache_directory
from phantom_jax.core.files import load_or_compute
from phantom_jax.data.images.collection import ImageCollection
from phantom_jax.data.images.image_files import read_capture_time
from phantom_jax.data.images.keypoint_matching import find_near_duplicates
from phantom_jax.data.images.preprocessing import parallel_map
from phantom_jax.data.table import Table
from phantom_jax.ops.folds import group_indices_by_value, label_connected_components

_CACHE_VERSION = 1  # Increment when the result of `find_near_duplicates` changes.
_MIN_FIXED_VIEW_COUNT = 20
_MAX_BURST_GAP_SECONDS = 3
_ROBOFLOW_NAME = re.compile(r"(.+_(jpe?g|png|bmp|webp))\.rf\.[0-9a-f]+\.\w+", re.IGNORECASE)


def assign_duplicate_groups(
    table: Table, images: ImageCollection, include_bursts: bool = False
) -> Table:
    """Sets `duplicate_group` to the lowest digest in each group of near-duplicates.

    A large group with over a third of one label's images is ignored: it shows what that label
    looks like in general, as under a fixed camera.

    Args:
        table: `n` images with digests.
        images: Their pixels, in the same order.
        include_bursts: Whether to also group images of one label captured within seconds.

    Returns:
        `table`, where `duplicate_group` is "" for an image without near-duplicates.
    """
    digests = table.digest.astype(str)
    digests, first_indices, inverse = np.unique(digests, return_index=True, return_inverse=True)
    key = hashlib.sha256(ascii((_CACHE_VERSION, images.preprocessing)).encode() + digests.tobytes())
    evict_cache_entries("copies")
    path = get_cache_directory("copies") / f"{key.hexdigest()[:24]}.npz"
    cached = load_or_compute(path, lambda: {"rows": find_near_duplicates(images[first_indices])})
    representatives = cached["rows"][inverse]
    label_counts = collections.Counter(table.label)
    groups = np.full(len(table), "", object)
    for indices in group_indices_by_value(representatives):
        if len(indices) > 1:
            [(label, count)] = collections.Counter(table.label[indices]).most_common(1)
            if count < _MIN_FIXED_VIEW_COUNT or 3 * count <= label_counts[label]:
                groups[indices] = str(digests[representatives[indices[0]]])
    link_keys = [table.digest, groups, _get_roboflow_originals(table)]
    if include_bursts:
        link_keys.append(_compute_burst_keys(table))
    for indices in group_indices_by_value(label_connected_components(*link_keys)):
        groups[indices] = min(table.digest[indices]) if len(indices) > 1 else ""
    return table.replace(duplicate_group=groups)


def find_label_conflicts(table: Table) -> np.ndarray:
    """Returns which rows have a near-duplicate with another label, shape `[n]`."""
    pairs = set(zip(table.duplicate_group, table.label, strict=True))
    label_counts = collections.Counter(group for group, _ in pairs if group)
    return np.array([label_counts[group] > 1 for group in table.duplicate_group], bool)


def make_duplicate_columns(table: Table) -> dict[str, np.ndarray]:
    """Returns the columns of `copies.csv`, sorted by group, with conflicting groups first."""
    table = table[table.duplicate_group != ""]
    table = table[np.lexsort((table.path, table.duplicate_group, ~find_label_conflicts(table)))]
    group_numbers = np.cumsum(np.r_[True, table.duplicate_group[1:] != table.duplicate_group[:-1]])
    columns = {"path": table.path, "label": table.label, "split": table.split}
    return columns | {"set": group_numbers, "conflict": find_label_conflicts(table)}


def _get_roboflow_originals(table: Table) -> np.ndarray:
    """Returns "label/original name" or "". Roboflow names augmented exports after their source."""
    matches = (_ROBOFLOW_NAME.fullmatch(path.rpartition("/")[2]) for path in table.path)
    rows = zip(table.label, matches, strict=True)
    return np.array([f"{label}/{match[1]}" if match else "" for label, match in rows], object)


def _compute_burst_keys(table: Table) -> np.ndarray:
    """Returns a key for each sequence of one label's images with closely spaced capture times."""
    times = np.array(list(parallel_map(read_capture_time, table.path.tolist())))
    keys = np.full(len(table), "", object)
    known_times = times[~np.isnan(times)]
    # Times that are all close together come from a camera whose clock was not set.
    if len(known_times) and np.ptp(known_times) > _MAX_BURST_GAP_SECONDS * len(known_times) / 4:
        order = np.lexsort((times, table.label))
        is_same_label = table.label[order][1:] == table.label[order][:-1]
        continues_burst = is_same_label & (np.diff(times[order]) <= _MAX_BURST_GAP_SECONDS)
        keys[order] = np.cumsum(np.r_[True, ~continues_burst]).astype(str)
    return keys
