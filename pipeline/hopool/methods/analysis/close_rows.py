"""Cluster near-duplicates by their signatures, for a classifier that never sees their pixels."""

import numpy as np

from hopool.methods.analysis.clusters import LINK, find_clusters
from hopool.methods.numerics.arrays import Array

REFERENCE_RANK = 8
MAX_DISTANCE_RATIO = 0.6  # of squared distances


def cluster_close_rows(gram: Array, classes: Array) -> Array:
    """Link rows that are much closer to each other than either is to its eighth neighbour, and return their clusters.

    Long signatures of distinct images are nearly equidistant, so copies stand out whatever the scale of the values.

    Parameters
    ----------
    gram : ndarray of shape (n_rows, n_rows)
        Inner products.
    classes : ndarray of shape (n_rows,)
        The class index of each row.

    Examples
    --------
    >>> rows = np.eye(12)[[*range(11), 0]]
    >>> cluster_close_rows(rows @ rows.T, np.zeros(12, int)).tolist()
    [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 0]
    """
    if len(gram) <= REFERENCE_RANK:
        return np.arange(len(gram))
    distances = np.maximum(gram.diagonal() + gram.diagonal()[:, None] - 2 * gram, 0)
    references = np.array([np.partition(row, REFERENCE_RANK)[REFERENCE_RANK] for row in distances])
    is_close = distances < MAX_DISTANCE_RATIO * references
    first, second = np.nonzero(np.triu(is_close & is_close.T, 1))
    ratios = distances[first, second] / np.minimum(references[first], references[second])
    return find_clusters(np.rec.fromarrays([first, second, 1 / (ratios + 1e-6)], LINK), classes).labels
