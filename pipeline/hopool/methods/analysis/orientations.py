"""The eight mirror images and quarter turns of a square, applied to the fields of a sketch without its pixels.

An orientation is a number from 0 to 7. Its bits mirror the columns, mirror the rows, and then transpose.
"""

from functools import cache

import numpy as np

from hopool.methods.analysis.sketches import MAX_FREQUENCY, list_key_frequencies, pack_bits, unpack_bits
from hopool.methods.numerics.arrays import Array

ORIENTATION_COUNT = 8
INVERSE_ORIENTATIONS = np.array([0, 1, 2, 3, 4, 6, 5, 7], np.uint8)  # Only the quarter turns differ from theirs.


def orient_pixels(pixels: Array, orientation: int) -> Array:
    """Apply `orientation` to the last two axes."""
    mirrored = pixels[..., :: -1 if orientation & 2 else 1, :: -1 if orientation & 1 else 1]
    return mirrored.mT if orientation & 4 else mirrored


def orient_details(details: Array, orientation: int) -> Array:
    """Return the `detail` fields (n_sketches, 2, 64) of the reoriented images."""
    return pack_bits(orient_pixels(unpack_bits(details), orientation))


def orient_keys(keys: Array, orientation: int) -> Array:
    """Return the `key` fields (n_sketches, 128) of the reoriented images, which are signed permutations of `keys`."""
    indices, signs = _get_key_permutation(orientation)
    return keys[:, indices] * signs


@cache
def _get_key_permutation(orientation: int) -> tuple[Array, Array]:
    # Fourier magnitudes move like pixels around the zero frequency, and are equal at opposite frequencies.
    vertical, horizontal = list_key_frequencies()
    grid = np.zeros((2 * MAX_FREQUENCY + 1,) * 2, int)
    for sign in (1, -1):
        grid[MAX_FREQUENCY + sign * vertical, MAX_FREQUENCY + sign * horizontal] = np.arange(len(vertical))
    spectrum_indices = orient_pixels(grid, orientation)[MAX_FREQUENCY + vertical, MAX_FREQUENCY + horizontal]
    # A mirror negates the odd cosines along its axis, and the doubled angle's sine. A transpose negates its cosine.
    is_sine, row, column = np.indices((2, MAX_FREQUENCY, MAX_FREQUENCY))
    mirrors_columns, mirrors_rows, transposes = (orientation >> bit & 1 for bit in range(3))
    signs = (-1) ** (mirrors_columns * (column + is_sine) + mirrors_rows * (row + is_sine) + transposes * (1 - is_sine))
    indices = len(vertical) + np.arange(signs.size).reshape(signs.shape)
    indices, signs = (orient_pixels(values, orientation & 4).ravel() for values in (indices, signs))
    return np.append(spectrum_indices, indices), np.append(np.ones(len(vertical)), signs).astype(np.int8)
