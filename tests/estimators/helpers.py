"""Synthetic classification data for the estimators' tests."""

import numpy as np


def sample_clusters(class_sizes, std=0.3, seed=0):
    """Returns shuffled features around one-hot class means, and their labels."""
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.arange(len(class_sizes)).repeat(class_sizes))
    return np.float32(np.eye(24)[labels] + rng.normal(0, std, (len(labels), 24))), labels


def flip_labels(labels, noise_rate):
    rng, num_classes = np.random.default_rng(1), labels.max() + 1
    other_labels = (labels + rng.integers(1, num_classes, len(labels))) % num_classes
    return np.where(rng.random(len(labels)) < noise_rate, other_labels, labels)
