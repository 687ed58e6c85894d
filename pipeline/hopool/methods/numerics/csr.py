"""Constructors of float32 CSR matrices from the arrays that kernels write."""

from collections.abc import Iterable

import numpy as np
from scipy import sparse

from hopool.methods.numerics.arrays import Array

# Consecutive sparse rows: the entry count of each row, then the rows' concatenated column indices and values.
type RowBlock = tuple[Array, Array, Array]


def concatenate_row_blocks(blocks: Iterable[RowBlock], column_count: int) -> sparse.csr_matrix:
    """Stack `blocks` vertically."""
    leading_zero = (np.zeros(1, np.int32), np.zeros(0, np.int32), np.zeros(0, np.float32))  # becomes indptr[0]
    counts, indices, data = map(np.concatenate, zip(leading_zero, *blocks, strict=True))
    indptr = np.cumsum(counts, dtype=np.int32)
    return sparse.csr_matrix((data, indices, indptr), shape=(len(counts) - 1, column_count))


def build_csr_matrix(indices: Array, data: Array, column_count: int) -> sparse.csr_matrix:
    """Return the matrix with the values `data` at the columns `indices` (n, entries per row), omitting zeros."""
    indptr = np.arange(len(indices) + 1, dtype=np.int32) * indices.shape[1]
    matrix = sparse.csr_matrix((data.ravel(), indices.ravel(), indptr), (len(indices), column_count), dtype=np.float32)
    matrix.sort_indices()
    matrix.eliminate_zeros()
    return matrix


def scatter_rows(matrix: sparse.csr_matrix, row_mask: Array) -> sparse.csr_matrix:
    """Return the matrix whose rows are those of `matrix` where `row_mask` is true, and empty elsewhere."""
    counts = np.zeros(len(row_mask), np.int32)
    counts[row_mask] = np.diff(matrix.indptr)
    return concatenate_row_blocks([(counts, matrix.indices, matrix.data)], matrix.shape[1])
