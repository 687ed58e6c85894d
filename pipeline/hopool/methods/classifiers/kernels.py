"""Kernels between signatures. Each is a sum over features and then a function, so it can be built block by block."""

from typing import Literal

import numpy as np

from hopool.methods.numerics import simd
from hopool.methods.numerics.arrays import Array
from hopool.methods.numerics.jit import compile_inline, compile_kernel, pad_rows
from hopool.methods.numerics.simd import LANES, load

KernelName = Literal["linear", "chi2", "intersection"]
BLOCK_FEATURES = 512  # Four rows of `a` stay in the L1 cache, and a tile of `b` in the L2 cache.
TILE_ROWS = 256


@compile_inline
def compare_values(a, b, is_chi2: bool):  # type: ignore[no-untyped-def]
    return (a - b) * (a - b) / (a + b + 1e-30) if is_chi2 else simd.minimum(a, b)


@compile_kernel
def add_comparisons(a: Array, b: Array, is_chi2: bool, upper_only: bool, out: Array) -> None:
    last = len(a) - 1
    for tile_start in range(0, len(b), TILE_ROWS):
        for i in range(0, min(tile_start + TILE_ROWS, len(a)) if upper_only else len(a), 4):
            i1, i2, i3 = min(i + 1, last), min(i + 2, last), min(i + 3, last)
            for j in range(max(tile_start, i if upper_only else 0), min(tile_start + TILE_ROWS, len(b))):
                sum0 = sum1 = sum2 = sum3 = simd.full(a, 0, LANES)
                for offset in range(0, a.shape[1], LANES):
                    other = load(b, (j, offset), LANES)
                    sum0 += compare_values(load(a, (i, offset), LANES), other, is_chi2)
                    sum1 += compare_values(load(a, (i1, offset), LANES), other, is_chi2)
                    sum2 += compare_values(load(a, (i2, offset), LANES), other, is_chi2)
                    sum3 += compare_values(load(a, (i3, offset), LANES), other, is_chi2)
                out[i, j] += simd.reduce_sum(sum0)
                out[i + 1, j] += simd.reduce_sum(sum1)
                out[i + 2, j] += simd.reduce_sum(sum2)
                out[i + 3, j] += simd.reduce_sum(sum3)


def compute_feature_sums(name: KernelName, a: Array, b: Array) -> Array:
    """Return sums over features (len(a), len(b)): of products, of minima, or of (a - b)^2 / (a + b)."""
    if name == "linear":
        return a @ b.T
    sums = np.zeros((len(a) + 3, len(b)))
    for start in range(0, a.shape[1], BLOCK_FEATURES):
        left = pad_rows(a[:, start : start + BLOCK_FEATURES], LANES)
        right = left if b is a else pad_rows(b[:, start : start + BLOCK_FEATURES], LANES)
        add_comparisons(left, right, name == "chi2", b is a, sums)
    sums = sums[: len(a)]
    return np.triu(sums) + np.triu(sums, 1).T if b is a else sums


def compute_kernel_scale(name: KernelName, training_sums: Array, rho: float | None) -> float:
    """Return rho^2 for chi-squared (default: 1 / mean distance), and otherwise 1 / mean self-similarity."""
    if name == "chi2" and rho is not None:
        return rho**2
    mean_value = training_sums.mean() if name == "chi2" else training_sums.diagonal().mean()
    return float(1 / mean_value) if mean_value > 0 else 1.0


def finish_kernel(name: KernelName, sums: Array, scale: float) -> Array:
    return np.exp(-scale * sums) if name == "chi2" else scale * sums
