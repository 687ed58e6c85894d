"""Join links into clusters of near-duplicates, without letting a chain of look-alikes cover a class."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from hopool.methods.numerics.arrays import Array

LINK = np.dtype([("first", "<i4"), ("second", "<i4"), ("score", "<f4")])
MAX_CLASS_FRACTION = 2 / 3  # A component with more of a class than this is cut ...
CUT_CLASS_FRACTION = 0.1  # ... into clusters that have at most this fraction of it.
MAX_EXEMPT_SIZE = 8  # A component of this size or less is never cut: it may be one object of a small class.
CUT_STEP = 1.05  # One iteration removes a component's links up to this multiple of its lowest score.
CUT_MARGIN = 1.15


@dataclass(frozen=True)
class Clusters:
    labels: Array  # the cluster index of each item
    cut_scores: Array  # for each item, the score at or below which links were removed around it, or 0 if none were


def find_clusters(links: Array, classes: Array) -> Clusters:
    """Find the connected components of `links`, and cut those that cover a class at their weakest links.

    Links that connect most of a class show what the class has in common, such as a fixture or a template. Only the
    strongest of them indicate copies. Links with an infinite score are never removed.

    Parameters
    ----------
    links : ndarray of shape (n_links,) and dtype `LINK`
    classes : ndarray of shape (n_items,)
        The class index of each item. Use zeros for an unlabelled collection.

    Examples
    --------
    >>> chain = np.array([(index, index + 1, 0.9 if index == 3 else 0.3) for index in range(9)], LINK)
    >>> find_clusters(chain, np.zeros(10, int)).labels
    array([0, 1, 2, 3, 3, 4, 5, 6, 7, 8], dtype=int32)
    """
    labels = label_components(len(classes), links)
    cut_scores = np.zeros(len(classes), np.float32)
    is_oversized = find_oversized(labels, classes)
    if not is_oversized.any():
        return Clusters(labels, cut_scores)
    while (is_removable := is_oversized[links["first"]] & np.isfinite(links["score"])).any():
        min_scores = np.full(len(classes), np.inf, np.float32)
        np.minimum.at(min_scores, labels[links["first"][is_removable]], links["score"][is_removable])
        is_cut = np.isfinite(min_scores[labels])
        cut_scores[is_cut] = CUT_STEP * min_scores[labels[is_cut]]
        links = links[links["score"] > cut_scores[links["first"]]]
        labels = label_components(len(classes), links)
        is_oversized &= find_oversized(labels, classes, CUT_CLASS_FRACTION)
    # At the score where a chain falls apart, many of its look-alikes are still linked in pairs.
    cut_scores *= CUT_MARGIN
    return Clusters(label_components(len(classes), links[links["score"] > cut_scores[links["first"]]]), cut_scores)


def label_components(item_count: int, links: Array) -> Array:
    """Return the index of each item's connected component."""
    graph = sparse.coo_array((np.ones(len(links), bool), (links["first"], links["second"])), (item_count, item_count))
    return connected_components(graph, directed=False)[1]


def find_oversized(components: Array, classes: Array, max_fraction: float = MAX_CLASS_FRACTION) -> Array:
    """Return a mask of the items whose component has more than `max_fraction` of some class."""
    cells = components.astype(np.int64) * (classes.max(initial=0) + 1) + classes
    _, cell_indices, cell_sizes = np.unique(cells, return_inverse=True, return_counts=True)
    max_sizes = np.maximum(max_fraction * np.bincount(classes), MAX_EXEMPT_SIZE)
    return np.isin(components, components[cell_sizes[cell_indices] > max_sizes[classes]])
