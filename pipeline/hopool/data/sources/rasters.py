"""One interface to the regions of any image: tiled TIFF, SVS, OME-TIFF, OME-Zarr, channel files or decoded pixels."""

__lazy_modules__ = ["tifffile", "zarr"]

import io
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

import numpy as np
import tifffile
import zarr

from hopool.data.sources.base import MAX_IMAGE_BYTES, build_oversize_error
from hopool.data.sources.decoding import Box, decode_raw_pixels, translate_decoder_errors
from hopool.data.sources.formats.common import (
    Pixels,
    UnreadableImageError,
    check_pixel_count,
    select_page,
    split_channels,
)
from hopool.data.sources.formats.tiff import (
    MAX_WHOLE_PAGE_PIXELS,
    TIFF_SIGNATURES,
    RegionReadRequiredError,
    convert_samples,
    is_read_by_region,
)
from hopool.data.sources.large_files import LargeFile
from hopool.data.sources.preprocessing import compute_resize_scale
from hopool.data.sources.samples import ChannelFiles
from hopool.job.settings import ImageSettings
from hopool.methods.numerics.arrays import Array

MAX_RASTER_PIXELS = 10**11
MAX_UNSAMPLED_PIXELS = 16_000_000
OVERSAMPLING = 4  # A larger overview is subsampled to this multiple of its final size before it is resized.


@dataclass(frozen=True)
class Level:
    """One resolution of an image."""

    height: int
    width: int
    read_pixels: Callable[[slice, slice], Pixels]  # rows and columns
    is_lazy: bool = True  # If false, it has been decoded.


@contextmanager
def open_levels(content: Any, settings: ImageSettings) -> Iterator[list[Level]]:
    """Yield the levels of an image from `image.pyramid_level` to the smallest. An ordinary image has one."""
    with ExitStack() as stack, translate_decoder_errors(settings):
        levels = _open_content(content, settings, stack)
        if settings.pyramid_level >= len(levels):
            raise UnreadableImageError(
                f"image.pyramid_level = {settings.pyramid_level}, but the levels are 0 to {len(levels) - 1}"
            )
        if levels[0].height * levels[0].width > MAX_RASTER_PIXELS:
            raise UnreadableImageError(f"{levels[0].width} x {levels[0].height} is over {MAX_RASTER_PIXELS:,} pixels")
        open_files = stack.pop_all()
    with open_files:
        yield levels[settings.pyramid_level :]


def clip_box(level: Level, box: Box | None) -> Box:
    """Return the part of `box` that lies in `level`. None means all of it."""
    left, top, right, bottom = np.clip(box or (0, 0, level.width, level.height), 0, (level.width, level.height) * 2)
    if left >= right or top >= bottom:
        raise UnreadableImageError("its box lies outside the image")
    return int(left), int(top), int(right), int(bottom)


def read_overview(levels: list[Level], settings: ImageSettings, box: Box | None) -> tuple[Pixels, float]:
    """Return `box` from the smallest level that resizing needs, and the factor by which that has shrunk it."""
    left, top, right, bottom = edges = clip_box(levels[0], box)
    scale = min(1, compute_resize_scale(bottom - top, right - left, settings))
    level = [level for level in levels if level.width >= scale * levels[0].width][-1]
    factor = levels[0].width / level.width
    is_too_large = (right - left) * (bottom - top) / factor**2 > min(settings.max_pixels, MAX_UNSAMPLED_PIXELS)
    step = max(1, int(1 / (scale * factor * OVERSAMPLING))) if is_too_large and level.is_lazy else 1
    left, top, right, bottom = (round(edge / factor) for edge in edges)
    check_pixel_count((right - left) // step, (bottom - top) // step, settings)
    return level.read_pixels(slice(top, bottom, step), slice(left, right, step)), factor * step


def crop_pixels(pixels: Pixels, rows: slice, columns: slice) -> Pixels:
    if isinstance(pixels, dict):
        return {name: plane[rows, columns] for name, plane in pixels.items()}
    return pixels[rows, columns]


def _open_content(content: Any, settings: ImageSettings, stack: ExitStack) -> list[Level]:
    if isinstance(content, Exception):
        raise content
    if isinstance(content, ChannelFiles):
        return _open_channel_files(content, settings, stack)
    if isinstance(content, LargeFile) and content.is_zarr:
        return _open_zarr(content.open_group(), settings)
    if isinstance(content, LargeFile):
        file = stack.enter_context(content.open_file())
        is_tiff = file.read(4) in TIFF_SIGNATURES
        if is_tiff and is_read_by_region(tiff := tifffile.TiffFile(file, offset=0), settings):
            return _open_tiff(tiff, settings)
        if file.seek(0, io.SEEK_END) > MAX_IMAGE_BYTES:
            raise build_oversize_error()
        content = content.location.read_bytes() or b""
    if isinstance(content, bytes):
        try:
            content = decode_raw_pixels(content, settings.model_copy(update={"max_side": 0, "max_area": None}))[0]
        except RegionReadRequiredError:
            return _open_tiff(tifffile.TiffFile(io.BytesIO(content)), settings)
    height, width = (next(iter(content.values())) if isinstance(content, dict) else content).shape[:2]
    return [Level(height, width, partial(crop_pixels, content), is_lazy=False)]


def _open_tiff(tiff: Any, settings: ImageSettings) -> list[Level]:
    return [_open_tiff_level(level, settings) for level in tiff.series[0].levels]


def _open_tiff_level(series: Any, settings: ImageSettings) -> Level:
    page = series.keyframe
    is_whole = not page.is_tiled and page.imagelength * page.imagewidth <= MAX_WHOLE_PAGE_PIXELS
    store = series.aszarr(level=0, chunkmode="page" if is_whole else None, maxworkers=1, read_only=True)
    array = zarr.open_array(store, mode="r")
    # In a TIFF file, `image.page` counts the pages of channels too.
    axes = series.axes.replace("C", "C" if settings.page is None and series.size > page.size else "Q")
    if "S" not in axes and page.samplesperpixel > 1:  # The file names its samples as channels.
        axes = series.axes.replace("C", "S")
    return _open_array(array, axes, settings, partial(convert_samples, page=page, settings=settings))


def _open_zarr(group: Any, settings: ImageSettings) -> list[Level]:
    multiscale = group.attrs.get("ome", group.attrs)["multiscales"][0]
    names = [axis["name"] if isinstance(axis, dict) else axis for axis in multiscale.get("axes", "tczyx")]
    axes = "".join(name.upper() if name.lower() in ("c", "y", "x") else "Q" for name in names)
    return [_open_array(group[level["path"]], axes, settings, np.asarray) for level in multiscale["datasets"]]


def _open_array(array: Any, axes: str, settings: ImageSettings, convert: Callable[[Array], Pixels]) -> Level:
    """`axes` names each dimension. Y, X, C (channels) and S (samples) are read; `image.page` sets the rest."""
    sizes = [1 if axis in "YXCS" else size for axis, size in zip(axes, array.shape, strict=True)]
    page_index = np.unravel_index(select_page(prod(sizes), settings), sizes)
    kept_axes = [axis for axis in axes if axis in "YXCS"]
    has_channels = "C" in axes and array.shape[axes.index("C")] > 1
    check_pixel_count(array.chunks[axes.index("X")], array.chunks[axes.index("Y")], settings)

    def read_pixels(rows: slice, columns: slice) -> Pixels:
        slices = {"Y": rows, "X": columns, "C": slice(None), "S": slice(None)}
        with translate_decoder_errors(settings):
            pixels = array[tuple(slices.get(axis, int(index)) for axis, index in zip(axes, page_index, strict=True))]
        pixels = np.moveaxis(pixels, [kept_axes.index("Y"), kept_axes.index("X")], [0, 1])
        pixels = pixels.reshape(*pixels.shape[:2], -1)
        if not has_channels:
            return convert(pixels)
        is_rgb = pixels.shape[2] == 3 and pixels.dtype == np.uint8
        return pixels if is_rgb or settings.bands else split_channels(pixels)

    return Level(array.shape[axes.index("Y")], array.shape[axes.index("X")], read_pixels)


def _open_channel_files(files: ChannelFiles, settings: ImageSettings, stack: ExitStack) -> list[Level]:
    channels: dict[str, list[Level]] = {}
    for name, content in files:
        if name in channels:
            raise UnreadableImageError(f"several files are its channel {name}: check data.path_pattern")
        try:
            channels[name] = _open_content(content, settings, stack)
        except UnreadableImageError as error:
            raise UnreadableImageError(f"channel {name}: {error}") from None
    sizes = {name: f"{levels[0].width} x {levels[0].height}" for name, levels in channels.items()}
    if len(set(sizes.values())) > 1:
        raise UnreadableImageError(f"its channels differ in size: {sizes}")

    def read_pixels(levels: tuple[Level, ...], rows: slice, columns: slice) -> Pixels:
        return {
            name: _convert_to_plane(name, level.read_pixels(rows, columns))
            for name, level in zip(channels, levels, strict=True)
        }

    pyramid = zip(*channels.values(), strict=False)
    return [Level(levels[0].height, levels[0].width, partial(read_pixels, levels)) for levels in pyramid]


def _convert_to_plane(name: str, pixels: Pixels) -> Array:
    """Acquisition software often exports a channel as an RGB file in false colour."""
    if isinstance(pixels, dict):
        raise UnreadableImageError(f"the file of channel {name} has {len(pixels)} channels: set image.bands")
    pixels = pixels.reshape(*pixels.shape[:2], -1)
    return pixels[..., :3].max(axis=2) if pixels.shape[2] >= 3 else pixels[..., 0]
