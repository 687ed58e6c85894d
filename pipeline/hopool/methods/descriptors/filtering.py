"""Separable filtering of per-pixel planes, such as gradient orientations, over the cells of each patch.

A cell's value is the mean of each plane under a triangular window that is two cells wide. It is fast because the planes
are interleaved, so that one SIMD vector holds a pixel, and because the filter is evaluated only at the rows and columns
of cell centres, which overlapping patches share.
"""

from functools import lru_cache

import numpy as np

from hopool.methods.descriptors.grid import Scale, convert_range
from hopool.methods.numerics import simd
from hopool.methods.numerics.arrays import Array, round_up
from hopool.methods.numerics.jit import allocate_aligned, compile_inline, compile_kernel
from hopool.methods.numerics.simd import LANES, load, store

PLANES = 8  # per vector; also the number of orientation bins
ROW_ALIGNMENT = 4 * LANES  # values per iteration of the vertical filter


def allocate_planes(height: int, width: int, depth: int) -> Array:
    """Allocate rows of `width * depth` uninitialized values, padded with zeros to a multiple of ROW_ALIGNMENT."""
    planes = allocate_aligned((height, round_up(width * depth, ROW_ALIGNMENT)), zeroed=False)
    planes[:, width * depth :] = 0
    return planes


@compile_inline
def filter_vertically(planes: Array, y: int, taps: Array, line: Array, margin: int) -> None:
    """Write row `y` of the vertically filtered planes to `line[margin:]`."""
    half_width, last_row = len(taps) // 2, len(planes) - 1
    for start in range(0, planes.shape[1], ROW_ALIGNMENT):
        sums = simd.full(line, 0, ROW_ALIGNMENT)
        for tap in range(len(taps)):
            sums += load(planes, (min(max(y + tap - half_width, 0), last_row), start), ROW_ALIGNMENT) * taps[tap]
        store(line, margin + start, sums)


@compile_inline
def replicate_edges(line: Array, margin: int, width: int, depth: int, pixel_count: int) -> None:
    """Copy the first and last pixel of the line `pixel_count` times into its margins."""
    last_pixel = margin + (width - 1) * depth
    for plane in range(depth):
        for distance in range(depth, (pixel_count + 1) * depth, depth):
            line[margin - distance + plane] = line[margin + plane]
            line[last_pixel + distance + plane] = line[last_pixel + plane]


@compile_inline
def filter_horizontally(
    line: Array, margin: int, depth: int, columns: Array, taps: Array, out: Array, row: int
) -> None:
    """Write the filtered line at `columns` to `out[row]`. Four independent sums hide the latency of addition."""
    for plane in range(0, depth, PLANES):
        origin = margin - len(taps) // 2 * depth + plane
        for i in range(0, len(columns), 4):
            x0, x1, x2, x3 = columns[i] * depth, columns[i + 1] * depth, columns[i + 2] * depth, columns[i + 3] * depth
            sum0 = sum1 = sum2 = sum3 = simd.full(line, 0, PLANES)
            for tap in range(len(taps)):
                offset = origin + tap * depth
                sum0 += load(line, offset + x0, PLANES) * taps[tap]
                sum1 += load(line, offset + x1, PLANES) * taps[tap]
                sum2 += load(line, offset + x2, PLANES) * taps[tap]
                sum3 += load(line, offset + x3, PLANES) * taps[tap]
            store(out, (row, i, plane), sum0)
            store(out, (row, i + 1, plane), sum1)
            store(out, (row, i + 2, plane), sum2)
            store(out, (row, i + 3, plane), sum3)


@compile_kernel
def write_filtered(
    planes: Array, width: int, depth: int, rows: Array, columns: Array, taps: Array, line: Array, out: Array
) -> None:
    """Filter one row at a time through the buffer `line`, which has equal margins on both sides."""
    margin = (len(line) - planes.shape[1]) // 2
    for row in range(len(rows)):
        filter_vertically(planes, rows[row], taps, line, margin)
        replicate_edges(line, margin, width, depth, len(taps) // 2)
        filter_horizontally(line, margin, depth, columns, taps, out, row)


def filter_planes(planes: Array, width: int, depth: int, rows: Array, columns: Array, taps: Array) -> Array:
    """Evaluate the separable filter `taps` at `rows` and `columns`, replicating edge pixels.

    The result has shape (len(rows), len(columns) rounded up to a multiple of 4, depth rounded up to a multiple of
    PLANES). Its values in planes from `depth` onwards are unspecified.
    """
    columns = columns.take(np.arange(round_up(len(columns), 4)), mode="clip")
    padded_depth = round_up(depth, PLANES)
    line = allocate_aligned((planes.shape[1] + 2 * (len(taps) + 1) * padded_depth,))
    out = np.empty((len(rows), len(columns), padded_depth), np.float32)
    write_filtered(planes, width, depth, rows, columns, taps, line, out)
    return out


@lru_cache(256)
def _index_cell_centres(corners: range, radius: int, cells_per_side: int) -> tuple[Array, Array]:
    """Return the distinct cell centres along one axis, and each patch's indices (patches, cells_per_side) in them."""
    cell_size = 2 * radius // cells_per_side
    first_centre = (2 * radius - cells_per_side * cell_size) // 2 + cell_size // 2
    offsets = first_centre + cell_size * np.arange(cells_per_side)
    return np.unique(convert_range(corners)[:, None] + offsets, return_inverse=True)


@lru_cache(64)
def _make_triangular_taps(cell_size: int) -> Array:
    return ((cell_size - np.abs(np.arange(1 - cell_size, cell_size))) / cell_size**2).astype(np.float32)


def compute_cell_means(
    planes: Array, width: int, depth: int, scale: Scale, cells_per_side: int
) -> tuple[Array, Array, Array]:
    """Return `means` (see `filter_planes`), `row_indices` (tops, cells) and `column_indices` (lefts, cells).

    Cell (i, j) of the patch (top, left) is `means[row_indices[top, i], column_indices[left, j]]`.
    """
    rows, row_indices = _index_cell_centres(scale.tops, scale.radius, cells_per_side)
    columns, column_indices = _index_cell_centres(scale.lefts, scale.radius, cells_per_side)
    taps = _make_triangular_taps(2 * scale.radius // cells_per_side)
    return filter_planes(planes, width, depth, rows, columns, taps), row_indices, column_indices
