"""Coders based on a descriptor's nearest words (first paper, section 1.2).

Each maps descriptors `x` (n, length) to sparse codes (n, size) whose rows sum to one.
"""

import numpy as np
from scipy import sparse

from hopool.methods.coding.neighbours import NearestWords
from hopool.methods.coding.posteriors import PosteriorCoder
from hopool.methods.coding.sparse_coding import solve_independent_problems
from hopool.methods.numerics import simd
from hopool.methods.numerics.arrays import Array, split_range
from hopool.methods.numerics.csr import build_csr_matrix
from hopool.methods.numerics.jit import allocate_aligned, compile_kernel, pad_rows
from hopool.methods.numerics.simd import LANES, load, store

BLOCK_ROWS = 512


class HardCoder:
    """Hard assignment: weight 1 for the nearest word."""

    def __init__(self, words: Array) -> None:
        self.size = len(words)
        self.nearest_words = NearestWords(words)

    def __call__(self, x: Array) -> sparse.csr_matrix:
        return build_csr_matrix(self.nearest_words.assign_words(x)[:, None], np.ones(len(x), np.float32), self.size)


class SoftCoder(PosteriorCoder):
    """Soft assignment: posteriors under equally weighted isotropic Gaussians of standard deviation `sigma`."""

    def __init__(self, words: Array, sigma: float) -> None:
        super().__init__(np.ones(len(words)), words, np.full(words.shape, sigma**2))


class LocalSoftCoder:
    """LcSA (equation 6): soft assignment restricted to the `neighbours` nearest words."""

    def __init__(self, words: Array, neighbours: int, sigma: float) -> None:
        self.size = len(words)
        self.nearest_words = NearestWords(words)
        self.neighbour_count = neighbours
        self.sigma = sigma

    def __call__(self, x: Array) -> sparse.csr_matrix:
        indices, scores = self.nearest_words.find_neighbours(x, self.neighbour_count)
        densities = np.exp((scores - scores[:, :1]) / self.sigma**2)
        return build_csr_matrix(indices, densities / densities.sum(axis=1, keepdims=True), self.size)


@compile_kernel
def write_local_grams(x: Array, words: Array, indices: Array, offsets: Array, grams: Array) -> None:
    """grams[row] = Z @ Z.T for Z = words[indices[row]] - x[row]. `offsets` (neighbours, width) is the buffer for Z."""
    neighbour_count, width = offsets.shape
    for row in range(len(x)):
        for i in range(neighbour_count):
            for start in range(0, width, LANES):
                store(offsets, (i, start), load(words, (indices[row, i], start), LANES) - load(x, (row, start), LANES))
            for j in range(i + 1):
                products = simd.full(x, 0, LANES)
                for start in range(0, width, LANES):
                    products += load(offsets, (i, start), LANES) * load(offsets, (j, start), LANES)
                grams[row, i, j] = grams[row, j, i] = simd.reduce_sum(products)


class LocalLinearCoder:
    """LLC (equation 5): the nearest point in the convex hull of the `neighbours` nearest words.

    Let Z hold the differences from a descriptor to those words. The minimiser of c'ZZ'c over c >= 0 with sum(c) = 1 is
    proportional to the minimiser of 1/2 c'(ZZ' + 11')c - 1'c over c >= 0, so the active-set solver computes it.
    """

    def __init__(self, words: Array, neighbours: int) -> None:
        self.words = pad_rows(words, LANES)
        self.nearest_words = NearestWords(words)
        self.neighbour_count = neighbours

    def __call__(self, x: Array) -> sparse.csr_matrix:
        indices, _ = self.nearest_words.find_neighbours(x, self.neighbour_count)
        weights = np.empty(indices.shape, np.float32)
        offsets = allocate_aligned((self.neighbour_count, self.words.shape[1]))
        for rows in split_range(0, len(x), BLOCK_ROWS):
            grams = np.empty((*indices[rows].shape, self.neighbour_count))
            write_local_grams(pad_rows(x[rows], LANES), self.words, indices[rows], offsets, grams)
            grams /= np.maximum(grams[:, -1:, -1:], 1e-30)
            # The ridge exceeds the products' rounding errors, which could make a matrix indefinite.
            grams += 1 + 1e-6 * np.eye(self.neighbour_count)
            weights[rows] = solve_independent_problems(grams, np.ones(grams.shape[:2]), 0.0, np.ones(len(grams)))
        return build_csr_matrix(indices, weights / weights.sum(axis=1, keepdims=True), len(self.words))
