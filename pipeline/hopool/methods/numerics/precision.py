"""Quantization of signatures to float16 or int8.

The int8 code c represents sign(c) (c / 127)^4, and -128 represents NaN. The relative error of a unit vector is then
nearly independent of its length, so no scale has to be learnt or stored.
"""

from typing import Literal

import numpy as np

from hopool.methods.numerics.arrays import Array
from hopool.methods.numerics.jit import compile_kernel

Precision = Literal["float32", "float16", "int8"]
MISSING = -128  # the int8 code of NaN

_INT8_LEVELS = np.arange(256, dtype=np.uint8).view(np.int8) / np.float32(127)
_INT8_VALUES = np.where(_INT8_LEVELS < -1, np.nan, np.copysign(_INT8_LEVELS**4, _INT8_LEVELS))
# The float32 value of every bit pattern of each stored type.
_LOOKUP_TABLES = {
    np.dtype(np.int8): _INT8_VALUES.astype(np.float32),
    np.dtype(np.float16): np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32),
}


@compile_kernel
def apply_lookup_table(codes: Array, table: Array, out: Array) -> None:
    """Write `table[codes]` to `out`, without the intp copy of `codes` that NumPy's indexing makes."""
    for row in range(len(codes)):
        for column in range(codes.shape[1]):
            out[row, column] = table[codes[row, column]]


def quantize(values: Array, precision: Precision) -> Array:
    """Convert values in [-1, 1] to the stored type `precision`."""
    if precision != "int8":
        return values.astype(precision, copy=False)
    codes = np.copysign(np.rint(127 * np.sqrt(np.sqrt(np.minimum(np.abs(values), 1)))), values)
    return np.where(np.isnan(codes), MISSING, codes).astype(np.int8)


def dequantize(stored: Array) -> Array:
    """Convert a matrix of a stored type to float32."""
    if stored.dtype == np.float32:
        return stored
    out = np.empty(stored.shape, np.float32)
    apply_lookup_table(stored.view(f"u{stored.itemsize}"), _LOOKUP_TABLES[stored.dtype], out)
    return out
