"""Dense SIFT with a flat window: histograms of gradient orientation over the cells of each patch.

It is fast because overlapping patches share their cells (see `filtering`), all scales share one set of orientation
planes unless they are smoothed, and each descriptor is gathered, weighted and normalised while it is in the L1 cache.
"""

__lazy_modules__ = ["scipy.ndimage"]

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy import float32
from numpy.typing import ArrayLike, NDArray
from scipy.ndimage import gaussian_filter

from hopool.errors import RequestError
from hopool.methods.descriptors.filtering import PLANES, allocate_planes, compute_cell_means
from hopool.methods.descriptors.grid import Grid
from hopool.methods.numerics import simd
from hopool.methods.numerics.arrays import Array
from hopool.methods.numerics.jit import compile_inline, compile_kernel, validate_matrix
from hopool.methods.numerics.simd import LANES, load, store

CLIP_THRESHOLD = 0.2  # for the values of a unit descriptor
WINDOW_SIGMA = 2.0  # standard deviation of the Gaussian window, in cells


class SiftDescriptors(NamedTuple):
    """The result of `dense_sift`, with one row per patch.

    Attributes
    ----------
    values : ndarray of shape (n_patches, 128), float32
        Descriptors of unit norm. A constant patch has a descriptor of zeros.
    xy : ndarray of shape (n_patches, 2), float32
        Patch centres in pixels, as (x, y).
    contrast : ndarray of shape (n_patches,), float32
        Mean gradient magnitude under the window, in the image's units per pixel.
    """

    values: NDArray[np.float32]
    xy: NDArray[np.float32]
    contrast: NDArray[np.float32]


@compile_inline
def compute_orientation(dx: float, dy: float) -> float32:
    """Return atan2(dy, dx) in bins, from 0 to 8. The polynomial is accurate to 2e-6 and, unlike atan2, vectorises."""
    low, high = min(abs(dx), abs(dy)), max(abs(dx), abs(dy))
    tangent = low / high if high > 0 else float32(0)
    square = tangent * tangent
    angle = float32(0.2464332) + square * (
        float32(-0.1482436) + square * (float32(0.0670402) + square * float32(-0.0149238))
    )
    angle = tangent * (float32(1.2732106) + square * (float32(-0.4235093) + square * angle))
    # Reflect the angle from the first octant to that of (dx, dy).
    angle = float32(2) - angle if abs(dy) > abs(dx) else angle
    angle = float32(4) - angle if dx < 0 else angle
    return float32(8) - angle if dy < 0 else angle


@compile_kernel
def bin_gradients(image: Array, planes: Array, depth: int, first_plane: int, buffers: Array, bins: Array) -> None:
    """Interpolate each pixel's gradient magnitude linearly between its two nearest orientation planes.

    `image` is (height, width), `buffers` (3, width) and `bins` is arange(8). Gradients are those of `np.gradient`.
    """
    height, width = image.shape
    dx, angles, magnitudes = buffers[0], buffers[1], buffers[2]
    for y in range(height):
        above, current, below = image[max(y - 1, 0)], image[y], image[min(y + 1, height - 1)]
        dy_scale = float32(0.5 if 0 < y < height - 1 else 1)
        for x in range(width - 2):
            dx[x + 1] = float32(0.5) * (current[x + 2] - current[x])
        dx[0], dx[width - 1] = current[1] - current[0], current[width - 1] - current[width - 2]
        for x in range(width):
            dy = dy_scale * (below[x] - above[x])
            angles[x], magnitudes[x] = compute_orientation(dx[x], dy), np.sqrt(dx[x] * dx[x] + dy * dy)
        bin_centres = load(bins, 0, PLANES)
        for x in range(width):
            differences = bin_centres - angles[x]
            distances = simd.maximum(differences, differences * -1)
            weights = simd.maximum(simd.maximum(distances * -1 + 1, distances - 7), 0)  # Bin 8 wraps around to bin 0.
            store(planes, (y, x * depth + first_plane), weights * magnitudes[x])


@compile_inline
def clip_and_normalise(values: Array, row: int, norm: float) -> None:
    """Scale a descriptor of norm `norm` to unit norm, clip it at CLIP_THRESHOLD, and scale it to unit norm again."""
    length = values.shape[1]
    max_value = float32(CLIP_THRESHOLD) * norm  # Scaling the threshold saves the first pass over the descriptor.
    squares = simd.full(values, 0, PLANES)
    for start in range(0, length, PLANES):
        clipped = simd.minimum(load(values, (row, start), PLANES), max_value)
        squares += clipped * clipped
    clipped_norm = np.sqrt(simd.reduce_sum(squares))
    factor = float32(1) / clipped_norm if clipped_norm > 0 else float32(0)
    for start in range(0, length, LANES):
        store(values, (row, start), simd.minimum(load(values, (row, start), LANES), max_value) * factor)


@compile_kernel
def assemble_descriptors(
    means: Array, row_indices: Array, column_indices: Array, window: Array, values: Array, contrast: Array
) -> None:
    """Write `values` (patches, length) and `contrast` (patches,) from the results of `compute_cell_means`."""
    cells_per_side, depth = len(window), means.shape[2]
    for top in range(len(row_indices)):
        for left in range(len(column_indices)):
            patch = top * len(column_indices) + left
            offset = 0
            sums = squares = simd.full(values, 0, PLANES)
            for i in range(cells_per_side):
                for j in range(cells_per_side):
                    for plane in range(0, depth, PLANES):
                        bins = load(means, (row_indices[top, i], column_indices[left, j], plane), PLANES) * window[i, j]
                        store(values, (patch, offset), bins)
                        sums += bins
                        squares += bins * bins
                        offset += PLANES
            contrast[patch] = simd.reduce_sum(sums)
            clip_and_normalise(values, patch, np.sqrt(simd.reduce_sum(squares)))


@cache
def make_flat_window(cells_per_side: int, cell_size: int) -> Array:
    """Return the Gaussian window's mean over each cell (cells_per_side, cells_per_side), scaled to sum to one."""
    cell_offsets = np.arange(cells_per_side) - (cells_per_side - 1) / 2
    pixel_offsets = np.arange(1 - cell_size, cell_size) - cell_size * cell_offsets[:, None]
    weights = np.exp(-0.5 * (pixel_offsets / (cell_size * WINDOW_SIGMA)) ** 2).mean(axis=1)
    return (np.outer(weights, weights) / weights.sum() ** 2).astype(np.float32)


def blur_image(image: Array, sigma: float) -> Array:
    return gaussian_filter(image, sigma, mode="nearest") if sigma else image


def compute_orientation_planes(channels: Sequence[Array], sigma: float) -> Array:
    """Return 8 interleaved orientation planes for each channel (height, width), after a Gaussian blur of `sigma`."""
    height, width = channels[0].shape
    depth = PLANES * len(channels)
    planes = allocate_planes(height, width, depth)
    buffers = np.empty((3, width), np.float32)
    bins = np.arange(PLANES, dtype=np.float32)
    for index, channel in enumerate(channels):
        bin_gradients(blur_image(channel, sigma), planes, depth, index * PLANES, buffers, bins)
    return planes


def compute_gradient_histograms(
    channels: Sequence[Array], grid: Grid, cells_per_side: int, smoothing: float
) -> tuple[Array, Array]:
    """Return unit descriptors, ordered by cell row, cell column, channel and orientation, and each patch's contrast."""
    depth = PLANES * len(channels)
    values = np.empty((len(grid), cells_per_side**2 * depth), np.float32)
    contrast = np.empty(len(grid), np.float32)
    planes = None
    for scale in grid.scales:
        if planes is None or smoothing:
            planes = compute_orientation_planes(channels, smoothing * scale.radius / 2)
        cell_means = compute_cell_means(planes, grid.width, depth, scale, cells_per_side)
        window = make_flat_window(cells_per_side, 2 * scale.radius // cells_per_side)
        assemble_descriptors(*cell_means, window, values[scale.span], contrast[scale.span])
        del cell_means  # The next scale can then reuse this memory, which avoids page faults.
    return values, contrast


def dense_sift(
    grey: ArrayLike, steps: Sequence[int] = (4, 6), radii: Sequence[int] = (12, 16), smoothing: float = 0.0
) -> SiftDescriptors:
    """Compute SIFT descriptors on regular grids, one for each pair of step and radius.

    Parameters
    ----------
    grey : array-like of shape (height, width)
        A greyscale image of any numeric type and range.
    steps : sequence of int, default (4, 6)
        Distance in pixels between adjacent patches, for each grid.
    radii : sequence of int, default (12, 16)
        Half the patch width in pixels, for each grid: an even number. A grid whose patch is larger than the image
        has no descriptors.
    smoothing : float, default 0.0
        Standard deviation of a Gaussian blur applied before each grid is computed, as a fraction of its cell width.

    Returns
    -------
    SiftDescriptors
        `values` (n_patches, 128), `xy` (n_patches, 2) and `contrast` (n_patches,), in VLFeat's order: grid by grid,
        with the patches of each in row-major order.

    Raises
    ------
    RequestError
        If `grey` is not a finite 2-D array, or a parameter is out of range.

    Examples
    --------
    >>> from skimage.data import camera
    >>> descriptors = dense_sift(camera(), steps=(8,), radii=(16,))
    >>> descriptors.values.shape
    (3721, 128)
    >>> descriptors.xy[:2].tolist()
    [[16.0, 16.0], [24.0, 16.0]]
    """
    if np.ndim(grey) != 2:
        raise RequestError(f"grey must be a 2-D greyscale image; got shape {np.shape(grey)}")
    if not smoothing >= 0:
        raise RequestError(f"smoothing must be non-negative; got {smoothing}")
    image = validate_matrix(grey, "grey")
    grid = Grid.from_shape(image.shape, steps, radii)
    # Scaling by a power of two is exact, and keeps squared gradients within float32's range for any input units.
    _, exponent = np.frexp(max(image.max(initial=0), -image.min(initial=0)))
    gain = float32(2.0**-exponent)
    values, contrast = compute_gradient_histograms([image * gain], grid, 4, smoothing)
    contrast /= gain
    return SiftDescriptors(values, grid.compute_centres(), contrast)
