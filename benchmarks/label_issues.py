"""Compares a run's label issues with cleanlab's, from 5-fold cross-validation of its config.

python benchmarks/label_issues.py RUN_WITH_LABEL_NOISE SCRATCH_DIRECTORY
"""

import argparse
import time
from pathlib import Path

from phantom_jax.core.process import prepare_process

NUM_FOLDS = 5


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("scratch", type=Path)
    args = parser.parse_args()
    prepare_process()
    import cleanlab
    import numpy as np
    from sklearn.metrics import f1_score, roc_auc_score

    import phantom_jax
    from phantom_jax.config.request import Request
    from phantom_jax.core.files import write_csv
    from phantom_jax.data.dataset import encode_labels
    from phantom_jax.data.sources.table_readers import read_columns
    from phantom_jax.pipeline.stages import train_run
    from phantom_jax.storage.run_directory import RunDirectory

    run = RunDirectory(args.run)
    issues, splits = read_columns(run.label_issues), read_columns(run.splits)
    is_included = np.array(issues["split"]) != "test"  # No test label is flipped.
    issues = {name: np.array(values)[is_included] for name, values in issues.items()}
    paths, given_labels = np.array(issues["path"], object), np.array(issues["label"], object)
    true_labels = dict(zip(splits["path"], splits["label"], strict=True))
    is_flipped = given_labels != [true_labels[path] for path in paths]

    config, classes = run.read_record().settings, phantom_jax.load(run.path).classes
    config = config.override(
        {"data.label_noise": 0.0, "data.validation_fraction": 0.0, "data.test_fraction": 0.0}
    )
    fold_ids = np.random.default_rng(0).permutation(len(paths)) % NUM_FOLDS
    probabilities, start_time = np.zeros((len(paths), len(classes))), time.perf_counter()
    for fold in range(NUM_FOLDS):
        manifest, is_train = args.scratch / f"{fold}.csv", fold_ids != fold
        write_csv(manifest, {"path": paths[is_train], "label": given_labels[is_train]})
        fold_run = RunDirectory(args.scratch / str(fold))
        train_run(Request(config.override({"data.path": str(manifest)}), "", frozenset()), fold_run)
        model = phantom_jax.load(fold_run.path)
        probabilities[~is_train] = model.predict(paths[~is_train]).probabilities
    label_indices = encode_labels(given_labels, classes)
    results = {
        "phantom_jax": (np.float64(issues["score"]), np.array(issues["flagged"]) == "True"),
        "cleanlab": (
            -cleanlab.rank.get_label_quality_scores(label_indices, probabilities),
            cleanlab.filter.find_label_issues(label_indices, probabilities, n_jobs=1),
        ),
    }
    print(f"Cross-validation took {time.perf_counter() - start_time:.0f} s.")
    for name, (score, flagged) in results.items():
        auroc, f1 = roc_auc_score(is_flipped, score), f1_score(is_flipped, flagged)
        print(f"{name}: AUROC {auroc:.3f}, F1 {f1:.3f}")


if __name__ == "__main__":
    main()
