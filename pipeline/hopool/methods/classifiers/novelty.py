"""Novelty: a signature's cosine distance to the nearest of a few prototypes of the training signatures.

The prototypes are cluster means at unit length. They separate a withheld class as well as all training signatures do.
"""

import numpy as np

from hopool.methods.classifiers.selection import assign_folds
from hopool.methods.classifiers.targets import Targets
from hopool.methods.numerics.arrays import Array
from hopool.methods.numerics.embedding import cluster_rows, embed_rows

MIN_PROTOTYPES, MAX_PROTOTYPES = 32, 256
EMBEDDING_SIZE = 64
FOLD_COUNT = 10
NOVEL_QUANTILE = 0.99
MIN_SCALE = 1e-3  # above the rounding error of stored prototypes


def count_prototypes(n_classes: int) -> int:
    return int(np.clip(2 * n_classes, MIN_PROTOTYPES, MAX_PROTOTYPES))


def compute_novelty(products: Array) -> Array:
    """Return the distances (n_images,), given the products (n_images, n_prototypes) of unit-length signatures."""
    return np.maximum(1 - products.max(axis=1), 0)


def fit_prototypes(gram: Array, targets: Targets, count: int, seed: int) -> tuple[Array, float]:
    """Return the combinations of rows (n_rows, count) that are the prototypes, and the scale of novelty.

    The scale is the distance that 1% of held-out rows exceed.
    """
    members = np.eye(count)[cluster_rows(embed_rows(gram, EMBEDDING_SIZE, seed), count, seed)]
    sums, folds = gram @ members, assign_folds(targets, FOLD_COUNT, seed)
    distances = np.empty(len(gram))
    for is_held_out in (folds == fold for fold in np.unique(folds)):
        retained_sums = sums - gram[:, is_held_out] @ members[is_held_out]
        inverse_norms = _invert_norms(members[~is_held_out], retained_sums[~is_held_out])
        distances[is_held_out] = compute_novelty(retained_sums[is_held_out] * inverse_norms)
    scale = max(float(np.quantile(distances, NOVEL_QUANTILE, method="higher")), MIN_SCALE)
    return members * _invert_norms(members, sums), scale


def _invert_norms(members: Array, sums: Array) -> Array:
    """Return one over the norm of each cluster's sum, or 0 for an empty cluster."""
    squares = (members * sums).sum(axis=0)
    return np.where(squares > 0, np.maximum(squares, 1e-30) ** -0.5, 0)
