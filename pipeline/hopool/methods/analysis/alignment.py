"""Score a pair of image sketches by how distinctly their fine structure aligns.

Let r(A, t) be the normalised correlation of two ternary images under a small linear map A and a translation t. Copies
have a sharp peak in r. Look-alikes, smooth images and periodic textures can have a high peak too, but then
translations near it correlate almost as well. So with `sidelobe` the maximum of r at two pixels or more from the peak,

    score = (atanh(peak) - atanh(sidelobe)) * sqrt(density)

where `density` is the fraction of non-zero pixels. This is a difference of Fisher-transformed correlations, scaled by
the root of the sample size.

It is fast because A is applied to the positions of 4 x 4 blocks and not to pixels. Each block is correlated at every
shift once, by population counts on its bit planes, and r(A, .) is then a sum of 16 shifted correlation maps.
"""

from itertools import product
from typing import Any

import numpy as np
from numba import types
from scipy.fft import irfft2, rfft2

from hopool.methods.analysis.sketches import THUMBNAIL_SIDE, unpack_bits
from hopool.methods.numerics import simd
from hopool.methods.numerics.arrays import Array
from hopool.methods.numerics.jit import compile_inline, compile_kernel

BLOCK_SIDE = 16
GRID_SIDE = THUMBNAIL_SIDE // BLOCK_SIDE
MAX_SHIFT = 8  # of a block, in thumbnail pixels
SHIFT_COUNT = 2 * MAX_SHIFT + 1
TRANSLATION_COUNT = 16  # -8 to 7 along each axis, so that one row of r(A, .) is one vector
MAX_DISPLACEMENT = 5  # of a block by a linear map
MAP_STRIDE = SHIFT_COUNT + 2 * MAX_DISPLACEMENT  # Correlation maps are padded with zeros and flattened.
PADDED_HEIGHT = THUMBNAIL_SIDE + 2 * MAX_SHIFT
MAX_CORRELATION = 0.9  # Above it, the difference between peak and sidelobe measures noise and not structure.


def list_displacements() -> Array:
    """Return each block's (dy, dx) under each linear map, with shape (n_maps, 16, 2). The identity is first.

    In steps of 0.04, the maps scale by up to 0.2, change the aspect ratio by up to 0.12, and rotate by up to 0.08
    radians. No map is extreme in all three.
    """
    centres = BLOCK_SIDE * (np.array(list(np.ndindex(GRID_SIDE, GRID_SIDE))) - (GRID_SIDE - 1) / 2)
    steps = sorted(range(-5, 6), key=abs)
    maps = [
        [[scale_y, -rotation], [rotation, scale_x]]
        for scale_y, scale_x, rotation in product(steps, steps, steps[:5])
        if abs(scale_y - scale_x) <= 3 and abs(scale_y + scale_x) / 2 + abs(scale_y - scale_x) + 2 * abs(rotation) <= 6
    ]
    return np.rint(centres @ (0.04 * np.array(maps))).astype(np.int64)


MAP_OFFSETS = (list_displacements() + MAX_DISPLACEMENT) @ np.array([MAP_STRIDE, 1])


def score_alignments(first: Array, second: Array) -> Array:
    """Score pairs of `detail` fields. Unrelated images score near 0.

    Parameters
    ----------
    first, second : ndarray of shape (n_pairs, 2, 64) and dtype uint64

    Returns
    -------
    ndarray of shape (n_pairs,)

    Examples
    --------
    >>> details = np.random.default_rng(0).integers(2**64, size=(2, 2, 64), dtype=np.uint64)
    >>> score_alignments(details[[0, 0]], details[[0, 1]]).round(1)
    array([1., 0.])
    """
    first, second = (np.array(details, np.uint64, order="C") for details in (first, second))
    products = np.empty((len(first), 2), np.int64)
    words = np.empty((2, 2, PADDED_HEIGHT), np.uint64)
    maps = np.zeros((GRID_SIDE**2, MAP_STRIDE**2), np.int16)
    surface = np.empty((TRANSLATION_COUNT, TRANSLATION_COUNT), np.int16)
    _align_pairs(first, second, MAP_OFFSETS, words, maps, surface, products)
    first_count, second_count = (np.bitwise_count(details[:, 0]).sum(axis=1) for details in (first, second))
    norms = np.sqrt(np.maximum(first_count * second_count, 1))
    peak, sidelobe = np.arctanh(np.minimum(products.T / norms, MAX_CORRELATION))
    return (peak - sidelobe) * np.sqrt(norms) / THUMBNAIL_SIDE


def compute_periodicity(details: Array) -> Array:
    """Return the highest magnitude of each detail's circular autocorrelation at two pixels or more, from 0 to 1."""
    is_set, is_positive = np.moveaxis(unpack_bits(details), 1, 0).astype(np.float32)
    correlations = np.abs(irfft2(np.abs(rfft2(is_set * (2 * is_positive - 1))) ** 2))
    correlations[:, [[-1], [0], [1]], [-1, 0, 1]] = 0
    return correlations.max(axis=(1, 2)) / np.maximum(is_set.sum(axis=(1, 2)), 1)


@simd.intrinsic
def _count_bits(typing_context: Any, word: Any) -> Any:
    return types.int64(types.uint64), lambda context, builder, signature, arguments: builder.ctpop(*arguments)


@compile_inline
def _gather_words(planes: Array, left: int, words: Array) -> None:
    """Set words[plane, MAX_SHIFT + y] to the 4 x 16 pixels whose top left is (y, left). Pixels outside are 0."""
    for plane in range(2):
        word = np.uint64(0)
        for y in range(PADDED_HEIGHT - MAX_SHIFT - 1, -MAX_SHIFT - 1, -1):
            row = planes[plane, y] if 0 <= y < THUMBNAIL_SIDE else np.uint64(0)
            row = row >> np.uint64(left) if left >= 0 else row << np.uint64(-left)
            word = word << np.uint64(BLOCK_SIDE) | row & np.uint64(0xFFFF)
            words[plane, MAX_SHIFT + y] = word


@compile_inline
def _correlate_blocks(first: Array, second: Array, words: Array, maps: Array) -> None:
    """Set each block's map to its inner products with `second` at every shift."""
    fixed, moving = words[0], words[1]
    for column in range(GRID_SIDE):
        _gather_words(first, column * BLOCK_SIDE, fixed)
        for x in range(SHIFT_COUNT):
            _gather_words(second, column * BLOCK_SIDE + x - MAX_SHIFT, moving)
            for row in range(GRID_SIDE):
                for y in range(SHIFT_COUNT):
                    total = 0
                    for part in range(BLOCK_SIDE // 4):
                        top = row * BLOCK_SIDE + 4 * part
                        overlap = fixed[0, top + MAX_SHIFT] & moving[0, top + y]
                        opposite = overlap & (fixed[1, top + MAX_SHIFT] ^ moving[1, top + y])
                        total += _count_bits(overlap) - 2 * _count_bits(opposite)
                    maps[row * GRID_SIDE + column, (y + MAX_DISPLACEMENT) * MAP_STRIDE + x + MAX_DISPLACEMENT] = total


@compile_inline
def _sum_maps(maps: Array, offsets: Array, surface: Array) -> int:
    """Set `surface` to the inner product at each translation under one linear map, and return its maximum."""
    peaks = simd.full(maps, 0, TRANSLATION_COUNT)
    for y in range(TRANSLATION_COUNT):
        row = simd.full(maps, 0, TRANSLATION_COUNT)
        for block in range(GRID_SIDE**2):
            row += simd.load(maps, (block, offsets[block] + y * MAP_STRIDE), TRANSLATION_COUNT)
        simd.store(surface, (y, 0), row)
        peaks = simd.maximum(peaks, row)
    peak = 0
    for x in range(TRANSLATION_COUNT):
        peak = max(peak, simd.extract_lane(peaks, x))
    return peak


@compile_inline
def _find_sidelobe(surface: Array) -> int:
    peak_y, peak_x = divmod(surface.argmax(), TRANSLATION_COUNT)
    sidelobe = 0
    for y in range(TRANSLATION_COUNT):
        for x in range(TRANSLATION_COUNT):
            if max(abs(y - peak_y), abs(x - peak_x)) >= 2:
                sidelobe = max(sidelobe, surface[y, x])
    return sidelobe


@compile_kernel
def _align_pairs(
    first: Array, second: Array, offsets: Array, words: Array, maps: Array, surface: Array, products: Array
) -> None:
    for pair in range(len(first)):
        _correlate_blocks(first[pair], second[pair], words, maps)
        best_peak = -1
        for linear_map in range(len(offsets)):
            peak = _sum_maps(maps, offsets[linear_map], surface)
            if peak > best_peak:
                best_peak = peak
                best_map = linear_map
        products[pair, 0] = _sum_maps(maps, offsets[best_map], surface)
        products[pair, 1] = _find_sidelobe(surface)
