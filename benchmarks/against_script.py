"""Trains `classify` and benchmarks/script.py on the same splits, with and without flipped labels.

python -m benchmarks.against_script DATA WORKDIR [--folds | --domains A,B] [--balanced]

`classify` holds out no test split from a small dataset, so one is requested if the source has none.
The validation split is the default's. If there is one, the script also trains on it.
"""

import argparse
from pathlib import Path

import numpy as np

import phantom_jax
from benchmarks import script
from benchmarks.dinov2 import ENCODER, make_feature_store
from phantom_jax.core.process import prepare_process
from phantom_jax.data.sources.readers import locate_source, read_labeled_images
from phantom_jax.data.sources.table_readers import read_columns
from phantom_jax.data.splits.assignment import DEFAULT_FRACTION
from phantom_jax.data.table import ReadOptions
from phantom_jax.ops.folds import NUM_FOLDS, assign_stratified_folds


def list_cases(args):
    """Returns each run's name, data and config overrides."""
    if args.domains:
        return [(x, args.data, {"data.holdout_domain": x}) for x in args.domains.split(",")]
    if not args.folds:
        return [("all", args.data, {"data.test_fraction": DEFAULT_FRACTION})]
    table = read_labeled_images(locate_source(args.data), ReadOptions()).table
    sort_keys = np.random.default_rng(0).random(len(table))
    fold_ids = assign_stratified_folds(table.label.astype(str), sort_keys)
    splits = (np.where(fold_ids == fold, "test", "train") for fold in range(NUM_FOLDS))
    manifests = ({"path": table.path, "label": table.label, "split": split} for split in splits)
    return [(f"fold{fold}", manifest, {}) for fold, manifest in enumerate(manifests)]


def get_class_tokens(splits, use_our_tokens):
    """Returns timm's class tokens, or ours, which are cached and match them on square images."""
    if not use_our_tokens:
        return script.extract_class_tokens(splits["path"], bfloat16=True)
    store = make_feature_store(ENCODER.make_preprocessing((224, 224), "stretch"))
    return np.split(store.read(np.array(splits["digest"], object))["pooled"], 2, axis=1)[0]


def compare_predictions(run, args, token_cache):
    """Scores the run and the script on the run's test split.

    Returns:
        Whether each prediction is correct, shape `[2, images]` with `classify` first, and each
        image's weight in the accuracy.
    """
    splits = read_columns(run.path / "splits.csv")
    if not token_cache.keys() >= set(splits["path"]):
        token_cache.update(
            zip(splits["path"], get_class_tokens(splits, args.our_tokens), strict=True)
        )
    tokens = np.stack([token_cache[path] for path in splits["path"]])
    is_test, labels = np.array(splits["split"]) == "test", np.array(splits["noisy_label"])
    predict = script.fit_classifier(tokens[~is_test], labels[~is_test], args.balanced)
    predictions = [
        read_columns(run.path / "predictions.csv")["prediction"],
        predict(tokens[is_test]),
    ]
    _, class_indices, counts = np.unique(labels[is_test], return_inverse=True, return_counts=True)
    weights = 1 / counts[class_indices] if args.balanced else np.ones(len(class_indices))
    return np.array(predictions) == labels[is_test], weights / weights.sum()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("workdir", type=Path)
    parser.add_argument("--folds", action="store_true", help="test on each of five folds")
    parser.add_argument("--domains", help="hold out each of these domains in turn")
    parser.add_argument("--balanced", action="store_true", help="score by balanced accuracy")
    parser.add_argument("--our-tokens", action="store_true", help="give the script our features")
    args, token_cache = parser.parse_args(), {}
    prepare_process()
    for noise_rate in (0, 0.3):
        results = []
        for name, data, overrides in list_cases(args):
            workdir = args.workdir / f"{name}-{noise_rate}"
            overrides = overrides | {"data.label_noise": noise_rate}
            run = phantom_jax.train(data, workdir=workdir, overrides=overrides)
            is_correct, weights = compare_predictions(run, args, token_cache)
            differences = is_correct[0].astype(float) - is_correct[1]
            variance = np.square(weights * (differences - weights @ differences)).sum()
            accuracy, baseline = is_correct @ weights
            results.append([accuracy, baseline, variance])
            title = f"{workdir.name}: classify ({run.results['tuning']['kept']})"
            print(f"{title} {accuracy:.1%}, script {baseline:.1%}", flush=True)
        accuracy, baseline, variance = np.mean(results, 0)
        error = f"paired standard error {np.sqrt(variance / len(results)):.1%}"
        print(f"Mean: classify {accuracy:.1%}, script {baseline:.1%}, {error}")


if __name__ == "__main__":
    main()
