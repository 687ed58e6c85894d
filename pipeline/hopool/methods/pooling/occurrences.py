"""Pool the tensor product of sparse codes over descriptors, at any order (first paper, equations 16, 17 and 50).

It is fast because only non-zero products are computed. The products of all factors but the last are grouped by tensor
entry. Each group is then multiplied by the last factor into one row of accumulators, which stays in cache.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import sparse

from hopool.methods.numerics import simd
from hopool.methods.numerics.arrays import Array, round_up
from hopool.methods.numerics.jit import allocate_aligned, compile_inline, compile_kernel
from hopool.methods.numerics.products import add_sparse_product, compute_weighted_sums
from hopool.methods.numerics.simd import LANES, load, store
from hopool.methods.pooling.tensors import concatenate_ranges, sum_outer_powers

type Factor = Array | sparse.csr_matrix  # (descriptors, size); a sparse factor has sorted indices
MAX_CHUNK_PRODUCTS = 4_000_000  # in memory at once, per factor


class PartialProducts(NamedTuple):
    """The product of the leading factors, as a CSR matrix with a row per tensor entry and a column per descriptor."""

    indptr: Array  # (entries + 1,)
    descriptors: Array  # (products,)
    values: Array  # (products,)
    min_columns: Array  # (entries,) the first column of the next factor to multiply by; above 0 only for symmetry


@compile_kernel
def multiply_factor(
    products: PartialProducts, indptr: Array, indices: Array, data: Array, cursors: Array, out: PartialProducts
) -> None:
    """Multiply by the CSR factor (data, indices, indptr), and group the results by column with a counting sort."""
    out_entry = 0
    product_count = 0
    for entry in range(len(products.min_columns)):
        min_column = products.min_columns[entry]
        members = range(products.indptr[entry], products.indptr[entry + 1])
        # Count the products of each column.
        cursors[min_column:] = 0
        for member in members:
            descriptor = products.descriptors[member]
            for i in range(indptr[descriptor], indptr[descriptor + 1]):
                cursors[indices[i]] += 1
        # Convert the counts to output offsets.
        for column in range(min_column, len(cursors)):
            count = cursors[column]
            out.indptr[out_entry] = cursors[column] = product_count
            product_count += count
            out_entry += 1
        # Write each product at its column's offset.
        for member in members:
            descriptor = products.descriptors[member]
            for i in range(indptr[descriptor], indptr[descriptor + 1]):
                if indices[i] >= min_column:
                    offset = cursors[indices[i]]
                    out.descriptors[offset], out.values[offset] = descriptor, products.values[member] * data[i]
                    cursors[indices[i]] += 1
    out.indptr[out_entry] = product_count


@compile_kernel
def sum_products(
    products: PartialProducts, indptr: Array, indices: Array, data: Array, sums: Array, out: Array
) -> None:
    """Multiply by the last CSR factor and sum over descriptors. `sums` (size,) is the row of accumulators."""
    out_entry = 0
    for entry in range(len(products.min_columns)):
        min_column = products.min_columns[entry]
        sums[min_column:] = 0
        for member in range(products.indptr[entry], products.indptr[entry + 1]):
            descriptor, value = products.descriptors[member], products.values[member]
            for i in range(indptr[descriptor], indptr[descriptor + 1]):
                sums[np.uint32(indices[i])] += value * data[np.uint32(i)]
        for column in range(min_column, len(sums)):
            out[out_entry] = sums[column]
            out_entry += 1


@compile_inline
def insert_sorted(maxima: Array, column: int, top: int, product: float) -> None:
    """Insert `product` into the descending row `maxima[column]` without a branch.

    Each value becomes min(its predecessor, max(itself, product)). With max outermost the result is equal, but LLVM
    emits a comparison and a masked store instead of a plain store.
    """
    previous = load(maxima, (column, 0), LANES)
    predecessors = simd.shift_lanes(simd.full(maxima, np.inf, LANES), previous)
    store(maxima, (column, 0), simd.minimum(predecessors, simd.maximum(previous, product)))
    for start in range(LANES, top, LANES):
        current = load(maxima, (column, start), LANES)
        predecessors = simd.shift_lanes(previous, current)
        store(maxima, (column, start), simd.minimum(predecessors, simd.maximum(current, product)))
        previous = current


@compile_kernel
def sum_top_products(
    products: PartialProducts, indptr: Array, indices: Array, data: Array, top: int, maxima: Array, out: Array
) -> None:
    """Like `sum_products`, for only the `top` largest products of each entry. `maxima` is zeros (size, padded top)."""
    out_entry = 0
    for entry in range(len(products.min_columns)):
        min_column = products.min_columns[entry]
        for member in range(products.indptr[entry], products.indptr[entry + 1]):
            descriptor, value = products.descriptors[member], products.values[member]
            i = indptr[descriptor + 1] - 1
            while i >= indptr[descriptor] and indices[i] >= min_column:
                insert_sorted(maxima, indices[i], top, value * data[i])
                i -= 1
        for column in range(min_column, len(maxima)):
            top_sum = np.float32(0)
            if maxima[column, 0] > 0:
                for start in range(0, top, LANES):
                    values = load(maxima, (column, start), LANES)
                    top_sum += simd.reduce_sum(simd.where(simd.arange(LANES) < top - start, values, 0))
                    store(maxima, (column, start), simd.full(maxima, 0, LANES))
            out[out_entry] = top_sum
            out_entry += 1


def pool_product(factors: Sequence[Factor], top: int | None) -> Array:
    """Return each tensor entry's mean over descriptors, or the mean of its `top` largest values, including zeros.

    Consecutive factors that are the same object are symmetric, so only their entries i <= j are returned.
    With `top`, all values must be non-negative.
    """
    first, last = factors[0], factors[-1]
    descriptor_count = first.shape[0]
    if top is None and isinstance(first, np.ndarray) and all(factor is first for factor in factors):
        return sum_outer_powers(first, len(factors)) / descriptor_count
    if top is None and len(factors) == 2 and sparse.issparse(first) and isinstance(last, np.ndarray):
        return compute_weighted_sums(first, last).ravel() / descriptor_count

    chunks: Iterator[PartialProducts] = iter([_make_empty_product(descriptor_count)])
    for factor, next_factor in pairwise(factors):
        chunks = _multiply_chunks(chunks, _to_sparse(factor), is_symmetric=next_factor is factor)
    if top:
        top = min(top, descriptor_count)
        last = _to_sparse(last)
    chunk_sums = [_pool_last_factor(products, last, top) for products in chunks]
    sums = chunk_sums[0] if len(chunk_sums) == 1 else np.concatenate(chunk_sums)
    return np.divide(sums, top or descriptor_count, out=sums)


def _to_sparse(factor: Factor) -> sparse.csr_matrix:
    return sparse.csr_matrix(factor) if isinstance(factor, np.ndarray) else factor


def _make_empty_product(descriptor_count: int) -> PartialProducts:
    """Return the product of no factors: a single entry, which is 1 for every descriptor."""
    return PartialProducts(
        indptr=np.array([0, descriptor_count], np.int32),
        descriptors=np.arange(descriptor_count, dtype=np.int32),
        values=np.ones(descriptor_count, np.float32),
        min_columns=np.zeros(1, np.int32),
    )


def _multiply_chunks(
    chunks: Iterator[PartialProducts], factor: sparse.csr_matrix, is_symmetric: bool
) -> Iterator[PartialProducts]:
    """Yield the products with `factor`, in chunks of about MAX_CHUNK_PRODUCTS. `is_symmetric`: it is also the next."""
    size = factor.shape[1]
    row_lengths = np.diff(factor.indptr)
    for products in chunks:
        # For each entry, an upper bound on the number of products that the entries before it generate.
        member_lengths = row_lengths[products.descriptors[: products.indptr[-1]]]
        offsets = np.concatenate([[0], member_lengths.cumsum()])[products.indptr]
        chunk_indices = (offsets[:-1] + size * np.arange(len(offsets) - 1)) // MAX_CHUNK_PRODUCTS
        starts = np.unique(chunk_indices, return_index=True)[1] if chunk_indices[-1] else [0]
        for start, stop in pairwise([*starts, len(products.min_columns)]):
            chunk = products._replace(
                indptr=products.indptr[start : stop + 1], min_columns=products.min_columns[start:stop]
            )
            columns = concatenate_ranges(chunk.min_columns, size)
            capacity = offsets[stop] - offsets[start]
            out = PartialProducts(
                indptr=np.empty(len(columns) + 1, np.int32),
                descriptors=np.empty(capacity, np.int32),
                values=np.empty(capacity, np.float32),
                min_columns=columns if is_symmetric else np.zeros_like(columns),
            )
            multiply_factor(chunk, factor.indptr, factor.indices, factor.data, np.zeros(size, np.int32), out)
            yield out


def _pool_last_factor(products: PartialProducts, factor: Factor, top: int | None) -> Array:
    """Return each entry's sum over all descriptors, or over its `top` largest values."""
    size = factor.shape[1]
    if isinstance(factor, np.ndarray):
        sums = allocate_aligned((len(products.min_columns), size))
        add_sparse_product(products.indptr, products.descriptors, products.values, factor, False, sums)
        return sums[np.arange(size) >= products.min_columns[:, None]]
    out = np.empty((size - products.min_columns).sum(), np.float32)
    if top is None:
        sum_products(products, factor.indptr, factor.indices, factor.data, np.zeros(size, np.float32), out)
    else:
        maxima = allocate_aligned((size, round_up(top, LANES)))
        sum_top_products(products, factor.indptr, factor.indices, factor.data, top, maxima, out)
    return out
