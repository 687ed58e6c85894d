"""Products of sparse codes with dense rows.

The loops are those of any CSR product. They are faster than SciPy's because they use explicit SIMD vectors on short
rows, and they release the GIL.
"""

import numpy as np
from scipy import sparse

from hopool.methods.numerics.arrays import Array
from hopool.methods.numerics.jit import allocate_aligned, compile_inline, compile_kernel
from hopool.methods.numerics.simd import LANES, load, store


@compile_inline
def add_scaled_row(out: Array, i: int, rows: Array, j: int, weight: float) -> None:
    """out[i] += weight * rows[j], in the columns that `out` has."""
    width = out.shape[1]
    vectorised_width = width - width % LANES
    for column in range(0, vectorised_width, LANES):
        store(out, (i, column), load(out, (i, column), LANES) + load(rows, (j, column), LANES) * weight)
    for column in range(vectorised_width, width):
        out[i, column] += rows[j, column] * weight


@compile_kernel
def add_sparse_product(indptr: Array, indices: Array, data: Array, rows: Array, transpose: bool, out: Array) -> None:
    """out += S @ rows, or S.T @ rows with `transpose`, for the CSR matrix S = (data, indices, indptr)."""
    for row in range(len(indptr) - 1):
        for entry in range(indptr[row], indptr[row + 1]):
            if transpose:
                add_scaled_row(out, indices[entry], rows, row, data[entry])
            else:
                add_scaled_row(out, row, rows, indices[entry], data[entry])


@compile_kernel
def add_moments(indptr: Array, indices: Array, data: Array, x: Array, centres: Array, mass: Array, sums: Array) -> None:
    """Add to `mass` (size,) and `sums` (size, 2, length) in one pass over the CSR codes (data, indices, indptr).

    Differences are taken from each word's own centre, which avoids cancellation in the variances.
    """
    width = x.shape[1]
    vectorised_width = width - width % LANES
    for row in range(len(indptr) - 1):
        for entry in range(indptr[row], indptr[row + 1]):
            word, weight = indices[entry], data[entry]
            mass[word] += weight
            for column in range(0, vectorised_width, LANES):
                offsets = load(x, (row, column), LANES) - load(centres, (word, column), LANES)
                store(sums, (word, 0, column), load(sums, (word, 0, column), LANES) + offsets * weight)
                store(sums, (word, 1, column), load(sums, (word, 1, column), LANES) + offsets * weight * offsets)
            for column in range(vectorised_width, width):
                offset = x[row, column] - centres[word, column]
                sums[word, 0, column] += offset * weight
                sums[word, 1, column] += offset * weight * offset


def compute_weighted_sums(codes: sparse.csr_matrix, rows: Array) -> Array:
    """Return `codes.T @ rows` (size, length), for `codes` (n, size) and `rows` (n, length)."""
    sums = allocate_aligned((codes.shape[1], rows.shape[1]))
    add_sparse_product(codes.indptr, codes.indices, codes.data, rows, True, sums)
    return sums


def compute_residuals(x: Array, codes: sparse.csr_matrix, words: Array, width: int | None = None) -> Array:
    """Return the first `width` columns of `x - codes @ words` (first paper, equation 60)."""
    residuals = x[:, :width].copy()
    add_sparse_product(codes.indptr, codes.indices, -codes.data, words, False, residuals)
    return residuals


def compute_moments(codes: sparse.csr_matrix, x: Array, centres: Array) -> tuple[Array, Array, Array]:
    """Return each word's weighted sums of 1 (size,), of x - centre and of (x - centre)^2 (size, length)."""
    mass = np.zeros(len(centres))
    sums = allocate_aligned((len(centres), 2, x.shape[1]))
    add_moments(codes.indptr, codes.indices, codes.data, x, centres, mass, sums)
    return mass, sums[:, 0], sums[:, 1]


def compute_scatter_matrices(assignments: Array, x: Array, words: Array) -> tuple[Array, Array, Array]:
    """Return statistics of the rows of `x` (n, length) that `assignments` (n,) maps to each word.

    They are the row counts (size,), the sums of x - word (size, length), and the upper triangles of the summed outer
    products of x - word (size, length (length + 1) / 2). Rows are sorted by word, so each sum is one BLAS call.
    """
    size, length = words.shape
    counts = np.bincount(assignments, minlength=size)
    order = np.argsort(assignments, kind="stable")
    stops = counts.cumsum()
    upper_indices = np.flatnonzero(np.triu(np.ones((length, length))))
    first_order = np.zeros((size, length), np.float32)
    second_order = np.zeros((size, len(upper_indices)), np.float32)
    ones = np.ones(len(x), np.float32)
    for word in np.flatnonzero(counts):
        offsets = x.take(order[stops[word] - counts[word] : stops[word]], axis=0)
        offsets -= words[word]
        first_order[word] = ones[: counts[word]] @ offsets
        second_order[word] = (offsets.T @ offsets).take(upper_indices)
    return counts, first_order, second_order
