"""Find the pairs of sketches that are worth verifying: the nearest neighbours of each key, in any orientation."""

__lazy_modules__ = ["faiss"]

import threading
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple, Protocol

import faiss
import numpy as np

from hopool.methods.analysis.orientations import INVERSE_ORIENTATIONS, ORIENTATION_COUNT, orient_keys
from hopool.methods.analysis.sketches import IMAGE_SKETCH
from hopool.methods.numerics.arrays import Array, split_range

# `first < second`, and `orientation` applies to `first`.
CANDIDATE = np.dtype([("first", "<i4"), ("second", "<i4"), ("orientation", "u1")])
MIN_KEY_COSINE = 0.35
DESCRIPTOR_TOLERANCE = 1e-3  # of the norm; rounding to float16 changes a value by at most 5e-4 of itself
REORIENTED_PENALTY = 1.3  # multiplies squared distances, since seven times as many unrelated keys compete there
MAX_EXHAUSTIVE_COUNT = 4096
LIST_LENGTH = 1024  # the mean number of keys in an inverted list
MAX_THOROUGH_COUNT = 2**17
BATCH_SIZE = 2048

type SearchResult = tuple[Array, Array, Array]  # squared distances, positions in the index, the queries' squared norms
type Search = Callable[[Any], SearchResult]

_probe_count_lock = threading.Lock()  # The threads of a worker share an index.


class Sketches(Protocol):
    """A one-dimensional array of sketches, which may be on disk. It is read in batches."""

    @property
    def dtype(self) -> np.dtype[Any]: ...

    def __len__(self) -> int: ...

    def __getitem__(self, indices: Any, /) -> Array: ...


class SearchSettings(NamedTuple):
    neighbour_count: int  # candidates for each query
    probe_counts: tuple[int, ...]  # the inverted lists that a query scans in each of the first orientations


def get_search_settings(sketches: Sketches) -> SearchSettings:
    """A very large collection gets two neighbours and two orientations, which takes under half of the time."""
    is_thorough = len(sketches) <= MAX_THOROUGH_COUNT
    neighbour_count, probe_counts = (5, (16,) + (4,) * (ORIENTATION_COUNT - 1)) if is_thorough else (2, (24, 4))
    return SearchSettings(neighbour_count, probe_counts if sketches.dtype == IMAGE_SKETCH else probe_counts[:1])


def search_in_process(index: Any, searches: Iterable[Search]) -> Iterator[SearchResult]:
    return (search(index) for search in searches)


def find_candidates(
    sketches: Sketches,
    indexed: Array,
    queries: Array,
    on_progress: Callable[[int], None] = lambda count: None,
    map_searches: Callable[[Any, Iterable[Search]], Iterator[SearchResult]] = search_in_process,
) -> Array:
    """Pair each of the sketches `queries` with its nearest neighbours among the sketches `indexed`.

    `map_searches` applies each picklable search to the faiss index, and yields the results in order.

    Returns
    -------
    ndarray of shape (n_candidates,) and dtype `CANDIDATE`
        Distinct pairs, in ascending order.
    """
    shape, pair_ids = (len(sketches), len(sketches), ORIENTATION_COUNT), []
    settings, spans = get_search_settings(sketches), split_range(0, len(queries), BATCH_SIZE)
    searches = (partial(_search_keys, _read_keys(sketches, queries[span]), settings) for span in spans)
    for span, result in zip(spans, map_searches(_build_index(sketches, indexed), searches), strict=True):
        query, neighbour, orientation = _select_neighbours(result, sketches, indexed, queries[span])
        orientation = np.where(query < neighbour, orientation, INVERSE_ORIENTATIONS[orientation])
        pair_ids.append(np.ravel_multi_index((*np.sort([query, neighbour], axis=0), orientation), shape))
        on_progress(span.stop - span.start)
    return np.asarray(np.rec.fromarrays(np.unravel_index(np.unique(np.concatenate(pair_ids)), shape), CANDIDATE))


def _search_keys(keys: Array, settings: SearchSettings, index: Any) -> SearchResult:
    results = []
    for orientation, probe_count in enumerate(settings.probe_counts):
        oriented = orient_keys(keys, orientation) if orientation else keys
        with _probe_count_lock:
            faiss.extract_index_ivf(index).nprobe = probe_count
            results.append(index.search(oriented, settings.neighbour_count + 1))  # One may be the query itself.
    distances, positions = map(np.hstack, zip(*results, strict=True))
    return distances, positions, np.vecdot(keys, keys)


def _select_neighbours(
    result: SearchResult, sketches: Sketches, indexed: Array, queries: Array
) -> tuple[Array, Array, Array]:
    """Return the query, the neighbour and the query's orientation of each pair."""
    distances, positions, squared_norms = result
    (neighbour_count, probe_counts), is_image = get_search_settings(sketches), sketches.dtype == IMAGE_SKETCH
    orientations = np.arange(len(probe_counts)).repeat(neighbour_count + 1)
    # These are squared distances. All image keys have the same norm, so a cosine gives a distance.
    max_distances = (2 * (1 - MIN_KEY_COSINE) if is_image else DESCRIPTOR_TOLERANCE**2) * squared_norms
    is_near = (distances <= max_distances[:, None]) & (positions >= 0) & (indexed[positions] != queries[:, None])
    distances = np.where(is_near, distances, np.inf) * np.where(orientations, REORIENTED_PENALTY, 1)
    nearest = np.argsort(distances, axis=1, kind="stable")[:, :neighbour_count]
    rows, ranks = np.nonzero(np.take_along_axis(is_near, nearest, axis=1))
    columns = nearest[rows, ranks]
    return queries[rows], indexed[positions[rows, columns]], orientations[columns]


def _build_index(sketches: Sketches, indexed: Array) -> Any:
    """Build an inverted file index. A large one ranks 4-bit product codes, and then the best by their exact keys."""
    (key_length,), key_type = sketches.dtype["key"].shape, sketches.dtype["key"].base
    description, sample = "IVF1,Flat", indexed[:1]
    if len(indexed) > MAX_EXHAUSTIVE_COUNT:
        exact_encoding = "SQ8_direct_signed" if key_type == np.int8 else "Flat"
        description = f"IVF{len(indexed) // LIST_LENGTH},PQ{key_length // 4}x4fs,Refine({exact_encoding})"
        sample = indexed[:: min(LIST_LENGTH // 32, len(indexed) // MAX_EXHAUSTIVE_COUNT)]
    index: Any = faiss.index_factory(key_length, description)
    if isinstance(index, faiss.IndexRefine):
        index.k_factor = 3
    clustering = faiss.extract_index_ivf(index).cp
    clustering.niter, clustering.min_points_per_centroid = 5, 1  # Below the minimum, faiss prints a warning.
    index.train(np.vstack([_read_keys(sketches, sample[span]) for span in split_range(0, len(sample), BATCH_SIZE)]))
    for span in split_range(0, len(indexed), BATCH_SIZE):
        index.add(_read_keys(sketches, indexed[span]))
    return index


def _read_keys(sketches: Sketches, indices: Array) -> Array:
    return sketches[indices]["key"].astype(np.float32)
