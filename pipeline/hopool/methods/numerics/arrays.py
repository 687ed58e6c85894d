"""Array types and index arithmetic that every layer shares. This module does not import Numba."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
State = dict[str, Array]


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def split_range(start: int, stop: int, max_length: int) -> list[slice]:
    """Split `range(start, stop)` into slices of `max_length`. The last one may be shorter."""
    return [slice(first, min(first + max_length, stop)) for first in range(start, stop, max_length)]


def split_evenly(count: int, max_length: int) -> list[slice]:
    """Split `range(count)` into the fewest slices of at most `max_length`, with nearly equal lengths."""
    if not count:
        return []
    slice_count = -(-count // max_length)
    return split_range(0, count, -(-count // slice_count))


def rank_within_strata(strata: Array, sort_keys: Array) -> Array:
    """Return each row's rank by `sort_keys` among the rows of its stratum."""
    order = np.lexsort((sort_keys, strata))
    ranks = np.empty(len(order), int)
    ranks[order] = np.arange(len(order)) - np.searchsorted(strata[order], strata[order])
    return ranks


def sample_stratified(strata: Array, sort_keys: Array, count: int) -> Array:
    """Return the indices of `count` rows, taken from each stratum in turn in the order of `sort_keys`."""
    return np.lexsort((sort_keys, rank_within_strata(strata, sort_keys)))[:count]
