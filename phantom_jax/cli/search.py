"""Finds the most similar gallery images for each query, and writes a CSV file."""

import numpy as np

from phantom_jax.cli.inputs import resolve_paths
from phantom_jax.config.settings import Setting
from phantom_jax.core.errors import UserError
from phantom_jax.core.logging import print_summary
from phantom_jax.core.outputs import write_output_csv
from phantom_jax.data.images.streaming import ImageStream, get_query_set_keys
from phantom_jax.data.sources import readers
from phantom_jax.inference.model import load
from phantom_jax.inference.prediction_columns import round_significant
from phantom_jax.ops.folds import group_indices_by_value
from phantom_jax.tasks.reid.gallery import FALSE_MATCH_RATE
from phantom_jax.tasks.reid.search import WEIGHTINGS, encode_files, read_galleries, search_gallery

_COLUMNS = ("query", "rank", "path", "identity", "similarity", "is_match", "reliability", "error")
_REQUIRED_UNCERTAINTIES = {"data": ["data"], "model": ["model"], "paper": ["data", "model"]}


def run(
    model: str,
    gallery: list[str],
    input: str,
    output: str,
    top: int,
    sets: bool,
    weights: str,
    false_match_rate: float,
    overrides: dict[str, str],
) -> None:
    """Runs `phantom-jax search`."""
    Setting(1, low=1).parse("--top", top)
    FALSE_MATCH_RATE.parse("--false-match-rate", false_match_rate)
    Setting("", choices=tuple(WEIGHTINGS)).parse("--weights", weights)
    read_options = readers.parse_read_options(overrides)._replace(require_labels=False)
    source, output_path = resolve_paths(input, output, ".csv", *gallery)
    embedder = load(model)
    queries = readers.read_inputs(source).table
    gallery_files = read_galleries(embedder, gallery, read_options)

    images = ImageStream(queries.path, embedder.preprocessing)
    query_outputs = embedder.embed_preprocessed(images)
    is_readable = images.get_readable_mask()
    for kind in _REQUIRED_UNCERTAINTIES.get(weights, []):
        if np.isnan(getattr(query_outputs, f"{kind}_uncertainty")[0]):
            raise UserError(
                f"--weights={weights} needs a model with a {kind} uncertainty, such as ual's. "
                "This one has none, so use --weights=reliability or equal."
            )
    query_keys = (get_query_set_keys(queries) if sets else queries.path)[is_readable]
    query_sets = group_indices_by_value(query_keys)
    table = encode_files(embedder, gallery_files)
    [embeddings] = embedder.compute_outputs_from_cache(table.digest, "embeddings")
    rankings = search_gallery(
        embedder, query_outputs, query_sets, embeddings, WEIGHTINGS[weights], top, false_match_rate
    )

    rows: list[tuple] = []
    top_matches = []  # `is_match` of each query's first result; "" if the model has no threshold.
    for indices, ranking in zip(query_sets, rankings, strict=True):
        is_match = (
            [""] * len(ranking.rows) if ranking.is_match is None else ranking.is_match.tolist()
        )
        reliability, *similarity = round_significant([ranking.reliability, *ranking.similarity])
        results = (table.path[ranking.rows], table.label[ranking.rows], similarity, is_match)
        for rank, result in enumerate(zip(*results, strict=True), 1):
            rows.append((query_keys[indices[0]], rank, *result, reliability, ""))
        top_matches.append(is_match[0])
    for path, error in zip(queries.path[~is_readable], images.errors[~is_readable], strict=True):
        rows.append((path, *[""] * (len(_COLUMNS) - 2), error))
    columns = dict(zip(_COLUMNS, zip(*rows, strict=True), strict=True))
    if is_readable.all():
        del columns["error"]
    write_output_csv(output_path, columns)

    unreadable_counts = (~is_readable).sum(), len(gallery_files) - len(table)
    skipped = "{:,} unreadable queries, {:,} in the gallery".format(*unreadable_counts)
    print_summary(
        searched=f"{len(query_sets):,} queries among {len(table):,} images",
        matches=_describe_matches(top_matches, false_match_rate),
        skipped=skipped if any(unreadable_counts) else "",
        output=str(output_path),
    )


def _describe_matches(top_matches: list[bool | str], rate: float) -> str:
    if "" in top_matches:
        return "is_match is left empty, since the model was trained without held-out identities"
    return f"{sum(map(bool, top_matches)):,} queries, at an estimated false-match rate of {rate:g}"
