"""The local descriptors that a job can name. All use the same grid, so any of them can be fused."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hopool.methods.descriptors.cell_statistics import compute_cell_statistics
from hopool.methods.descriptors.daisy import compute_daisy_histograms
from hopool.methods.descriptors.filtering import PLANES
from hopool.methods.descriptors.grid import Grid, compute_relative_positions
from hopool.methods.descriptors.sift import compute_gradient_histograms
from hopool.methods.numerics import simd
from hopool.methods.numerics.arrays import Array
from hopool.methods.numerics.jit import compile_kernel, to_kernel_array
from hopool.methods.numerics.normalise import normalise_rows
from hopool.methods.numerics.simd import load, store

# Descriptors (patches, length) and, if normalisation has removed it from them, each patch's contrast (patches,).
type Extraction = tuple[Array, Array | None]


def compute_luminance(rgb: Array) -> Array:
    """Convert (3, ...) to luminance. As a correction to green, it is exact for a grey image stored as RGB."""
    red, green, blue = rgb
    return green + np.float32(0.299) * (red - green) + np.float32(0.114) * (blue - green)


def mix_channels(planes: Array) -> Array:
    """Convert (channels, height, width) to RGB, with evenly spaced hues from red. Three channels are unchanged."""
    if len(planes) == 3:
        return planes
    angles = 2 * np.pi * (np.arange(len(planes)) / len(planes) - np.arange(3)[:, None] / 3)
    weights = np.maximum(np.cos(angles) + 0.5, 1e-3).astype(np.float32)
    return np.tensordot(weights / weights.sum(axis=1, keepdims=True), planes, axes=1)


class GriddedImage:
    """Pixels (height, width) or (height, width, channels) in [0, 1], with the grid of their patches."""

    def __init__(self, pixels: Array, grid: Grid) -> None:
        self.pixels = to_kernel_array(pixels)
        self.grid = grid

    @cached_property
    def grey(self) -> Array:
        """The luminance, or the mean of any other number of channels than three, of shape (height, width)."""
        if self.pixels.ndim == 2:
            return self.pixels
        return compute_luminance(self.planes) if len(self.planes) == 3 else self.planes.mean(axis=0)

    @cached_property
    def planes(self) -> Array:
        """The channels, of shape (channels, height, width)."""
        return to_kernel_array(np.moveaxis(np.atleast_3d(self.pixels), 2, 0))

    @cached_property
    def rgb(self) -> Array:
        """The colour channels, of shape (3, height, width)."""
        return mix_channels(self.planes)

    @property
    def positions(self) -> Array:
        """The patch centres (patches, 2), as fractions of the width and height."""
        return compute_relative_positions(self.grid)


def extract_grey_sift(image: GriddedImage, smoothing: float) -> Extraction:
    """SIFT of the luminance, with 4 x 4 cells."""
    return compute_gradient_histograms([image.grey], image.grid, 4, smoothing)


def extract_opponent_sift(image: GriddedImage, smoothing: float) -> Extraction:
    """SIFT of the two chromatic opponent channels, with 3 x 3 cells, normalised as one vector."""
    red, green, blue = image.rgb
    chroma = [(red - green) * np.float32(2**-0.5), ((red - blue) + (green - blue)) * np.float32(6**-0.5)]
    return compute_gradient_histograms(chroma, image.grid, 3, smoothing)


def extract_colour_statistics(image: GriddedImage, smoothing: float) -> Extraction:
    """Cell statistics of the red, green and blue channels."""
    return compute_cell_statistics(image.rgb, image.grid), None


def extract_tone_statistics(image: GriddedImage, smoothing: float) -> Extraction:
    """Cell statistics of grey / (grey + mean(grey)): the brightness and contrast that SIFT discards, gain-invariant."""
    grey = image.grey
    if grey.min() == grey.max():
        return np.zeros((len(image.grid), 32), np.float32), None
    return compute_cell_statistics((grey / (grey + grey.mean()))[None], image.grid), None


def compute_channel_statistics(image: GriddedImage) -> Array:
    """Cell statistics (patches, 32 * channels) of the square root of every channel, which evens out photon noise."""
    return compute_cell_statistics(np.sqrt(image.planes), image.grid)


def extract_daisy(image: GriddedImage, smoothing: float) -> Extraction:
    """DAISY of the luminance."""
    values = compute_daisy_histograms(image.grey, image.grid, smoothing)
    return normalise_rows(values), values.sum(axis=1)


def compute_dominant_angles(sift: Array) -> Array:
    """Return the peak (n,) of each descriptor's summed orientation histogram, as a fraction of 360 degrees.

    The peak is refined by fitting a parabola to the largest bin and its two neighbours.
    """
    histograms = sift @ np.tile(np.eye(PLANES, dtype=np.float32), (sift.shape[1] // PLANES, 1))
    peak_bins = histograms.argmax(axis=1)
    rows = np.arange(len(sift))
    before, peak, after = (histograms[rows, (peak_bins + shift) % PLANES] for shift in (-1, 0, 1))
    offsets = 0.5 * (after - before) / np.maximum(2 * peak - before - after, 1e-12)
    return ((peak_bins + offsets) / PLANES % 1).astype(np.float32)


def extract_dominant_direction(image: GriddedImage, smoothing: float) -> Extraction:
    """The cosine and sine of each patch's dominant angle, or zeros for a constant patch."""
    sift, contrast = extract_grey_sift(image, smoothing)
    angles = np.float32(2 * np.pi) * compute_dominant_angles(sift)
    return np.stack([np.cos(angles), np.sin(angles)], axis=1) * sift.any(axis=1, keepdims=True), contrast


@dataclass(frozen=True)
class DescriptorKind:
    extract: Callable[[GriddedImage, float], Extraction]
    length: int
    is_histogram: bool = True  # `descriptor.root` applies only to histograms.
    is_signed: bool = False


DESCRIPTORS = {
    "sift": DescriptorKind(extract_grey_sift, 128),
    "opponent": DescriptorKind(extract_opponent_sift, 144),
    "colour": DescriptorKind(extract_colour_statistics, 96, is_histogram=False),
    "tone": DescriptorKind(extract_tone_statistics, 32, is_histogram=False),
    "daisy": DescriptorKind(extract_daisy, 200),
    "angle": DescriptorKind(extract_dominant_direction, 2, is_histogram=False, is_signed=True),
}


@compile_kernel
def apply_root_normalisation(values: Array, norms: Array) -> None:
    """RootSIFT, in place: replace each row by norms[row] * sqrt(row / sum(row))."""
    for row in range(len(values)):
        sums = simd.full(values, 0, PLANES)
        for start in range(0, values.shape[1], PLANES):
            sums += load(values, (row, start), PLANES)
        row_sum = simd.reduce_sum(sums)
        factor = norms[row] * norms[row] / row_sum if row_sum > 0 else row_sum
        for start in range(0, values.shape[1], PLANES):
            store(values, (row, start), simd.sqrt(load(values, (row, start), PLANES) * factor))


def compute_descriptors(
    image: GriddedImage, name: str, smoothing: float, root: bool, floor: float, weight: float = 1.0
) -> Array:
    """Return the descriptors (patches, length) of kind `name`, multiplied by sqrt(weight).

    A patch whose contrast is below `floor` times the image's mean contrast is attenuated in proportion. The threshold
    is relative, so the result does not depend on the image's gain.
    """
    kind = DESCRIPTORS[name]
    values, contrast = kind.extract(image, smoothing)
    norms = np.full(len(values), np.sqrt(weight), np.float32)
    if floor and contrast is not None and contrast.any():
        norms *= np.minimum(contrast / np.float32(floor * contrast.mean(dtype=np.float64)), 1)
    if root and kind.is_histogram:
        apply_root_normalisation(values, norms)
    elif (norms != 1).any():
        values *= norms[:, None]
    return values
