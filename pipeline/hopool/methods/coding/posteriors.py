"""Posterior probabilities of descriptors under a mixture of diagonal Gaussians, as sparse rows.

It is fast because all log densities come from one matrix product with [x, x^2], and because only the few Gaussians with
a non-negligible posterior are exponentiated and stored.
"""

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros
from scipy import sparse

from hopool.methods.numerics import simd
from hopool.methods.numerics.arrays import Array, split_range
from hopool.methods.numerics.csr import concatenate_row_blocks
from hopool.methods.numerics.jit import allocate_aligned, compile_kernel, pad_rows, to_kernel_array
from hopool.methods.numerics.simd import LANES, load

MIN_LOG_RATIO = float(np.log(1e-6))  # of a stored posterior to the descriptor's largest
MAX_CANCELLED_TERM = 2e3  # the largest term that may cancel in the float32 matrix product
BLOCK_ROWS = 512
MASK_BITS = 64


@compile_kernel
def write_powers(x: Array, origin: Array, out: Array) -> None:
    """Write [x - origin, (x - origin)^2] to `out` (n, 2 * length)."""
    length = len(origin)
    for row in range(len(x)):
        for i in range(length):
            out[row, i] = x[row, i] - origin[i]
        for i in range(length):
            out[row, np.uint32(length + i)] = out[row, i] * out[row, i]


@compile_kernel
def write_direct_logits(x: Array, gaussians: Array, means: Array, precisions: Array, logits: Array) -> None:
    """Write -1/2 sum((x - mean)^2 * precision) to the columns `gaussians` of `logits`, without expanding the square."""
    length = x.shape[1]
    vectorised_length = length - length % LANES
    for row in range(len(x)):
        for k in range(len(gaussians)):
            squares = simd.full(x, 0, LANES)
            for column in range(0, vectorised_length, LANES):
                offsets = load(x, (row, column), LANES) - load(means, (k, column), LANES)
                squares += offsets * offsets * load(precisions, (k, column), LANES)
            distance = simd.reduce_sum(squares)
            for column in range(vectorised_length, length):
                distance += (x[row, column] - means[k, column]) ** 2 * precisions[k, column]
            logits[row, gaussians[k]] = np.float32(-0.5) * distance


@compile_kernel
def prune_logits(logits: Array, biases: Array, counts: Array, indices: Array, log_ratios: Array) -> int:
    """Write logits + biases - row maximum, where above MIN_LOG_RATIO, as sparse rows. Return the entry count."""
    entry_count = 0
    for row in range(len(counts)):
        maxima = load(logits, (row, 0), LANES) + load(biases, 0, LANES)
        for start in range(LANES, len(biases), LANES):
            maxima = simd.maximum(maxima, load(logits, (row, start), LANES) + load(biases, start, LANES))
        row_max = simd.reduce_max(maxima)
        row_start = entry_count
        # Few bits are set, so visiting them is faster than compressed stores, which only AVX-512 has in hardware.
        for word_start in range(0, len(biases), MASK_BITS):
            bits = 0
            for start in range(word_start, min(word_start + MASK_BITS, len(biases)), LANES):
                differences = load(logits, (row, start), LANES) + load(biases, start, LANES) - row_max
                bits |= simd.pack_bits(differences > MIN_LOG_RATIO) << (start - word_start)
            while bits:
                offset = trailing_zeros(bits)  # type: ignore[call-arg, var-annotated]
                column, entry = np.uint64(word_start + offset), np.uint64(entry_count)
                indices[entry], log_ratios[entry] = column, logits[row, column] + biases[column] - row_max
                entry_count += 1
                bits &= bits - 1
        counts[row] = entry_count - row_start
    return entry_count


class PosteriorCoder:
    """Maps `x` (n, length) to posteriors (n, size), given `weights` (size,), `means` and `variances` (size, length)."""

    def __init__(self, weights: Array, means: Array, variances: Array) -> None:
        self.size = len(means)
        self.origin = np.average(means, axis=0, weights=weights).astype(np.float32)
        centred = means - self.origin.astype(np.float64)
        precisions = 1 / variances.astype(np.float64)
        distances = 0.5 * (centred**2 * precisions).sum(axis=1)
        # Terms as large as these distances cancel in the product, so very narrow Gaussians are evaluated directly.
        is_narrow = distances > MAX_CANCELLED_TERM
        self.narrow_indices = np.flatnonzero(is_narrow)
        self.narrow_means = to_kernel_array(means[is_narrow])
        self.narrow_precisions = to_kernel_array(precisions[is_narrow])
        with np.errstate(divide="ignore"):
            biases = np.log(weights) + 0.5 * np.log(precisions).sum(axis=1) - np.where(is_narrow, 0, distances)
        coefficients = np.hstack([centred * precisions, -0.5 * precisions]).T
        self.biases = pad_rows(biases.astype(np.float32), LANES, -np.inf)
        self.coefficients = pad_rows(coefficients.astype(np.float32), LANES)

    def __call__(self, x: Array) -> sparse.csr_matrix:
        block_rows = min(BLOCK_ROWS, len(x))
        powers = allocate_aligned((block_rows, len(self.coefficients)), zeroed=False)
        logits = allocate_aligned((block_rows, len(self.biases)), zeroed=False)
        indices, log_ratios = np.empty(logits.size, np.int32), np.empty(logits.size, np.float32)
        row_blocks = []
        for rows in split_range(0, len(x), BLOCK_ROWS):
            block = x[rows]
            write_powers(block, self.origin, powers)
            np.matmul(powers[: len(block)], self.coefficients, out=logits[: len(block)])
            write_direct_logits(block, self.narrow_indices, self.narrow_means, self.narrow_precisions, logits)
            counts = np.empty(len(block), np.int32)
            entry_count = prune_logits(logits, self.biases, counts, indices, log_ratios)
            row_blocks.append((counts, indices[:entry_count].copy(), np.exp(log_ratios[:entry_count])))
        codes = concatenate_row_blocks(row_blocks, self.size)
        codes.data /= np.add.reduceat(codes.data, codes.indptr[:-1]).repeat(np.diff(codes.indptr))
        return codes
