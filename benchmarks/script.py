"""The baseline script for `classify`: timm's DINOv2, scikit-learn and cleanlab.

python -m benchmarks.script DIRECTORY [--bfloat16]
"""

import sys
from pathlib import Path

import numpy as np
from cleanlab.filter import find_label_issues
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, cross_val_predict, train_test_split
from sklearn.preprocessing import normalize

from benchmarks.timm_tokens import extract_class_tokens


def fit_classifier(tokens, labels, balanced=False):
    """Chooses the penalty by cross-validation, drops the labels that cleanlab flags, and refits."""
    features, class_indices = normalize(tokens), np.unique(labels, return_inverse=True)[1]
    model = LogisticRegression(max_iter=300, class_weight="balanced" if balanced else None)
    scoring = "balanced_accuracy" if balanced else "accuracy"
    search = GridSearchCV(model, {"C": [1, 10, 100]}, scoring=scoring, cv=3, refit=False)
    model.set_params(**search.fit(features, class_indices).best_params_)
    probabilities = cross_val_predict(model, features, class_indices, method="predict_proba")
    flagged = find_label_issues(class_indices, probabilities, n_jobs=1)
    model.fit(features[~flagged], labels[~flagged])
    return lambda x: model.predict(normalize(x))


if __name__ == "__main__":
    paths = sorted(Path(sys.argv[1]).glob("*/*"))
    labels = np.array([path.parent.name for path in paths])
    tokens = extract_class_tokens(paths, "--bfloat16" in sys.argv)
    train, test = train_test_split(np.arange(len(paths)), test_size=0.1, random_state=0)
    predict = fit_classifier(tokens[train], labels[train])
    print(f"Accuracy: {np.mean(predict(tokens[test]) == labels[test]):.1%}")
