"""`Gallery`: open-set identification among enrolled identities."""

import dataclasses
import hashlib
import os
import threading
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from phantom_jax.config.settings import Setting
from phantom_jax.core.cache import evict_cache_entries, get_cache_directory
from phantom_jax.core.errors import UserError, make_unknown_name_error
from phantom_jax.core.files import load_or_compute, to_absolute_path
from phantom_jax.data.images.inputs import (
    ImageLike,
    preprocess_image_list,
    preprocess_images,
    to_image_list,
)
from phantom_jax.data.sources.name_normalization import (
    get_label_key,
    is_missing_label,
    normalize_name,
)
from phantom_jax.data.sources.table_readers import format_cell
from phantom_jax.data.splits.assignment import compute_group_ids
from phantom_jax.data.table import ReadOptions, Table
from phantom_jax.estimators.match_thresholds import (
    IDENTITY_GALLERY,
    IMAGE_GALLERY,
    UNCALIBRATED_MESSAGE,
    MatchThresholds,
    compute_match_probability,
    interpolate_by_set_size,
)
from phantom_jax.estimators.open_set_validation import (
    COHORT_SIZE,
    EmbedFunction,
    IdentityFeatures,
    compute_cohort_normalized_score,
)
from phantom_jax.estimators.set_weighting import average_set_embeddings
from phantom_jax.inference.model import Model
from phantom_jax.inference.prediction_columns import round_significant
from phantom_jax.metrics.similarity import top_k_indices
from phantom_jax.models.whitening import Whitening
from phantom_jax.ops.folds import group_indices_by_value
from phantom_jax.ops.normalization import l2_normalize
from phantom_jax.tasks.reid.enrollment import (
    MIN_IDENTITIES,
    Enrollment,
    assign_identity_ids,
    compute_image_weights,
    enroll,
    estimate_thresholds,
    get_embedding_function,
    get_matching_output_name,
)
from phantom_jax.tasks.reid.gallery_files import describe_images, write_gallery
from phantom_jax.tasks.reid.search import encode_files, read_galleries

FALSE_MATCH_RATE = Setting(0.05, low=1e-6, high=0.5)
_CACHE_VERSION = 4  # Increment it to invalidate every cached `Enrollment`.
_MIN_CACHED_IMAGES = 100
_CANDIDATE_COUNT = 3
_CHUNK_SIZE = 512


@dataclasses.dataclass(frozen=True)
class IdentificationResult:
    """The identity of each query, which is an image or a set of images.

    Attributes:
        identities: A name from the gallery, or None if no match exceeds the threshold.
        confidence: The probability that the first candidate is correct, if half of all queries are
            impostors. NaN if neither the gallery nor the model has enough images to estimate it.
        candidates: The three most similar identities, best first, and their `similarity`.
        guarantee: Whether the false match rate is `certified` or `estimated`.
    """

    identities: list[str | None]
    confidence: Float[np.ndarray, " queries"]
    candidates: list[list[str]]
    similarity: Float[np.ndarray, "queries candidates"]
    guarantee: str

    def to_columns(self) -> dict[str, list[Any]]:
        """Returns the columns of `identify`'s CSV file, except `path` and `error`."""
        columns: dict[str, list[Any]] = {
            "identity": [identity or "" for identity in self.identities],
            "confidence": round_significant(self.confidence).tolist(),
        }
        for index, similarity in enumerate(self.similarity.T):
            columns[f"candidate_{index + 1}"] = [names[index] for names in self.candidates]
            columns[f"similarity_{index + 1}"] = round_significant(similarity).tolist()
        return columns


class _FittedGallery(NamedTuple):
    """An immutable fit of a gallery's images, so that `identify` needs no lock while it runs."""

    names: list[str]
    enrollment: Enrollment
    embed: EmbedFunction
    stored_thresholds: MatchThresholds | None


class Gallery:
    """Known identities, each represented by all of its images. Thread-safe.

    `add`, `merge` and `remove` change only this object, and never a file. The next `identify` fits
    the thresholds again.

    Args:
        model: From `phantom_jax.load`, or a run's `model`.
        photos: A saved gallery; a directory, an archive or a table, which is read like training
            data; a list of those, which are merged; or images in any form that `Model.embed`
            accepts.
        names: The identity of each image, if `photos` are images.
        layout: `data.layout`, if the directory needs one.
        columns: `data.columns`, if the table needs it.

    Attributes:
        skipped: The number of unreadable or unlabeled images.

    Raises:
        ValueError: No image can be read, or none has a name.

    Example:
        gallery = phantom_jax.Gallery(phantom_jax.load("runs/cows"), "cows")
        gallery.identify(["today/1.jpg", "today/2.jpg"]).identities
    """

    def __init__(
        self, model: Model, photos: Any, names: Any = None, *, layout: str = "", columns: str = ""
    ) -> None:
        self._model = model
        self._output_names = get_matching_output_name(model), "atypicality"
        self._lock = threading.RLock()
        self._contents: dict[str, bytes] = {}  # The encoded in-memory images, by digest.
        self._outputs: dict[str, tuple] = {}  # For images outside the feature store, by digest.
        self._removed_digests: set[str] = set()
        sources = photos if isinstance(photos, list | tuple) else [photos]
        if names is not None:
            listing = self._encode_images(to_image_list(photos), list(map(format_cell, names)))
        elif sources and all(isinstance(source, str | os.PathLike) for source in sources):
            listing = read_galleries(model, sources, ReadOptions(layout, columns, is_reid=True))
        else:
            raise UserError(
                "names is None, but photos is not a path. Pass one name per image, as in "
                "Gallery(model, images, names)."
            )
        table = listing[listing.label != ""]
        if not len(table):
            raise UserError(
                "No image in the gallery has a name. Put each identity in its own directory, or "
                "pass one name per image, as in Gallery(model, images, names)."
            )
        self._table = encode_files(model, table) if names is None else table
        self.skipped = len(listing) - len(self._table)
        self._fitted: _FittedGallery | None = None
        self._fit()

    @property
    def names(self) -> list[str]:
        """The enrolled identities."""
        return assign_identity_ids(self._table.label)[1].tolist()

    @property
    def photos(self) -> int:
        """The number of enrolled images."""
        return len(self._table)

    def add(self, images: ImageLike | Iterable[ImageLike], identities: Any) -> None:
        """Enrolls images. One that is already enrolled, by content, takes the new identity.

        Args:
            images: One image or any number of them, in any form that `Model.embed` accepts.
            identities: One name for all of them, or one for each. A new name is a new individual,
                unless it differs from an enrolled one only in case or spacing.

        Raises:
            ValueError: An image cannot be read, or a name is missing. Nothing is then added.
        """
        images = to_image_list(images)
        is_scalar = isinstance(identities, str) or not isinstance(identities, Iterable)
        with self._lock:
            labels = [identities] * len(images) if is_scalar else identities
            labels = resolve_identities(labels, self._table.label)
            added = self._encode_images(images, labels, "identities")
            label_by_digest = dict(zip(added.digest, labels, strict=True))
            if any(
                label_by_digest[x] != label for x, label in zip(added.digest, labels, strict=True)
            ):
                raise UserError("identities gives one image two different names. Keep one.")
            added = added[np.unique(added.digest, return_index=True)[1]]
            table = self._table
            table = table.replace(label=list(map(label_by_digest.get, table.digest, table.label)))
            enrolled_digests = set(table.digest)
            is_new = [digest not in enrolled_digests for digest in added.digest]
            self._set_table(Table.concatenate([table, added[is_new]]))

    def merge(self, source: Any, target: Any) -> None:
        """Gives all images of the identity `source` to `target`. A new `target` renames it.

        Raises:
            ValueError: `source` is not enrolled, or `target` is not a valid name.
        """
        with self._lock:
            labels = self._table.label
            [target] = resolve_identities([target], labels[~(is_source := self._select(source))])
            self._set_table(self._table.replace(label=np.where(is_source, target, labels)))

    def remove(self, images: ImageLike | Iterable[ImageLike]) -> None:
        """Removes images, which match by path or by content. An identity ends with its last image.

        Raises:
            ValueError: An image is not enrolled, or none would remain. Nothing is then removed.
        """
        requested, _ = describe_images(to_image_list(images), self._model.preprocessing)
        with self._lock:
            table = self._table
            digest_by_path = dict(zip(table.path, table.digest, strict=True))
            digests = [
                digest_by_path.get(*x) for x in zip(requested.path, requested.digest, strict=True)
            ]
            if unknown := set(digests) - set(table.digest):
                index = min(map(digests.index, unknown))
                is_file = requested.path[index] != requested.digest[index]
                raise UserError(
                    f"{requested.path[index] if is_file else f'Image {index}'} is not in the "
                    "gallery. Pass enrolled images, such as those from list_images(identity)."
                )
            if not (remaining := set(table.digest) - set(digests)):
                raise UserError("images holds the whole gallery. Keep at least one image.")
            self._removed_digests.update(digests)
            self._set_table(table[[digest in remaining for digest in table.digest]])

    def list_images(self, identity: Any) -> list[str | bytes]:
        """Returns the path of each image of `identity`, or its bytes if it was given in memory."""
        with self._lock:
            paths = self._table.path[self._select(identity)]
            return [self._contents.get(path, path) for path in paths]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a gallery that `Gallery`, `--gallery` and `data.path` read, with any model.

        It has `gallery.csv` and a copy of each image, so it does not depend on the original files.
        Saving again copies only new images, and deletes the copies of removed ones.

        Args:
            path: A new or empty directory, or an earlier saved gallery. A path that ends in `.csv`
                names the manifest, and the images go into a directory beside it.

        Raises:
            ValueError: `path` holds other files, or an image file has changed since enrollment.
        """
        with self._lock:
            destination = to_absolute_path(path)
            write_gallery(destination, self._table, self._contents, self._removed_digests)

    def identify(
        self,
        images: ImageLike | Iterable[ImageLike],
        sets: Sequence[Any] | None = None,
        false_match_rate: float = FALSE_MATCH_RATE.default,
    ) -> IdentificationResult:
        """Identifies each image, or rejects it if an impostor could score as high.

        Args:
            images: One image or any number of them, in any form that `Model.embed` accepts.
            sets: A key for each image. Images with one key show one individual, and are weighted
                by their reliability. The results are then per key, in sorted order.
            false_match_rate: The fraction of impostor queries that may be given a name.

        Returns:
            `IdentificationResult`, with one entry for each image or set.

        Raises:
            ValueError: An image cannot be read, or there are no impostor scores for a threshold.
        """
        images = preprocess_images(images, self._model.preprocessing)
        return self.identify_preprocessed(images, sets, false_match_rate)

    def identify_preprocessed(
        self, images: Iterable[np.ndarray], sets: Any, false_match_rate: float
    ) -> IdentificationResult:
        """Like `identify`. `sets` may also be a function, called after `images` is consumed."""
        false_match_rate = FALSE_MATCH_RATE.parse("The false-match rate", false_match_rate)
        fitted = self._fit()
        thresholds, is_certified = self._compute_thresholds(fitted, false_match_rate)
        features, atypicality = self._model.compute_outputs(images, *self._output_names)
        if sets is None:
            sets = np.arange(len(features))
        keys = np.asarray(sets() if callable(sets) else sets)
        if keys.shape != (len(features),):
            raise UserError(
                f"sets has length {keys.size:,}, but images has length {len(features):,}. "
                "Pass one set key per image, or sets=None."
            )
        members = group_indices_by_value(keys)
        weights = [compute_image_weights(atypicality[indices]) for indices in members]
        queries = average_set_embeddings(fitted.embed(features), members, weights)
        candidates, similarity = _rank_identities(fitted, queries)
        # Impostor sets score higher than single impostor images, so the difference is subtracted.
        effective_sizes = [weight.sum() ** 2 / (weight @ weight) for weight in weights]
        offsets = interpolate_by_set_size(thresholds - thresholds[0], effective_sizes)
        cohort_weight = float(fitted.enrollment.cohort_weight)
        scores = compute_cohort_normalized_score(similarity, cohort_weight) - offsets
        identities = [
            names[0] if score > thresholds[0] else None
            for names, score in zip(candidates, scores, strict=True)
        ]
        if fitted.stored_thresholds:  # Their Platt scaling has the default cohort weight.
            scores = compute_cohort_normalized_score(similarity) - offsets
        coefficients = (fitted.stored_thresholds or fitted.enrollment).logistic_coefficients
        confidence = compute_match_probability(scores, coefficients)
        guarantee = "certified" if is_certified else "estimated"
        return IdentificationResult(
            identities, confidence, candidates, similarity[:, :_CANDIDATE_COUNT], guarantee
        )

    def _select(self, identity: Any) -> np.ndarray:
        """Returns which rows belong to `identity`, shape `[n]`."""
        labels = self._table.label
        if not (mask := labels == resolve_identities([identity], labels)[0]).any():
            raise make_unknown_name_error("identity", format_cell(identity), set(labels))
        return mask

    def _set_table(self, table: Table) -> None:
        self._table, self._fitted = table, None

    def _encode_images(
        self, images: list[Any], labels: list[str], parameter: str = "names"
    ) -> Table:
        """Computes the outputs of `images`, from `to_image_list`, and returns their rows."""
        if len(labels) != len(images):
            raise UserError(
                f"{parameter} has length {len(labels):,}, but "
                f"{'photos' if parameter == 'names' else 'images'} has length {len(images):,}. "
                "Pass one name per image."
            )
        preprocessing = self._model.preprocessing
        pixels = preprocess_image_list(images, preprocessing)
        outputs = self._model.compute_outputs(pixels, *self._output_names)
        table, contents = describe_images(images, preprocessing)
        self._contents |= contents
        self._outputs |= dict(zip(table.digest, zip(*outputs, strict=True), strict=True))
        return table.replace(label=labels)

    def _fit(self) -> _FittedGallery:
        """Returns the fit of the current images, which is computed once after each change."""
        with self._lock:
            if self._fitted is None:
                table = self._table
                enrollment = self._enroll(table[np.lexsort((table.label, table.digest))])
                embed, stored = get_embedding_function(self._model), self._model.match_thresholds
                if enrollment.components.size:  # Stored thresholds do not apply in its space.
                    embed, stored = Whitening(enrollment.mean, enrollment.components).apply, None
                self._fitted = _FittedGallery(self.names, enrollment, embed, stored)
            return self._fitted

    def _enroll(self, table: Table) -> Enrollment:
        """Enrolls `table`. The result is cached if all of its images are in the feature store."""

        def compute_fields() -> dict[str, Any]:
            features, atypicality = self._read_outputs(table)
            identity_ids, _ = assign_identity_ids(table.label)
            weights = compute_image_weights(atypicality)
            images = IdentityFeatures(features, identity_ids, weights, compute_group_ids(table))
            return enroll(self._model, images)._asdict()

        if self._outputs or len(table) < _MIN_CACHED_IMAGES:
            return Enrollment(**compute_fields())
        columns = map(list, (table.digest, table.label, table.group))
        key = hashlib.sha256(ascii((_CACHE_VERSION, self._model.fingerprint, *columns)).encode())
        evict_cache_entries("galleries")
        path = get_cache_directory("galleries") / f"{key.hexdigest()[:24]}.npz"
        return Enrollment(**load_or_compute(path, compute_fields))

    def _read_outputs(self, table: Table) -> list[np.ndarray]:
        """Returns the features `[n, d]` and atypicality `[n]` of the rows of `table`."""
        model, rows = self._model, dict(self._outputs)
        if len(stored := table[[digest not in rows for digest in table.digest]]):
            if len(evicted := model.feature_store.find_missing(stored.digest)):
                encode_files(model, stored[evicted])
            outputs = model.compute_outputs_from_cache(stored.digest, *self._output_names)
            if len(stored) == len(table):
                return outputs
            rows |= dict(zip(stored.digest, zip(*outputs, strict=True), strict=True))
        return list(map(np.array, zip(*(rows[digest] for digest in table.digest), strict=True)))

    def _compute_thresholds(
        self, fitted: _FittedGallery, false_match_rate: float
    ) -> tuple[np.ndarray, bool]:
        """Returns the threshold for each set size, and whether `false_match_rate` is certified.

        Enrolled identities serve as impostors for each other. They score too low if the model was
        trained on them, so its stored thresholds are a lower bound.
        """
        identity_count = len(fitted.names)
        estimates = []
        is_certified = False
        if fitted.enrollment.top_scores.size and (
            identity_count >= MIN_IDENTITIES or not self._model.match_thresholds
        ):
            thresholds, is_certified = estimate_thresholds(fitted.enrollment, false_match_rate)
            estimates.append(thresholds)
        if stored := fitted.stored_thresholds:
            kind = IDENTITY_GALLERY if fitted.enrollment.cohort_weight else IMAGE_GALLERY
            estimates.append(stored.compute_thresholds(kind, identity_count, false_match_rate))
        if not estimates:
            raise UserError(UNCALIBRATED_MESSAGE)
        return np.max(estimates, 0), is_certified


def resolve_identities(names: Iterable[Any], enrolled: Iterable[str]) -> list[str]:
    """Returns `names` as text, each spelled like the enrolled or earlier name that it matches.

    Raises:
        UserError: A name is empty, or is a placeholder such as `unknown`.
    """
    enrolled, labels = set(enrolled), []
    spellings = {get_label_key(label): label for label in sorted(enrolled)}
    for name in names:
        label = " ".join(normalize_name(format_cell(name)).split())
        if label not in enrolled and (not label or is_missing_label(label, is_reid=True)):
            raise UserError(f"The identity {name!r} names no individual. Choose another name.")
        labels.append(
            label if label in enrolled else spellings.setdefault(get_label_key(label), label)
        )
    return labels


def _rank_identities(
    fitted: _FittedGallery, queries: np.ndarray
) -> tuple[list[list[str]], np.ndarray]:
    """Returns each query's candidates, and the similarities `[n, k]` of the best and its cohort."""
    templates = fitted.enrollment.templates
    queries = l2_normalize(queries.reshape(-1, templates.shape[1]))
    count = min(COHORT_SIZE + 1, len(fitted.names))
    candidates, top_similarity = [], []
    for start in range(0, len(queries), _CHUNK_SIZE):
        for row in queries[start : start + _CHUNK_SIZE] @ templates.T:
            indices = top_k_indices(row, count)
            candidates.append([fitted.names[index] for index in indices[:_CANDIDATE_COUNT]])
            top_similarity.append(row[indices])
    return candidates, np.reshape(top_similarity, (-1, count))
