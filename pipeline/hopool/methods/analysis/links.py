"""Find links, which are pairs of near-duplicate sketches: take candidates from a neighbour index, and verify each."""

__lazy_modules__ = ["hopool.methods.analysis.alignment"]

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from hopool.methods.analysis.alignment import compute_periodicity, score_alignments
from hopool.methods.analysis.candidates import (
    BATCH_SIZE,
    DESCRIPTOR_TOLERANCE,
    Sketches,
    find_candidates,
    get_search_settings,
)
from hopool.methods.analysis.clusters import LINK, label_components
from hopool.methods.analysis.orientations import orient_details
from hopool.methods.analysis.sketches import IMAGE_SKETCH
from hopool.methods.numerics.arrays import Array, split_range

MIN_SCORE = 0.14  # selected by `benchmarks/leaks.py tune`
MAX_CHANCE_SCORE = 0.1  # Most unrelated pairs score less, and need no further test.
MAX_PERIODICITY = 0.7
TONE_TOLERANCE = 0.07  # of an image's contrast
MAX_OPPOSITE_FRACTION, NOISE_PIXELS = 0.25, 20  # Unrelated details have opposite signs at half of their common pixels.
MAX_ROUNDS = 3


def verify_candidates(sketches: Sketches, candidates: Array) -> Array:
    """Return the score of each candidate."""
    return np.concatenate([task() for task in iter_verification_tasks(sketches, candidates)])


def iter_verification_tasks(sketches: Sketches, candidates: Array) -> Iterator[Callable[[], Array]]:
    """Yield a picklable task for each `BATCH_SIZE` candidates. It holds their sketches, and returns their scores."""
    for span in split_range(0, len(candidates), BATCH_SIZE):
        batch = candidates[span]
        members, pairs = np.unique([batch["first"], batch["second"]], return_inverse=True)
        yield partial(_score_pairs, sketches[members], pairs, batch["orientation"])


def find_links(
    sketches: Sketches,
    *,
    identical_only: bool = False,
    reference_count: int | None = None,
    min_score: float = MIN_SCORE,
    search: Callable[[Sketches, Array, Array], Array] = find_candidates,
    verify: Callable[[Sketches, Array], Array] = verify_candidates,
) -> Array:
    """Find enough links to connect each set of near-duplicates. Not every pair of a large set is returned.

    Parameters
    ----------
    sketches : array of shape (n_sketches,)
        Results of `sketch_image` or of `sketch_descriptors`.
    identical_only : bool
        Link only sketches of identical values.
    reference_count : int, optional
        If given, search only for links from the remaining sketches to the first `reference_count`.
    min_score : float
        The lowest alignment score that links two images.
    search, verify : callable
        Replacements for `find_candidates` and `verify_candidates`, such as ones that cache or distribute their work.

    Returns
    -------
    ndarray of shape (n_links,) and dtype `LINK`
        Indices, with `first < second`, and a score. The score of identical values is infinite.

    Examples
    --------
    >>> from skimage import data
    >>> from hopool.methods.analysis.sketches import sketch_image
    >>> images = [data.camera(), data.moon(), 0.5 * data.camera()[20:, 10:]]
    >>> find_links(np.array([sketch_image(image) for image in images]))[["first", "second"]].tolist()
    [(0, 2)]
    """
    links, is_searchable = _link_identical(sketches)
    if identical_only:
        return links
    indexed = queries = searchable = np.flatnonzero(is_searchable)
    if reference_count is not None:
        indexed, queries = np.split(searchable, [np.searchsorted(searchable, reference_count)])
    for _ in range(MAX_ROUNDS if reference_count is None else 1):
        if not (len(indexed) and len(queries) and len(candidates := search(sketches, indexed, queries))):
            break
        scores = verify(sketches, candidates)
        if not (is_link := scores >= min_score).any():
            break
        links = np.concatenate([links, _build_links(candidates["first"], candidates["second"], scores)[is_link]])
        # In a long burst, all of a frame's neighbours are in its own component, and hide the rest of the burst. So
        # large components search again among one representative of each component.
        components = label_components(len(sketches), links)[searchable]
        _, representatives, sizes = np.unique(components, return_index=True, return_counts=True)
        indexed = searchable[representatives]
        queries = indexed[sizes > get_search_settings(sketches).neighbour_count]
    return links


def _link_identical(sketches: Sketches) -> tuple[Array, Array]:
    """Link each sketch to the first with its value hash. Also return a mask of those first sketches that have a key."""
    hashes = np.empty(len(sketches), np.uint64)
    has_key = np.empty(len(sketches), bool)
    for rows in split_range(0, len(sketches), BATCH_SIZE):
        batch = sketches[rows]
        hashes[rows] = batch["value_hash"]
        has_key[rows] = batch["key"].any(axis=1)
    _, first_indices, inverse = np.unique(hashes, return_index=True, return_inverse=True)
    is_repeat = (first_indices[inverse] != np.arange(len(hashes))) & (hashes != 0)
    return _build_links(first_indices[inverse][is_repeat], np.flatnonzero(is_repeat), np.inf), has_key & ~is_repeat


def _score_pairs(sketches: Array, pairs: Array, orientations: Array) -> Array:
    if sketches.dtype == IMAGE_SKETCH:
        first, second = sketches[pairs]
        tone_scores = _score_equal_tones(first, second) * (orientations == 0)
        return np.maximum(tone_scores, _score_aligned_details(first["detail"], second["detail"], orientations))
    # Candidate descriptors are already within the tolerance. Their score only ranks them, and is at least about 1.
    first, second = sketches["key"][pairs]
    distances = np.linalg.norm(first - second, axis=1) / np.linalg.norm(first, axis=1)
    return DESCRIPTOR_TOLERANCE / np.maximum(distances, np.finfo(np.float32).eps)


def _score_aligned_details(first: Array, second: Array, orientations: Array) -> Array:
    first = first.copy()
    for orientation in set(orientations.tolist()) - {0}:
        first[orientations == orientation] = orient_details(first[orientations == orientation], orientation)
    scores = score_alignments(first, second).astype(np.float32)
    # An image that matches a shifted copy of itself, as a checkerboard does, also matches others of its pattern.
    aligned = np.flatnonzero(scores > MAX_CHANCE_SCORE)
    periodicity = np.maximum(compute_periodicity(first[aligned]), compute_periodicity(second[aligned]))
    scores[aligned[periodicity > MAX_PERIODICITY]] = 0
    return scores


def _score_equal_tones(first: Array, second: Array) -> Array:
    """Score a re-saved or resized copy by its intensities, since stripes and periodic patterns have no sharp peak.

    The score is 0 if the details disagree, as those of two textures within one outline do.
    """
    contrasts = np.linalg.norm(first["tones"][:, 1:], axis=1)
    distances = np.linalg.norm(first["tones"] - second["tones"], axis=1) / np.maximum(contrasts, 1e-30)
    (first_set, first_sign), (second_set, second_sign) = first["detail"].swapaxes(0, 1), second["detail"].swapaxes(0, 1)
    overlap = first_set & second_set
    opposite = overlap & (first_sign ^ second_sign)
    overlap_count, opposite_count = (np.bitwise_count(bits).sum(axis=1) for bits in (overlap, opposite))
    is_copy = (distances <= TONE_TOLERANCE) & (opposite_count <= MAX_OPPOSITE_FRACTION * overlap_count + NOISE_PIXELS)
    return is_copy * MIN_SCORE * TONE_TOLERANCE / np.maximum(distances, MIN_SCORE * TONE_TOLERANCE)


def _build_links(first: Array, second: Array, scores: Array | float) -> Array:
    links = np.empty(len(first), LINK)
    links["first"] = first
    links["second"] = second
    links["score"] = scores
    return links
