"""DAISY (Tola, Lepetit and Fua) with three rings of eight histograms. Its values equal scikit-image's.

scikit-image computes a descriptor at every pixel and then subsamples. This is faster because each ring is smoothed only
at the positions where it is sampled.
"""

import numpy as np

from hopool.methods.descriptors.filtering import PLANES, ROW_ALIGNMENT, filter_planes
from hopool.methods.descriptors.grid import Grid, Scale
from hopool.methods.descriptors.sift import blur_image
from hopool.methods.numerics.arrays import Array
from hopool.methods.numerics.jit import pad_rows

RING_COUNT = 3
CONCENTRATION = PLANES / np.pi  # of the von Mises function that distributes a gradient over the orientations
ANGLES = 2 * np.pi * np.arange(PLANES) / PLANES  # of the orientations, and of the histograms on a ring


def compute_orientation_planes(grey: Array, margin: int) -> Array:
    """Return interleaved orientation planes, padded by reflection with `margin` pixels on each side."""
    image = np.pad(grey, (0, 2), mode="edge")  # The last patches' outer rings lie one pixel outside the image.
    gradients = np.stack([image[:-1, 1:] - image[:-1, :-1], image[1:, :-1] - image[:-1, :-1]], axis=2)
    magnitudes = np.hypot(gradients[..., :1], gradients[..., 1:])
    directions = -CONCENTRATION * np.stack([np.cos(ANGLES), np.sin(ANGLES)])
    planes = magnitudes * np.exp(gradients / np.maximum(magnitudes, 1e-30) @ directions.astype(np.float32))
    planes = np.pad(planes, [(margin, margin), (margin, margin), (0, 0)], mode="symmetric")
    return pad_rows(planes.reshape(len(planes), -1), ROW_ALIGNMENT)


def _index_ring_points(corners: range, offsets: Array) -> tuple[Array, Array]:
    """Return the distinct coordinates along one axis, and each patch's indices (patches, offsets) in them."""
    return np.unique(np.add.outer(corners, np.round(offsets).astype(int)), return_inverse=True)


def compute_ring_histograms(planes: Array, margin: int, scale: Scale, ring: int) -> Array:
    """Return one ring's histograms (patches, histograms, orientations). Ring 0 is the centre, smoothed like ring 1."""
    sigma = scale.radius * max(ring, 1) / (2 * RING_COUNT)
    half_width = int(4 * sigma + 0.5)
    taps = np.exp(-0.5 * (np.arange(-half_width, half_width + 1) / sigma) ** 2)
    taps = (taps / taps.sum()).astype(np.float32)

    ring_radius = scale.radius * ring / RING_COUNT
    angles = ANGLES if ring else ANGLES[:1]
    rows, row_indices = _index_ring_points(scale.tops, ring_radius * np.sin(angles))
    columns, column_indices = _index_ring_points(scale.lefts, ring_radius * np.cos(angles))
    shift = margin + scale.radius
    smoothed = filter_planes(planes, planes.shape[1] // PLANES, PLANES, rows + shift, columns + shift, taps)
    flat_indices = row_indices[:, None] * smoothed.shape[1] + column_indices
    return smoothed.reshape(-1, PLANES).take(flat_indices.reshape(-1, len(angles)), axis=0)


def compute_daisy_histograms(grey: Array, grid: Grid, smoothing: float) -> Array:
    """Return unnormalised descriptors (patches, 200) of `grey` (height, width)."""
    values = np.empty((len(grid), 1 + RING_COUNT * PLANES, PLANES), np.float32)
    margin = 2 * max(scale.radius for scale in grid.scales)
    planes = None
    for scale in grid.scales:
        if planes is None or smoothing:
            planes = compute_orientation_planes(blur_image(grey, smoothing * scale.radius / 2), margin)
        rings = [compute_ring_histograms(planes, margin, scale, ring) for ring in range(RING_COUNT + 1)]
        np.concatenate(rings, axis=1, out=values[scale.span])
    return values.reshape(len(grid), -1)
