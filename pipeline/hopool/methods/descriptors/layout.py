"""Encoding of descriptors' positions and dominant angles (first paper, sections 3.1 and 3.4)."""

__lazy_modules__ = ["scipy.spatial"]

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from hopool.methods.numerics.arrays import Array
from hopool.methods.numerics.csr import build_csr_matrix
from hopool.methods.numerics.jit import to_kernel_array


class LocatedDescriptors(NamedTuple):
    values: Array  # (n, length)
    positions: Array  # (n, 2) x and y, as fractions of the width and height


@lru_cache(16)
def compute_cell_centres(height: int, width: int) -> Array:
    """Return the relative positions (height * width, 2) of a feature map's cells, in row-major order."""
    return to_kernel_array((np.mgrid[:height, :width].reshape(2, -1).T[:, ::-1] + 0.5) / (width, height))


def locate_descriptors(values: Any, positions: Any = None) -> LocatedDescriptors:
    """Validate external descriptors of shape (length,), (n, length) or (height, width, length).

    Without `positions`, a feature map's descriptors are at their cell centres and all others at the image centre.
    """
    values = np.asarray(values)
    if values.dtype.kind not in "buif" or not 1 <= values.ndim <= 3 or not values.shape[-1]:
        raise ValueError(
            "descriptors must be numbers of shape (length,), (n, length) or (h, w, length); "
            f"got {values.dtype} of shape {values.shape}"
        )
    rows = to_kernel_array(values.reshape(-1, values.shape[-1]))
    if positions is None:
        positions = compute_cell_centres(*values.shape[:2]) if values.ndim == 3 else np.full((len(rows), 2), 0.5)
    positions = to_kernel_array(positions)
    if positions.shape != (len(rows), 2) or not ((positions >= 0) & (positions <= 1)).all():
        raise ValueError(
            f"{len(rows):,} descriptors need as many positions x, y inside the image; "
            f"got positions of shape {positions.shape}"
        )
    if not np.isfinite(rows).all():
        raise ValueError("the descriptors contain NaN or infinite values")
    return LocatedDescriptors(rows, positions)


def append_coordinates(x: Array, positions: Array, weight: float, centred: bool) -> Array:
    """Return [sqrt(1 - weight) x, sqrt(weight) positions] (n, length + 2): spatial coordinate coding.

    `positions` (n, 2) are in [0, 1]. With `centred`, they are shifted to [-0.5, 0.5].
    """
    out = np.empty((len(x), x.shape[1] + 2), np.float32)
    np.multiply(x, np.float32(np.sqrt(1 - weight)), out=out[:, :-2])
    out[:, -2:] = np.sqrt(weight) * (positions - 0.5 if centred else positions)
    return out


def _encode_one_hot(cell_indices: Sequence[Array], cell_counts: Sequence[int]) -> sparse.csr_matrix:
    """Concatenate the one-hot encodings of each level's cell indices (n,)."""
    columns = (np.stack(cell_indices, axis=1) + np.cumsum([0, *cell_counts[:-1]])).astype(np.int32)
    return build_csr_matrix(columns, np.ones(columns.shape, np.float32), sum(cell_counts))


def _assign_bins(fractions: Array, bin_count: int) -> Array:
    return np.minimum((fractions * bin_count).astype(np.int32), bin_count - 1)


def assign_spatial_cells(positions: Array, levels: Sequence[tuple[int, int]]) -> sparse.csr_matrix:
    """Return the one-hot cell of each position at each pyramid level of (columns, rows) cells (equation 57)."""
    x, y = positions.T
    cell_indices = [_assign_bins(x, columns) * rows + _assign_bins(y, rows) for columns, rows in levels]
    return _encode_one_hot(cell_indices, [columns * rows for columns, rows in levels])


def assign_angle_cells(angles: Array, levels: Sequence[int]) -> sparse.csr_matrix:
    """Return the one-hot sector of each angle, a fraction of 360 degrees, for each sector count in `levels`."""
    return _encode_one_hot([_assign_bins(angles, sector_count) for sector_count in levels], levels)


def take_nearest_rows(values: Array, positions: Array, query_positions: Array) -> Array:
    """Return the row of `values` whose position is nearest to each query position, or zeros if there are no rows."""
    if positions is query_positions:
        return values
    if not len(values):
        return np.zeros((len(query_positions), values.shape[1]), np.float32)
    _, indices = KDTree(positions, balanced_tree=False).query(query_positions)
    return values[indices]
