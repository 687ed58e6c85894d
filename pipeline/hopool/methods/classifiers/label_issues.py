"""How much held-out scores contradict labels."""

import numpy as np

from hopool.methods.classifiers.head import Head
from hopool.methods.numerics.arrays import Array


def score_label_issues(head: Head, scores: Array, targets: Array) -> Array:
    """Return a value for each row that is positive if the decision from `scores` differs from the dense `targets`.

    With one class for each image, it is the best other class's score less the given class's. Otherwise it is the
    largest distance, in log odds, by which a known concept is on the wrong side of its threshold.
    For a regression, it is the distance by which the number lies outside the prediction interval.
    """
    if head.is_regression:
        return np.abs(scores - targets)[:, 0] - head.thresholds[0]
    if head.is_multi_label:
        distances = -targets * (scores - head.thresholds) * head.slopes
        return np.where(targets != 0, distances, -np.inf).max(axis=1)
    return np.where(targets > 0, -np.inf, scores).max(axis=1) - np.where(targets > 0, scores, -np.inf).max(axis=1)
