"""The mean and standard deviation of each channel in the cells of each patch.

It is fast because only two planes per channel are filtered (see `filtering`), and because the filtered moments are
converted to descriptors in one pass.
"""

import numpy as np
from numpy import float32

from hopool.methods.descriptors.filtering import allocate_planes, compute_cell_means
from hopool.methods.descriptors.grid import Grid
from hopool.methods.numerics.arrays import Array
from hopool.methods.numerics.jit import compile_kernel

CELLS_PER_SIDE = 4


@compile_kernel
def write_moment_planes(channels: Array, image_means: Array, planes: Array) -> None:
    """Interleave each pixel's offsets from `image_means`, followed by their squares."""
    channel_count, height, width = channels.shape
    for y in range(height):
        for channel in range(channel_count):
            for x in range(width):
                offset = channels[channel, y, x] - image_means[channel]
                plane = 2 * channel_count * x + channel
                # Unsigned indices need no check for negative wraparound.
                planes[y, np.uint64(plane)] = offset
                planes[y, np.uint64(plane + channel_count)] = offset * offset


@compile_kernel
def assemble_statistics(
    moments: Array, row_indices: Array, column_indices: Array, image_means: Array, values: Array
) -> None:
    """Write `values` (patches, cells, cells, 2, channels) from the results of `compute_cell_means`."""
    channel_count = len(image_means)
    factor = float32((CELLS_PER_SIDE**2 * channel_count) ** -0.5)
    for top in range(len(row_indices)):
        for left in range(len(column_indices)):
            patch = top * len(column_indices) + left
            for i in range(CELLS_PER_SIDE):
                for j in range(CELLS_PER_SIDE):
                    cell = moments[row_indices[top, i], column_indices[left, j]]
                    for channel in range(channel_count):
                        mean = cell[channel] + image_means[channel]
                        variance = cell[channel_count + channel] - cell[channel] * cell[channel]
                        values[patch, i, j, 0, channel] = factor * max(mean, float32(0))
                        values[patch, i, j, 1, channel] = factor * np.sqrt(max(variance, float32(0)))


def compute_cell_statistics(channels: Array, grid: Grid) -> Array:
    """Return the mean and standard deviation of `channels` (count, height, width) in each patch's 4 x 4 cells.

    The result has shape (patches, 32 * count). For values in [0, 1], each row has a norm of at most 1.
    """
    depth = 2 * len(channels)
    image_means = channels.mean(axis=(1, 2))  # Subtracting these avoids cancellation in the variances.
    planes = allocate_planes(grid.height, grid.width, depth)
    write_moment_planes(channels, image_means, planes)
    values = np.empty((len(grid), CELLS_PER_SIDE, CELLS_PER_SIDE, 2, len(channels)), np.float32)
    for scale in grid.scales:
        moments = compute_cell_means(planes, grid.width, depth, scale, CELLS_PER_SIDE)
        assemble_statistics(*moments, image_means, values[scale.span])
    return values.reshape(len(grid), CELLS_PER_SIDE**2 * depth)
