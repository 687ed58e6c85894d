"""Element-wise power normalisation and scaling to unit norm (first paper, equations 3 and 13 to 15)."""

from copy import copy

import numpy as np
from scipy import sparse

from hopool.methods.numerics.arrays import Array
from hopool.methods.numerics.jit import compile_kernel, to_kernel_array

BLOCK_VALUES = 2048  # A block stays in the L1 cache across all passes.


def apply_signed_power(values: Array, gamma: float) -> Array:
    """Return sign(values) |values|^gamma, the Gamma operator."""
    return values if gamma == 1 else np.copysign(np.abs(values) ** gamma, values)


@compile_kernel
def write_maxexp(values: Array, trials: int, bit_count: int, out: Array) -> None:
    """Evaluate MaxExp by binary exponentiation: one vectorised pass per bit of `trials`, and no call to `pow`.

    If u is the probability of a success in k trials of probability h, it is u (2 - u) in 2k trials and u + h (1 - u)
    in k + 1. Unlike 1 - (1 - h)^k, these recurrences do not lose precision near 0.
    """
    one = np.float32(1)
    for start in range(0, len(values), BLOCK_VALUES):
        inputs, outputs = values[start : start + BLOCK_VALUES], out[start : start + BLOCK_VALUES]
        for bit in range(bit_count - 1, -1, -1):
            bit_value = np.float32((trials >> bit) & 1)
            for i in range(len(inputs)):
                probability = abs(outputs[i]) if bit < bit_count - 1 else np.float32(0)
                probability += probability * (one - probability)
                probability += bit_value * min(abs(inputs[i]), one) * (one - probability)
                outputs[i] = np.copysign(probability, inputs[i])


def apply_maxexp(values: Array, trials: int) -> Array:
    """Return sign(h) (1 - (1 - min(|h|, 1))^trials) for each value h, the MaxExp operator."""
    out = np.empty(values.shape, np.float32)
    write_maxexp(to_kernel_array(values).ravel(), trials, trials.bit_length(), out.ravel())
    return out


@compile_kernel
def normalise_segments(indptr: Array, values: Array, norm: float, out: Array) -> None:
    """Scale each segment `values[indptr[i] : indptr[i + 1]]` to the Euclidean norm `norm`. Zeros stay zero."""
    for segment in range(len(indptr) - 1):
        # Unsigned indices need no check for negative wraparound, which would prevent vectorisation.
        start, stop = np.uint64(indptr[segment]), np.uint64(indptr[segment + 1])
        squared_norm = 0.0
        for i in range(start, stop):
            squared_norm += np.float64(values[i]) * values[i]
        factor = np.float32(norm / np.sqrt(squared_norm) if squared_norm > 1e-70 else 0)
        for i in range(start, stop):
            out[i] = values[i] * factor


def normalise_rows(matrix: Array | sparse.csr_matrix) -> Array | sparse.csr_matrix:
    """Return a copy of a float32 matrix with each non-zero row scaled to unit norm."""
    if isinstance(matrix, np.ndarray):
        out = np.empty(matrix.shape, np.float32)
        normalise_segments(np.arange(len(matrix) + 1) * matrix.shape[1], matrix.ravel(), 1.0, out.ravel())
        return out
    normalised = copy(matrix)
    normalised.data = np.empty_like(matrix.data)
    normalise_segments(matrix.indptr.astype(np.int64), matrix.data, 1.0, normalised.data)
    return normalised


def normalise_vector(vector: Array, norm: float = 1.0, out: Array | None = None) -> Array:
    """Scale a non-zero `vector` to the Euclidean norm `norm`. `out` may be `vector` itself."""
    out = np.empty(len(vector), np.float32) if out is None else out
    normalise_segments(np.array([0, len(vector)]), to_kernel_array(vector), float(norm), out)
    return out
