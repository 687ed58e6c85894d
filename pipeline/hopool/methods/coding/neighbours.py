"""Nearest-word search: one matrix product per block of descriptors, then a top-k selection while it is in cache."""

import numpy as np

from hopool.methods.numerics import simd
from hopool.methods.numerics.arrays import Array, split_range
from hopool.methods.numerics.jit import allocate_aligned, compile_inline, compile_kernel, pad_rows
from hopool.methods.numerics.simd import LANES, load, store

BLOCK_VALUES = 1 << 17  # A block of scores fits in the L2 cache.
MIN_BLOCK_ROWS = 96


@compile_kernel
def write_row_maxima(scores: Array, biases: Array, columns: Array, values: Array) -> None:
    """Write the argmax and the maximum of each row of scores + biases to `columns` and `values` (n, 1)."""
    for row in range(len(columns)):
        maxima = load(scores, (row, 0), LANES) + load(biases, 0, LANES)
        starts = simd.arange(LANES) * 0
        for start in range(LANES, len(biases), LANES):
            biased = load(scores, (row, start), LANES) + load(biases, start, LANES)
            starts = simd.where(maxima >= biased, starts, start)
            maxima = simd.maximum(maxima, biased)
        values[row, 0] = simd.reduce_max(maxima)
        lane = simd.find_first_true(maxima == values[row, 0]) % LANES
        columns[row, 0] = simd.extract_lane(starts, lane) + lane


@compile_inline
def compute_rank(values: Array, count: int, index: int) -> int:
    """Return the rank of `values[index]` in a stable descending sort of `values[:count]`, which is padded with -inf."""
    rank = 0
    for start in range(0, count, LANES):
        others = load(values, start, LANES)
        preceding = simd.where(simd.arange(LANES) < index - start, others, np.nan)
        rank += simd.count_true(others > values[index]) + simd.count_true(preceding == values[index])
    return rank


@compile_inline
def compute_threshold(scores: Array, biases: Array, row: int, k: int, group_maxima: Array) -> np.float32:
    """Return a lower bound on the row's k-th largest value: the k-th largest maximum of about 3k interleaved groups."""
    width = len(biases)
    group_count = min(width, (3 * k + LANES - 1) // LANES * LANES)
    for group in range(0, group_count, LANES):
        maxima = simd.full(group_maxima, -np.inf, LANES)
        for start in range(group, width, group_count):
            maxima = simd.maximum(maxima, load(scores, (row, start), LANES) + load(biases, start, LANES))
        store(group_maxima, group, maxima)
    threshold = np.float32(-np.inf)
    for i in range(group_count):
        threshold = group_maxima[i] if compute_rank(group_maxima, group_count, i) == k - 1 else threshold
    return threshold


@compile_kernel
def write_top_k(
    scores: Array, biases: Array, candidate_values: Array, candidate_columns: Array, columns: Array, values: Array
) -> None:
    """Write the k largest of each row of scores + biases to `columns` and `values` (n, k), in descending order.

    Few scores reach the threshold, and only those are ranked. The scans have no branch that depends on a score.
    """
    k = columns.shape[1]
    for row in range(len(columns)):
        threshold = compute_threshold(scores, biases, row, k, candidate_values)
        count = 0
        for start in range(0, len(biases), LANES):
            biased = load(scores, (row, start), LANES) + load(biases, start, LANES)
            # After 2k candidates, a later tie with the threshold cannot be in the top k.
            is_candidate = biased > threshold if count >= 2 * k else biased >= threshold
            simd.store_compressed(candidate_values, count, biased, is_candidate)
            simd.store_compressed(candidate_columns, count, simd.arange(LANES) + start, is_candidate)
            count += simd.count_true(is_candidate)
        store(candidate_values, count, simd.full(candidate_values, -np.inf, LANES))
        for i in range(count):
            rank = compute_rank(candidate_values, count, i)
            if rank < k:
                columns[row, rank], values[row, rank] = candidate_columns[i], candidate_values[i]


def select_top_k(scores: Array, biases: Array, k: int) -> tuple[Array, Array]:
    """Return the columns and values (n, k) of the k largest of scores + biases, whose width is a multiple of LANES."""
    columns, values = np.zeros((len(scores), k), np.int32), np.zeros((len(scores), k), np.float32)
    if k == 1:
        write_row_maxima(scores, biases, columns, values)
    else:
        capacity = len(biases) + LANES
        write_top_k(scores, biases, np.empty(capacity, np.float32), np.empty(capacity, np.int32), columns, values)
    return columns, values


class NearestWords:
    """Exact nearest-neighbour search among `words` (size, length).

    For any m, minimising |x - w|^2 over w maximises the score x.(w - m) - (w - m).(w + m) / 2. With m the mean word,
    the scores stay small enough for float32 even if the data are far from the origin.
    """

    def __init__(self, words: Array) -> None:
        mean = words.mean(axis=0, dtype=np.float64)
        centred = (words - mean).astype(np.float32)
        biases = -0.5 * np.einsum("kd,kd->k", centred, words + mean)
        self.coefficients = pad_rows(centred.T, LANES)
        self.biases = pad_rows(biases.astype(np.float32), LANES, -np.inf)

    def find_neighbours(self, x: Array, k: int) -> tuple[Array, Array]:
        """Return word indices (n, k), nearest first, and their scores: -|x - w|^2 / 2 plus a constant per row."""
        indices, top_scores = np.empty((len(x), k), np.int32), np.empty((len(x), k), np.float32)
        block_rows = max(MIN_BLOCK_ROWS, BLOCK_VALUES // len(self.biases))
        buffer = allocate_aligned((min(block_rows, len(x)), len(self.biases)))
        for rows in split_range(0, len(x), block_rows):
            scores = np.matmul(x[rows], self.coefficients, out=buffer[: rows.stop - rows.start])
            indices[rows], top_scores[rows] = select_top_k(scores, self.biases, k)
        return indices, top_scores

    def assign_words(self, x: Array) -> Array:
        """Return the index (n,) of each row's nearest word."""
        indices, _ = self.find_neighbours(x, 1)
        return indices[:, 0]
