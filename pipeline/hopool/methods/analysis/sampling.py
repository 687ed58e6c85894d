"""Choose the rows that are most worth labelling: a typical member of each large cluster."""

import numpy as np

from hopool.methods.numerics.arrays import Array, rank_within_strata
from hopool.methods.numerics.embedding import cluster_rows, embed_rows

EMBEDDING_SIZE = 32
UNCERTAIN_FACTOR = 10


def count_uncertain_rows(count: int) -> int:
    """Return how many of the rows with the lowest margins `count` varied rows are chosen from."""
    return UNCERTAIN_FACTOR * count


def choose_informative_rows(gram: Array, is_covered: Array, count: int, seed: int) -> Array:
    """Return up to `count` rows outside the mask `is_covered`, from clusters without a covered row first."""
    coordinates = embed_rows(gram, EMBEDDING_SIZE, seed)
    clusters = cluster_rows(coordinates, count + int(is_covered.sum()), seed)
    sizes, sums = np.bincount(clusters), np.zeros((clusters.max() + 1, coordinates.shape[1]))
    np.add.at(sums, clusters, coordinates)
    typicality = np.vecdot(coordinates, sums[clusters]) / sizes[clusters]
    ranks = rank_within_strata(clusters, np.where(is_covered, -np.inf, -typicality))
    order = np.lexsort((-sizes[clusters], ranks))
    return order[~is_covered[order]][:count]
