"""TIFF files: selection of the full-resolution page, and decoding at any bit depth."""

__lazy_modules__ = ["tifffile"]

import io
import struct
from typing import Any

import numpy as np
import tifffile
from PIL import Image

from hopool.data.sources.formats.common import (
    ORIENTATION_TAG,
    Pixels,
    UnreadableImageError,
    apply_orientation,
    check_pixel_count,
    convert_cmyk_to_rgb,
    select_page,
    split_channels,
)
from hopool.job.settings import ImageSettings
from hopool.methods.numerics.arrays import Array

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
CR2_SIGNATURE = b"CR\x02"  # at offset 8
MAX_WHOLE_PAGE_PIXELS = 16_000_000  # A page of strips up to this size is decoded at once.
GDAL_NODATA_TAG = 42113
# Values of the tags PhotometricInterpretation, Compression and ExtraSamples.
MIN_IS_WHITE, MIN_IS_BLACK, RGB, CMYK, YCBCR, COLOUR_FILTER_ARRAY, LINEAR_RAW = 0, 1, 2, 5, 6, 32803, 34892
JPEG_COMPRESSION = 7
PREMULTIPLIED_ALPHA, STRAIGHT_ALPHA = 1, 2


class RegionReadRequiredError(UnreadableImageError):
    """The file must be read through `rasters.open_levels`. Raising this saves parsing every other TIFF file twice."""


def decode_tiff(content: bytes, settings: ImageSettings) -> Pixels | Image.Image:
    """Return the selected page's upright pixels, or an unloaded Pillow image if it needs colour conversion.

    Pixels of more than 8 bits that equal the GDAL_NODATA tag are masked (`numpy.ma`).
    """
    with tifffile.TiffFile(io.BytesIO(content)) as tiff:
        if is_read_by_region(tiff, settings):
            raise RegionReadRequiredError("the file is a slide or has channels, and is read by region")
        pages = _list_full_resolution_pages(tiff)
        is_raw = any(page.photometric in (COLOUR_FILTER_ARRAY, LINEAR_RAW) for page in pages)
        if is_raw or content[8:11] == CR2_SIGNATURE or (tiff.is_dng and pages[0].is_reduced):
            raise UnreadableImageError("the file holds camera raw data: convert it to TIFF, PNG or JPEG")
        stacks = _find_stacks(tiff)
        frame_counts = [stacks.get(page.offset, page.imagedepth) for page in pages]
        frame = select_page(sum(frame_counts), settings)
        page_index = int(np.searchsorted(np.cumsum(frame_counts), frame, side="right"))
        page = pages[page_index]
        frame -= sum(frame_counts[:page_index])

        rows_decoded = page.imagelength * page.imagedepth * max(1, page.samplesperpixel // 4)
        check_pixel_count(page.imagewidth, rows_decoded, settings)
        if not _can_decode_directly(page):
            if frame:
                raise UnreadableImageError(f"image.page = {settings.page}, but only frame 0 of this stack is readable")
            return _open_with_pillow(content, tiff, page)
        if page.offset in stacks:
            offset = page.dataoffsets[0] + frame * page.nbytes
            samples = np.frombuffer(content, tiff.byteorder + page.dtype.char, page.size, offset).astype(page.dtype)
            samples = samples.reshape(page.shaped)[:, 0]
        else:
            samples = page.asarray(maxworkers=1).reshape(page.shaped)[:, frame]
        # The samples are (planes, height, width, interleaved bands), and one of the two band axes has length 1.
        pixels = samples[0] if len(samples) == 1 else np.moveaxis(samples[..., 0], 0, 2)
        return convert_samples(apply_orientation(pixels, page.tags.valueof(ORIENTATION_TAG)), page, settings)


def is_read_by_region(tiff: Any, settings: ImageSettings) -> bool:
    """Return whether the file's one image has channel pages, is a slide, or needs its tiles or levels."""
    first = tiff.pages.first
    has_many_strips = first.imagelength * first.imagewidth > MAX_WHOLE_PAGE_PIXELS and len(first.dataoffsets) >= 64
    is_required = settings.pyramid_level or (settings.tile_size and has_many_strips)
    if not (is_required or first.is_tiled or tiff.is_ome or tiff.is_imagej or tiff.is_shaped):
        return False
    series, page = tiff.series[0], tiff.series[0].keyframe
    is_jpeg = page.photometric == YCBCR and page.compression == JPEG_COMPRESSION
    is_upright = page.tags.valueof(ORIENTATION_TAG) in (None, 1)
    if not (is_jpeg or _can_decode_directly(page)) or not is_upright or tiff.is_dng:
        return False
    if tiff.is_svs:  # Its other series are a thumbnail and photographs of the slide's label.
        return True
    if sum(not other.keyframe.is_reduced and not other.keyframe.is_mask for other in tiff.series) > 1:
        return False
    is_large = settings.tile_size or page.imagelength * page.imagewidth > settings.max_pixels
    has_unmarked_levels = any(not level.keyframe.is_reduced for level in series.levels[1:])
    has_channel_pages = "C" in series.axes and series.size > page.size
    return bool(
        is_required
        or (page.is_tiled and is_large)
        or (settings.page is None and (has_channel_pages or (page.is_tiled and has_unmarked_levels)))
    )


def _list_full_resolution_pages(tiff: Any) -> list[Any]:
    """Return the largest image of each IFD and its SubIFDs, omitting previews and masks if there are other images."""
    pages = []
    for frame in tiff.pages:
        page = frame.aspage()
        versions = [page, *(child.aspage() for child in page.pages or ())]
        pages.append(
            max(versions, key=lambda version: (_is_primary(version), version.imagewidth * version.imagelength))
        )
    return [page for page in pages if _is_primary(page)] or pages


def _is_primary(page: Any) -> bool:
    return not (page.is_reduced or page.is_mask)


def _find_stacks(tiff: Any) -> dict[int, int]:
    """Return the frame count, by IFD offset, of each stack that is stored contiguously behind a single IFD."""
    if not (tiff.is_imagej or tiff.is_shaped or tiff.is_stk):
        return {}
    return {
        series.keyframe.offset: series.size // series.keyframe.size for series in tiff.series if series.is_truncated
    }


def _can_decode_directly(page: Any) -> bool:
    """Pillow converts palettes and other colour spaces, but only to 8 bits."""
    if page.photometric in (MIN_IS_WHITE, MIN_IS_BLACK, RGB):
        return page.bitspersample not in (1, 2, 4)
    if page.photometric == CMYK:
        return page.dtype == np.uint16
    return page.photometric == YCBCR and page.compression == JPEG_COMPRESSION and page.bitspersample > 8


def _open_with_pillow(content: bytes, tiff: Any, page: Any) -> Image.Image:
    """Pillow cannot seek to a SubIFD, so the header's pointer to the first IFD is redirected to `page`."""
    stream = io.BytesIO(content)
    if page.offset != tiff.pages.first.offset:
        stream.seek(8 if tiff.is_bigtiff else 4)
        stream.write(struct.pack(tiff.tiff.offsetformat, page.offset))
        stream.seek(0)
    return Image.open(stream, formats=["TIFF"])


def _mask_no_data(pixels: Array, page: Any) -> Array:
    text = page.tags.valueof(GDAL_NODATA_TAG)
    if text is None or pixels.dtype == np.uint8:
        return pixels
    try:
        no_data_value = float(text.replace(",", "."))
    except ValueError:  # Some writers store "None" or an empty string.
        return pixels
    with np.errstate(over="ignore"):
        return np.ma.masked_array(pixels, pixels == no_data_value)


def convert_samples(pixels: Array, page: Any, settings: ImageSettings) -> Pixels:
    """Convert (height, width, bands) to grey or RGB with straight alpha, or channels, unless `image.bands` is set."""
    pixels = _mask_no_data(pixels, page)
    if page.photometric == CMYK:
        return convert_cmyk_to_rgb(pixels)
    if page.photometric == MIN_IS_WHITE:
        pixels = pixels.dtype.type(2**page.bitspersample - 1) - pixels if pixels.dtype.kind == "u" else -pixels
    if page.samplesperpixel == 1:
        return pixels[..., 0]
    if settings.bands is not None:
        return pixels
    has_alpha = page.extrasamples in ((PREMULTIPLIED_ALPHA,), (STRAIGHT_ALPHA,))
    if page.samplesperpixel - has_alpha not in (1, 3):
        return split_channels(pixels)
    if page.extrasamples == (PREMULTIPLIED_ALPHA,) and pixels.dtype.kind == "u":
        # Compositing premultiplied colours over white is one addition.
        colours, alpha = pixels[..., :-1], pixels[..., -1:]
        return np.minimum(colours, alpha) + (np.iinfo(pixels.dtype).max - alpha)
    return pixels
