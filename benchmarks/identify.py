"""Compares the default `identify` and `cluster` with nearest neighbors on DINOv2-S features.

python -m benchmarks.identify IDENTITIES SCRATCH [--known N --photos N] [--draws N]
python -m benchmarks.identify IDENTITIES SCRATCH --sizes 8 25 60 --draws 8

Each draw trains on some identities, and then queries new images of them, of identities enrolled
afterward, and of impostors. The baseline gets oracle thresholds, which are set on the true labels.
With --sizes, 100 identities are encoded once, and the thresholds are compared with oracle ones.
"""

import argparse
from pathlib import Path

import numpy as np
from sklearn.cluster import AgglomerativeClustering
from sklearn.metrics import adjusted_rand_score

import phantom_jax
from benchmarks.dinov2 import ENCODER, make_feature_store
from benchmarks.open_set import FALSE_MATCH_RATE, print_table
from phantom_jax.core.files import write_csv
from phantom_jax.core.process import prepare_process
from phantom_jax.data.images.collection import decode_images
from phantom_jax.data.loading import select_image_size
from phantom_jax.data.sources.readers import read_labeled_images
from phantom_jax.data.splits.assignment import compute_group_ids
from phantom_jax.data.splits.near_duplicates import assign_duplicate_groups
from phantom_jax.data.table import ReadOptions, Table
from phantom_jax.ops.folds import group_indices_by_value
from phantom_jax.ops.normalization import l2_normalize


def split_identities(table, args, rng):
    """Returns the gallery, its queries, the same for later enrollments, and the impostors."""
    identities = [rng.permutation(rows) for rows in group_indices_by_value(table.label)]
    identities = [rows for rows in identities if len(rows) >= args.photos + 2]
    identities = [identities[index] for index in rng.permutation(len(identities))]
    known_count = args.known or len(identities) * 3 // 4
    enrolled_count = known_count + args.known // 3
    max_images, splits = args.photos or None, []
    for subset in (identities[:known_count], identities[known_count:enrolled_count]):
        gallery, queries = [], []
        for rows in subset:
            query_count = 2 if args.photos else max(len(rows) // 4, 1)
            gallery.extend(rows[query_count:][:max_images])
            queries.extend(rows[:query_count])
        splits += [gallery, queries]
    impostors = [row for rows in identities[enrolled_count:][:60] for row in rows[:max_images]]
    return [table[np.array(rows, int)] for rows in (*splits, impostors)]


def remove_near_duplicates(queries, gallery, preprocessing):
    """Returns the queries that have no near-duplicate or burst image in the gallery."""
    table = Table.concatenate([queries, gallery])
    images, _ = decode_images(table.path.tolist(), preprocessing)
    table = table.replace(digest=images.digests)
    group_ids = compute_group_ids(assign_duplicate_groups(table, images, include_bursts=True))
    return queries[~np.isin(group_ids[: len(queries)], group_ids[len(queries) :])]


def get_pooled_features(store, table):
    images, _ = decode_images(table.path.tolist(), store.extractor.preprocessing)
    return store.get_features(images)["pooled"]


def score_baseline(store, gallery, queries, impostors, is_clustered):
    """Scores nearest neighbors and average linkage on class tokens, with oracle thresholds."""
    gallery_tokens, query_tokens, impostor_tokens = (
        l2_normalize(get_pooled_features(store, x)[:, :384]) for x in (gallery, queries, impostors)
    )
    similarities = query_tokens @ gallery_tokens.T
    threshold = np.quantile((impostor_tokens @ gallery_tokens.T).max(1), 1 - FALSE_MATCH_RATE)
    is_correct = gallery.label[similarities.argmax(1)] == queries.label
    rand_indices = []
    for cluster_count in range(2, is_clustered.sum(), 3):
        model = AgglomerativeClustering(cluster_count, metric="cosine", linkage="average")
        cluster_ids = model.fit_predict(impostor_tokens[is_clustered])
        rand_indices.append(adjusted_rand_score(impostors.label[is_clustered], cluster_ids))
    return {
        "baseline: top-1": is_correct.mean(),
        "baseline: identified": np.mean(is_correct & (similarities.max(1) > threshold)),
        "baseline: adjusted Rand": max(rand_indices),
    }


def score_draw(table, store, args, seed):
    """Trains on one random split, and returns its scores and the baseline's."""
    rng, directory = np.random.default_rng(seed), args.scratch / str(seed)
    gallery, queries, added, added_queries, impostors = split_identities(table, args, rng)
    queries = remove_near_duplicates(queries, gallery, store.extractor.preprocessing)
    manifest, extended_manifest = directory / "trained.csv", directory / "extended.csv"
    for path, rows in (manifest, gallery), (extended_manifest, Table.concatenate([gallery, added])):
        write_csv(path, {"path": rows.path, "label": rows.label})
    model = phantom_jax.train(manifest, workdir=directory / "run", config="reid").model
    inputs, query_count = Table.concatenate([queries, impostors]), len(queries)
    matches = phantom_jax.Gallery(model, manifest).identify(inputs.path)
    names = np.array(matches.identities)
    is_correct = [x[0] for x in matches.candidates] == inputs.label
    is_clustered = np.isin(impostors.label, list(dict.fromkeys(impostors.label))[:20])
    cluster_ids = phantom_jax.cluster(model, impostors.path[is_clustered])
    cluster_ids = np.where(cluster_ids, cluster_ids, -np.arange(len(cluster_ids)))
    weights = np.repeat([0.5 / query_count, 0.5 / len(impostors)], [query_count, len(impostors)])
    bins = np.digitize(matches.confidence, np.linspace(0, 1, 6))
    scores = {
        "top-1": is_correct[:query_count].mean(),
        "identified": np.mean(names[:query_count] == queries.label),
        "false-match rate": np.mean(names[query_count:].astype(bool)),
        "ECE": np.abs(np.bincount(bins, weights * (matches.confidence - is_correct))).sum(),
        "adjusted Rand": adjusted_rand_score(impostors.label[is_clustered], cluster_ids),
    }
    if len(added):
        inputs, query_count = Table.concatenate([added_queries, impostors]), len(added_queries)
        matches = phantom_jax.Gallery(model, extended_manifest).identify(inputs.path)
        names = np.array(matches.identities)
        scores["enrolled: identified"] = np.mean(names[:query_count] == added_queries.label)
        scores["enrolled: false matches"] = np.mean(names[query_count:].astype(bool))
    return scores | score_baseline(store, gallery, queries, impostors, is_clustered)


def compare_thresholds(table, args):
    """Encodes up to 10 images of 100 identities as `reid` does, and prints the open-set table."""
    rng = np.random.default_rng(0)
    identities = [rng.permutation(rows)[:10] for rows in group_indices_by_value(table.label)]
    identities = [identities[index] for index in rng.permutation(len(identities))]
    table = table[np.concatenate(sorted(identities, key=len, reverse=True)[:100])]
    image_size = select_image_size(table.path.tolist(), frozen=True)
    store = make_feature_store(ENCODER.make_preprocessing(image_size, "stretch"), stripes=True)
    features = l2_normalize(get_pooled_features(store, table))
    print_table(features, table.label, ENCODER.num_stripe_parts, args.sizes, args.draws)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("identities", type=Path)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--known", type=int, default=0, help="training identities; default 75%%")
    parser.add_argument("--photos", type=int, default=0, help="images per identity; default 75%%")
    parser.add_argument("--draws", type=int, default=5)
    parser.add_argument("--sizes", type=int, nargs="+", help="identity counts of the galleries")
    args = parser.parse_args()
    prepare_process()
    table = read_labeled_images(args.identities.absolute(), ReadOptions(is_reid=True)).table
    table = table[~np.isin(table.label, ["", "0000"])]
    if args.sizes:
        compare_thresholds(table, args)
        return
    store = make_feature_store(ENCODER.make_preprocessing((224, 224), "stretch"))
    draws = [score_draw(table, store, args, seed) for seed in range(args.draws)]
    for name in draws[0]:
        values = 100 * np.array([scores[name] for scores in draws])
        print(f"{name:<26}{values.mean():5.1f}  ({values.min():.1f} to {values.max():.1f})")


if __name__ == "__main__":
    main()
