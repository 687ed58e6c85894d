"""Checks and conversions that all decoders share."""

from typing import Any

import numpy as np

from hopool.job.settings import ImageSettings
from hopool.methods.numerics.arrays import Array

type Pixels = Array | dict[str, Array]  # grey or RGB with any alpha, or a plane (height, width) for each channel name

ORIENTATION_TAG = 0x0112  # in EXIF and TIFF


class UnreadableImageError(ValueError):
    """One image cannot be used. The message is the reason, and other images are unaffected."""


def check_pixel_count(width: int, height: int, settings: ImageSettings) -> None:
    if width * height > settings.max_pixels:
        raise UnreadableImageError(f"{width} x {height} is more pixels than image.max_pixels = {settings.max_pixels:,}")


def select_page(page_count: int, settings: ImageSettings) -> int:
    """Return the index of the page or frame to read. A file with several requires `image.page`."""
    if settings.page is None and page_count > 1:
        raise UnreadableImageError(f"the file has {page_count} pages or frames: select one with image.page, from 0")
    if (settings.page or 0) >= page_count:
        raise UnreadableImageError(f"image.page = {settings.page}, but the file's pages are 0 to {page_count - 1}")
    return settings.page or 0


def split_channels(pixels: Array) -> dict[str, Array]:
    """Return the bands of `pixels` (height, width, bands) as channels that are named by their index."""
    return {str(index): pixels[..., index] for index in range(pixels.shape[2])}


def apply_orientation(pixels: Array, orientation: Any) -> Array:
    """Return an upright view of `pixels`, given the value of ORIENTATION_TAG. An invalid value is ignored."""
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    return pixels


def convert_cmyk_to_rgb(cmyk: Array) -> Array:
    """Convert uint16 (height, width, 4) to uint16 (height, width, 3), with the formula that Pillow uses for 8 bits."""
    inverted = (65535 - cmyk).astype(np.uint32)
    return (inverted[..., :3] * inverted[..., 3:4] // 65535).astype(np.uint16)
