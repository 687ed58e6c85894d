"""Numba compilation options, and the array layouts that compiled kernels require."""

from collections.abc import Callable
from ctypes import addressof, c_char
from math import prod
from typing import Any

import numba
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from hopool.errors import RequestError
from hopool.methods.numerics.arrays import Array, round_up

type Kernel = Callable[..., Any]

CACHE_LINE_BYTES = 64
# These fastmath flags preserve infinities and NaNs. Kernels never allocate, so reference counting (_nrt) is disabled.
_OPTIONS: dict[str, Any] = {"fastmath": {"contract", "reassoc", "nsz"}, "error_model": "numpy", "_nrt": False}


def compile_kernel(function: Kernel) -> Kernel:
    """Compile a single-threaded kernel that releases the GIL, and cache it on disk."""
    try:
        return numba.njit(nogil=True, cache=True, **_OPTIONS)(function)
    except RuntimeError:  # A read-only container has no writable cache directory.
        return numba.njit(nogil=True, **_OPTIONS)(function)


def compile_inline(function: Kernel) -> Kernel:
    """Compile one step of a kernel. It is inlined in its callers and cannot be called from Python."""
    options: dict[str, Any] = {"forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return numba.njit(**_OPTIONS, **options)(function)


def allocate_aligned(shape: tuple[int, ...], dtype: DTypeLike = np.float32, *, zeroed: bool = True) -> Array:
    """Allocate an array that starts at a cache line boundary, so that no vector load spans two lines."""
    allocate = np.zeros if zeroed else np.empty
    buffer: Any = allocate(prod(shape) * np.dtype(dtype).itemsize + CACHE_LINE_BYTES, np.uint8)
    return np.ndarray(shape, dtype, buffer, offset=-addressof(c_char.from_buffer(buffer)) % CACHE_LINE_BYTES)


def pad_rows(matrix: Array, multiple: int, fill: float = 0.0, dtype: type | None = None) -> Array:
    """Return an aligned copy of `matrix` whose last axis is padded with `fill` to a multiple of `multiple`."""
    width = matrix.shape[-1]
    padded = allocate_aligned((*matrix.shape[:-1], round_up(width, multiple)), dtype or matrix.dtype, zeroed=False)
    padded[..., :width] = matrix
    padded[..., width:] = fill
    return padded


def to_kernel_array(values: ArrayLike, dtype: DTypeLike = np.float32) -> Array:
    """Return `values` as a writable C-contiguous array. Any other layout would compile each kernel again."""
    return np.require(values, dtype, ["C_CONTIGUOUS", "WRITEABLE", "ENSUREARRAY"])


def validate_matrix(values: ArrayLike, name: str, column_count: int | None = None) -> Array:
    """Return the argument `name` as a finite float32 matrix, or raise RequestError."""
    matrix = to_kernel_array(values)
    if matrix.ndim != 2 or matrix.shape[1] == 0:
        raise RequestError(f"{name} must be a 2-D array with at least one column; got shape {matrix.shape}")
    if column_count is not None and matrix.shape[1] != column_count:
        raise RequestError(f"{name} must have {column_count} columns; got {matrix.shape[1]}")
    if not np.isfinite(matrix).all():
        raise RequestError(f"{name} contains NaN or infinite values")
    return matrix
