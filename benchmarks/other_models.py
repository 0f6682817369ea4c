"""Compares `calibrate` with MAPIE and `find_label_issues` with cleanlab, on the same arrays.

python benchmarks/other_models.py FEATURES.npz ...

Each archive has `features` and `labels`, and gives the probabilities of a logistic regression.
`python -m benchmarks.speed functions` compares their times.
"""

import collections
import sys

import cleanlab
import numpy as np
from mapie.classification import SplitConformalClassifier
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score, log_loss, roc_auc_score
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.preprocessing import scale

import phantom_jax


class Identity(ClassifierMixin, BaseEstimator):
    """Passes precomputed probabilities to MAPIE."""

    def fit(self, X, y):
        self.classes_, self.n_features_in_ = np.arange(X.shape[1]), X.shape[1]
        return self

    def predict_proba(self, X):
        return X

    def predict(self, X):
        return X.argmax(1)


def predict_mapie_sets(pred_probs, labels, new_probs):
    conformal = SplitConformalClassifier(Identity().fit(pred_probs, labels), 0.9, prefit=True)
    return conformal.conformalize(pred_probs, labels).predict_set(new_probs)[1][..., 0]


def flip_labels(labels, rng):
    offsets = rng.integers(1, labels.max() + 1, len(labels)) * (rng.random(len(labels)) < 0.2)
    return (labels + offsets) % (labels.max() + 1)


def predict_out_of_fold(features, labels):
    model, folds = LogisticRegression(C=0.01, max_iter=300), KFold(shuffle=True, random_state=0)
    return cross_val_predict(model, scale(features), labels, cv=folds, method="predict_proba")


def compare_quality(features, labels, rng):
    """Yields `(quantity, ours, peer's)`. Without a peer, that is the uncalibrated model."""
    pred_probs = predict_out_of_fold(features, labels)
    for _ in range(40):
        fit, test = np.array_split(rng.permutation(len(labels)), 2)
        result = phantom_jax.calibrate(pred_probs[fit], labels[fit]).apply(pred_probs[test])
        sets = (
            result.prediction_sets,
            predict_mapie_sets(pred_probs[fit], labels[fit], pred_probs[test]),
        )
        yield "set coverage", *(x[np.arange(len(test)), labels[test]].mean() for x in sets)
        yield "set size", *(x.sum(1).mean() for x in sets)
        yield "empty sets", *(np.mean(~x.any(1)) for x in sets)
        yield (
            "log loss",
            *(log_loss(labels[test], x) for x in (result.probabilities, pred_probs[test])),
        )
        is_error, is_answered = result.predictions != labels[test], ~result.abstain
        yield "answered", is_answered.mean(), 1
        yield (
            "answered error",
            is_error[is_answered].sum() / max(is_answered.sum(), 1),
            is_error.mean(),
        )
    given_labels = flip_labels(labels, rng)
    pred_probs, is_flipped = predict_out_of_fold(features, given_labels), given_labels != labels
    issues = phantom_jax.find_label_issues(labels=given_labels, pred_probs=pred_probs)
    flagged = cleanlab.filter.find_label_issues(given_labels, pred_probs, n_jobs=1)
    scores = -cleanlab.rank.get_label_quality_scores(given_labels, pred_probs)
    yield "label issues, F1", *(f1_score(is_flipped, x) for x in (issues.flagged, flagged))
    yield "label issues, AUROC", *(roc_auc_score(is_flipped, x) for x in (issues.score, scores))


def main():
    rng = np.random.default_rng(0)
    for path in sys.argv[1:]:
        archive, results = np.load(path), collections.defaultdict(list)
        labels = np.unique(archive["labels"], return_inverse=True)[1]
        for name, *values in compare_quality(archive["features"], labels, rng):
            results[name].append(values)
        for name, values in results.items():
            print("{}, {}: {:.3f} against {:.3f}".format(path, name, *np.mean(values, 0)))


if __name__ == "__main__":
    main()
