"""Symmetric tensors, packed as their entries i <= j <= k ... in lexicographic order (the first paper's operator u:)."""

from collections.abc import Callable
from functools import lru_cache
from itertools import permutations
from math import comb, factorial

import numpy as np

from hopool.methods.numerics.arrays import Array
from hopool.methods.pooling.third_order import sum_third_order_products


def count_unique_entries(size: int, order: int) -> int:
    """Return the length of a packed tensor with `order` axes of length `size`."""
    return comb(size + order - 1, order)


def concatenate_ranges(starts: Array, stop: int) -> Array:
    """Return the concatenation of `range(start, stop)` for each of `starts`."""
    lengths = stop - starts
    return (np.arange(lengths.sum()) - (lengths.cumsum() - stop).repeat(lengths)).astype(np.int32)


def list_packed_indices(size: int, order: int) -> Array:
    """Return the tensor indices (order, entries) of the packed entries."""
    indices = np.arange(size, dtype=np.int32)[None]
    for _ in range(order - 1):
        indices = np.vstack([indices.repeat(size - indices[-1], axis=1), concatenate_ranges(indices[-1], size)])
    return indices


@lru_cache(4)
def compute_root_multiplicities(size: int, order: int) -> Array:
    """Return the square root of the number of times that each packed entry occurs in the full tensor."""
    indices = list_packed_indices(size, order)
    run_lengths = np.ones(indices.shape[1])
    factorial_products = np.ones(indices.shape[1])  # of the lengths of the runs of equal indices
    for is_repeated in indices[1:] == indices[:-1]:
        run_lengths = np.where(is_repeated, run_lengths + 1, 1)
        factorial_products *= run_lengths
    return np.sqrt(factorial(order) / factorial_products).astype(np.float32)


@lru_cache(4)
def _build_packing_index(size: int, order: int) -> Array:
    return np.ravel_multi_index(tuple(list_packed_indices(size, order)), (size,) * order)


@lru_cache(4)
def _build_unpacking_index(size: int, order: int) -> Array:
    indices = list_packed_indices(size, order)
    unpacking_index = np.empty((size,) * order, np.intp)
    for permuted_indices in permutations(indices):
        unpacking_index[permuted_indices] = np.arange(indices.shape[1])
    return unpacking_index


def pack_symmetric_tensor(tensor: Array) -> Array:
    return tensor.take(_build_packing_index(len(tensor), tensor.ndim))


def unpack_symmetric_tensor(entries: Array, size: int, order: int) -> Array:
    return entries.take(_build_unpacking_index(size, order))


def sum_outer_powers(x: Array, order: int, weights: Array | None = None) -> Array:
    """Return the packed sum of each row's outer power of `order`. `weights` (n,) applies at orders of 3 or more."""
    if order == 1:
        return x.sum(axis=0, dtype=np.float64).astype(np.float32)
    if order == 2:
        return pack_symmetric_tensor(x.T @ x)
    if order == 3:
        return sum_third_order_products(x, weights)
    # For a fixed first index i, column i weights a tensor of one order less.
    weighted_columns = x.T if weights is None else x.T * weights
    return np.concatenate([sum_outer_powers(x[:, i:], order - 1, weighted_columns[i]) for i in range(x.shape[1])])


def multiply_all_modes(tensor: Array, matrix: Array) -> Array:
    """Return the n-mode product with `matrix.T` along every mode.

    Each product moves the first mode to the end, so no transposed copy is needed.
    """
    for _ in range(tensor.ndim):
        tensor = (tensor.reshape(len(matrix), -1).T @ matrix).reshape(tensor.shape)
    return tensor


def compute_hosvd(tensor: Array) -> tuple[Array, Array]:
    """Return a symmetric tensor's core, and the factor matrix that all its modes share (first paper, equation 64)."""
    unfolding = tensor.reshape(len(tensor), -1).astype(np.float64)
    factor = np.linalg.eigh(unfolding @ unfolding.T).eigenvectors[:, ::-1].astype(np.float32, order="C")
    return multiply_all_modes(tensor, factor), factor


def correct_spectrum(entries: Array, size: int, order: int, correction: Callable[[Array], Array]) -> Array:
    """Apply `correction` to a packed tensor's eigenvalues, or to its HOSVD core, and repack it (equations 64 to 66)."""
    tensor = unpack_symmetric_tensor(entries, size, order)
    if order == 2:
        eigenvalues, eigenvectors = np.linalg.eigh(tensor.astype(np.float64))
        eigenvalues = zero_rounding_errors(np.maximum(eigenvalues, 0).astype(np.float32))
        eigenvectors = eigenvectors.astype(np.float32)
        return pack_symmetric_tensor((eigenvectors * correction(eigenvalues)) @ eigenvectors.T)
    core, factor = compute_hosvd(tensor)
    return pack_symmetric_tensor(multiply_all_modes(correction(zero_rounding_errors(core)), factor.T))


def correct_spectrum_via_gram(x: Array, correction: Callable[[Array], Array]) -> Array:
    """Return `correct_spectrum` of `x.T @ x / n` from the Gram matrix `x @ x.T`, which is smaller if n < size.

    `correction` must map zero to zero.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(x @ x.T / np.float32(len(x)))
    is_significant = eigenvalues > 10 * np.finfo(np.float32).eps * eigenvalues[-1]
    eigenvalues = eigenvalues[is_significant]
    root = (eigenvectors[:, is_significant] * np.sqrt(correction(eigenvalues) / (eigenvalues * len(x)))).T @ x
    return pack_symmetric_tensor(root.T @ root)


def zero_rounding_errors(values: Array) -> Array:
    """Set values below float32's relative precision to zero. A small exponent would amplify them to signal level."""
    magnitudes = np.abs(values)
    return values * (magnitudes > np.finfo(np.float32).eps * magnitudes.max())
