"""The geometry of dense patches.

A patch of radius r is 2r pixels wide and lies entirely inside the image. A grid has one scale per radius.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Self

import numpy as np

from hopool.errors import RequestError
from hopool.methods.numerics.arrays import Array


@dataclass(frozen=True)
class Scale:
    """The patches of one radius, in row-major order. `span` is their rows among the image's descriptors."""

    radius: int
    tops: range
    lefts: range
    span: slice = field(hash=False)


@dataclass(frozen=True)
class Grid:
    """The patches of an image of `height` by `width` pixels. Its length is the number of patches."""

    height: int
    width: int
    scales: tuple[Scale, ...]

    @classmethod
    def from_shape(cls, shape: tuple[int, ...], steps: Sequence[int], radii: Sequence[int]) -> Self:
        """Build one scale for each (step, radius) pair whose patch fits in the image."""
        check_scales(steps, radii)
        scales = []
        start = 0
        for step, radius in zip(steps, radii, strict=True):
            tops, lefts = (range(0, side - 2 * radius + 1, step) for side in shape[:2])
            if patch_count := len(tops) * len(lefts):
                scales.append(Scale(int(radius), tops, lefts, slice(start, start + patch_count)))
                start += patch_count
        return cls(shape[0], shape[1], tuple(scales))

    def __len__(self) -> int:
        return self.scales[-1].span.stop if self.scales else 0

    def compute_centres(self) -> Array:
        """Return each patch's pixel coordinates x, y (n, 2), midway between its outermost cell centres."""
        xy = np.empty((len(self), 2), np.float32)
        for scale in self.scales:
            cell_size = scale.radius // 2
            scale_xy = xy[scale.span].reshape(len(scale.tops), len(scale.lefts), 2)
            scale_xy[..., 0] = convert_range(scale.lefts) + cell_size // 2 + 1.5 * cell_size
            scale_xy[..., 1] = convert_range(scale.tops)[:, None] + cell_size // 2 + 1.5 * cell_size
        return xy


@lru_cache(8)  # The images of a collection often have the same size.
def compute_relative_positions(grid: Grid) -> Array:
    """Return the patch centres (n, 2) as fractions of the width and height."""
    return grid.compute_centres() / np.array([grid.width, grid.height], np.float32)


def check_scales(steps: Sequence[int], radii: Sequence[int]) -> None:
    """Raise RequestError unless `steps` and `radii` define a valid grid."""
    if len(steps) != len(radii) or len(steps) == 0:
        raise RequestError(
            f"steps and radii must form one or more pairs; got {len(steps)} steps and {len(radii)} radii"
        )
    if any(not isinstance(step, int | np.integer) or step < 1 for step in steps):
        raise RequestError(f"steps must be integers, 1 or more; got {list(steps)}")
    if any(not isinstance(radius, int | np.integer) or radius < 2 or radius % 2 for radius in radii):
        raise RequestError(f"radii must be positive even integers, as a cell is half a radius wide; got {list(radii)}")


def convert_range(positions: range) -> Array:
    """Return `np.array(positions)` without iterating in Python."""
    return np.arange(positions.start, positions.stop, positions.step)
