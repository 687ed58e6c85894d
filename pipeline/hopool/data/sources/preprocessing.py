"""Convert decoded pixels of any type to the input of descriptors: cropped, scaled to [0, 1] and resized."""

from collections.abc import Sequence
from math import ceil, sqrt
from typing import NamedTuple

import numpy as np
from PIL import Image

from hopool.data.sources.formats.common import Pixels, UnreadableImageError, split_channels
from hopool.job.settings import ImageSettings
from hopool.methods.descriptors.registry import compute_luminance, mix_channels
from hopool.methods.intensity.ranges import ValueRange, is_uint16, select_image_range
from hopool.methods.intensity.repair import ValueStatistics, repair_pixels
from hopool.methods.numerics.arrays import Array, split_range

MAX_OUTPUT_PIXELS = 16_000_000
STRIP_PIXELS = 2_000_000


class Channels(NamedTuple):
    names: tuple[str, ...]
    pixels: Array  # float32 in [0, 1], (height, width, channels)
    value_statistics: tuple[ValueStatistics, ...]


class PreprocessedImage(NamedTuple):
    pixels: Array  # float32 in [0, 1], (height, width) or (height, width, 3)
    value_statistics: ValueStatistics | None  # of the original values; None for an 8-bit image
    shrink_factor: float  # the original size divided by the size of `pixels`
    channels: Channels | None = None  # of a multi-channel image, whose `pixels` are their mean or a false-colour mix


def compute_resize_scale(height: float, width: float, settings: ImageSettings) -> float:
    """Return the scale that satisfies `max_side`, `max_area` and, where they allow it, `min_side`."""
    longer_side = max(height, width, 1)
    scale = max(1.0, settings.min_side / longer_side)
    if settings.max_side:
        scale = min(scale, settings.max_side / longer_side)
    if settings.max_area:
        scale = min(scale, sqrt(settings.max_area / max(height * width, 1)))
    return scale


def preprocess_image(
    pixels: Pixels, settings: ImageSettings, colour: bool, box: Sequence[float] | None = None
) -> PreprocessedImage:
    """Preprocess `pixels` (height, width) or (height, width, bands), from a file or from a user's array.

    The result has three channels only for a colour image with `colour`. Transparency is composited over white.
    """
    if not isinstance(pixels, dict):
        pixels = _select_bands(pixels, settings)
    if isinstance(pixels, dict):
        return _preprocess_channels(pixels, settings, colour, box)
    pixels = _crop_to_box(pixels, box)
    scale, height, width = _plan_resize(pixels, settings)

    alpha = None
    if pixels.shape[2] in (2, 4):
        pixels, alpha = pixels[..., :-1], np.ma.filled(pixels[..., -1:], 0)
    if pixels.dtype == bool:
        pixels = pixels * np.uint8(255)
    if pixels.dtype == np.uint8:  # No 8-bit value is extreme enough to compress the others.
        pixels, statistics = np.ma.getdata(pixels), None
    else:
        pixels, statistics = repair_pixels(pixels)
    value_range = select_image_range(statistics, settings.value_range, settings.clip)
    opaque_value = _infer_opaque_value(alpha)

    # A large image is converted and resized horizontally in strips, so that it is never held as floats.
    spans = split_range(0, len(pixels), ceil(STRIP_PIXELS / pixels.shape[1]))
    strips = []
    for rows in spans:
        planes = _scale_to_unit_range(pixels[rows], value_range)
        if alpha is not None:
            opacity = _scale_to_unit_range(np.nan_to_num(alpha[rows]), (0, opaque_value))
            planes = planes * opacity + (1 - opacity)
        if len(planes) == 3 and not colour:
            planes = compute_luminance(planes)[None]
        strips.append(planes if len(spans) == 1 else _resize_planes(planes, planes.shape[1], width))
    planes = _resize_planes(strips[0] if len(spans) == 1 else np.hstack(strips), height, width)
    return PreprocessedImage(planes[0] if len(planes) == 1 else np.moveaxis(planes, 0, 2), statistics, 1 / scale)


def _plan_resize(pixels: Array, settings: ImageSettings) -> tuple[float, int, int]:
    """Return the scale, and the resulting height and width."""
    scale = compute_resize_scale(pixels.shape[0], pixels.shape[1], settings)
    height, width = (max(1, round(side * scale)) for side in pixels.shape[:2])
    if height * width > MAX_OUTPUT_PIXELS:
        raise UnreadableImageError(f"{width} x {height} is over {MAX_OUTPUT_PIXELS:,} pixels: set image.max_side")
    return scale, height, width


def _preprocess_channels(
    channels: dict[str, Array], settings: ImageSettings, colour: bool, box: Sequence[float] | None
) -> PreprocessedImage:
    """Scale each channel to its range in `settings`, or else to its own extremes."""
    names = settings.channels or tuple(channels)
    if set(names) != channels.keys():
        raise UnreadableImageError(f"it has the channels {', '.join(channels)}; expected {', '.join(names)}")
    planes, all_statistics = [], []
    for index, name in enumerate(names):
        plane = _crop_to_box(channels[name], box)[..., None]
        scale, height, width = _plan_resize(plane, settings)
        plane, statistics = repair_pixels(plane * np.uint8(255) if plane.dtype == bool else plane)
        own_range = statistics.minimum, max(statistics.maximum, np.nextafter(statistics.minimum, np.inf))
        black, white = settings.channel_ranges[index] if settings.channel_ranges else own_range
        planes.append(_resize_planes(_scale_to_unit_range(plane, (black, white)), height, width)[0])
        all_statistics.append(statistics)
    stack = np.stack(planes)
    pixels = np.moveaxis(mix_channels(stack), 0, 2) if colour else stack.mean(axis=0)
    return PreprocessedImage(pixels, None, 1 / scale, Channels(names, np.moveaxis(stack, 0, 2), (*all_statistics,)))


def _select_bands(pixels: Array, settings: ImageSettings) -> Pixels:
    """Return (height, width, 1 to 4 bands), or channels."""
    if pixels.ndim not in (2, 3) or pixels.dtype.kind not in "buif" or pixels.size == 0:
        raise UnreadableImageError(
            "an image must be numbers of shape (height, width) or (height, width, bands); "
            f"got {pixels.dtype} of shape {pixels.shape}"
        )
    pixels = pixels.reshape(*pixels.shape[:2], -1)
    band_count = pixels.shape[2]
    if settings.bands is None:
        if band_count == len(settings.channels or ()):  # An array's bands are in the order of `image.channels`.
            return dict(zip(settings.channels or (), split_channels(pixels).values(), strict=True))
        return split_channels(pixels) if band_count > 4 else pixels
    if max(settings.bands) >= band_count:
        raise UnreadableImageError(f"image.bands = {list(settings.bands)}, but the bands are 0 to {band_count - 1}")
    return pixels[..., list(settings.bands)]


def _crop_to_box(pixels: Array, box: Sequence[float] | None) -> Array:
    if not box:
        return pixels
    left, top, right, bottom = (max(0, round(edge)) for edge in box)
    cropped = pixels[top:bottom, left:right]
    if cropped.size == 0:
        raise UnreadableImageError("its box lies outside the image")
    return cropped


def _infer_opaque_value(alpha: Array | None) -> float:
    """Alpha does not share the range of the colours."""
    if alpha is None:
        return 1
    if alpha.dtype == np.uint8:
        return 255
    maximum = float(alpha.max(where=np.isfinite(alpha), initial=0))
    if is_uint16(alpha.dtype):  # A 10-, 12- or 14-bit image may have alpha of its own depth.
        return maximum if maximum in (1023, 4095, 16383) else 65535
    return 1 if maximum <= 1 else max(255, maximum)


def _scale_to_unit_range(pixels: Array, value_range: ValueRange) -> Array:
    """Convert (height, width, bands) to float32 planes (bands, height, width), clipped to [0, 1]."""
    black, white = value_range
    planes = np.moveaxis(pixels, 2, 0)
    if black == 0 and pixels.dtype.kind == "u" and pixels.itemsize <= 2:
        planes = np.divide(planes, np.float32(white), dtype=np.float32, order="C")
        return planes if white >= np.iinfo(pixels.dtype).max else np.minimum(planes, 1, out=planes)
    planes = (planes.astype(np.float64) - black) / (white - black)
    return planes.clip(0, 1, out=planes).astype(np.float32, order="C")


def _resize_planes(planes: Array, height: int, width: int) -> Array:
    if planes.shape[1:] == (height, width):
        return planes
    return np.array([Image.fromarray(plane).resize((width, height), Image.Resampling.BILINEAR) for plane in planes])
