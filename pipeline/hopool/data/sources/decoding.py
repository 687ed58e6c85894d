"""Decode a file's bytes to upright pixels. The format is detected from the content, never from the file name."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import ceil

import numpy as np
from PIL import Image

from hopool.data.sources.formats.common import (
    ORIENTATION_TAG,
    Pixels,
    UnreadableImageError,
    apply_orientation,
    check_pixel_count,
    select_page,
)
from hopool.data.sources.formats.deep import DEEP_DECODERS
from hopool.data.sources.formats.tiff import TIFF_SIGNATURES, decode_tiff
from hopool.data.sources.preprocessing import PreprocessedImage, compute_resize_scale, preprocess_image
from hopool.errors import RunError
from hopool.job.settings import ImageSettings
from hopool.methods.numerics.arrays import Array

type Box = Sequence[int]  # left, top, right, bottom, in pixels of the upright image; right and bottom are exclusive
FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "GIF", "WEBP", "PPM", "JPEG2000", "AVIF")


def decode_image(content: bytes, settings: ImageSettings, colour: bool, box: Box | None = None) -> Array:
    """Return float32 pixels in [0, 1]: (height, width, 3) for a colour image with `colour`, else (height, width)."""
    return decode_and_preprocess(content, settings, colour, box).pixels


def preprocess_pixels(pixels: Pixels, settings: ImageSettings, colour: bool) -> Array:
    """Return what `decode_image` would, given the result of `decode_raw_pixels`."""
    return preprocess_image(pixels, settings, colour).pixels


def decode_and_preprocess(
    content: bytes, settings: ImageSettings, colour: bool, box: Box | None = None
) -> PreprocessedImage:
    """Return the result of `decode_image` together with statistics of the original image."""
    pixels, shrink_factor = decode_raw_pixels(content, settings, box)
    image = preprocess_image(pixels, settings, colour, [edge / shrink_factor for edge in box] if box else None)
    return image._replace(shrink_factor=shrink_factor * image.shrink_factor)


def decode_raw_pixels(content: bytes, settings: ImageSettings, box: Box | None = None) -> tuple[Pixels, float]:
    """Return upright pixels in the file's own type, and the factor by which the decoder has already shrunk them."""
    if not content:
        raise UnreadableImageError("the file is empty")
    with translate_decoder_errors(settings):
        decoded = _open_page(content, settings)
        if not isinstance(decoded, Image.Image):
            return decoded, 1.0
        with decoded:
            return _load_pixels(content, decoded, settings, box)


@contextmanager
def translate_decoder_errors(settings: ImageSettings) -> Iterator[None]:
    """Raise `UnreadableImageError` for any error in the block that the image caused."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (UnreadableImageError, MemoryError, RunError):
        raise
    except Image.UnidentifiedImageError:
        raise UnreadableImageError(f"the file is not an image in a known format ({', '.join(FORMATS)})") from None
    except Image.DecompressionBombError:
        message = f"the image has more pixels than image.max_pixels = {settings.max_pixels:,}"
        raise UnreadableImageError(message) from None
    except Exception as error:  # Decoders raise arbitrary exception types on corrupt files.
        raise UnreadableImageError(f"the file is corrupt: {str(error) or type(error).__name__}") from None


def _open_page(content: bytes, settings: ImageSettings) -> Pixels | Image.Image:
    """Return the page that `image.page` selects, as upright pixels or as an unloaded Pillow image."""
    if content.startswith(TIFF_SIGNATURES):
        return decode_tiff(content, settings)
    image = Image.open(io.BytesIO(content), formats=FORMATS)
    if image.format != "MPO":  # A camera's MPO file is one photograph followed by previews.
        image.seek(select_page(getattr(image, "n_frames", 1), settings))
    return image


def _load_pixels(content: bytes, image: Image.Image, settings: ImageSettings, box: Box | None) -> tuple[Array, float]:
    check_pixel_count(*image.size, settings)
    shrink_factor = _request_reduced_decoding(image, settings, box)
    decode_deep = DEEP_DECODERS.get(image.format or "")
    pixels = decode_deep(content, image) if decode_deep else None
    if pixels is None:
        pixels = convert_pillow_image(image)
    # Pillow applies and removes a TIFF's orientation tag while loading, so the tag is read afterwards.
    return apply_orientation(pixels, image.getexif().get(ORIENTATION_TAG)), shrink_factor


def _request_reduced_decoding(image: Image.Image, settings: ImageSettings, box: Box | None) -> float:
    """Let a JPEG be decoded at 1/2, 1/4 or 1/8 of its size where that suffices. Return the shrink factor."""
    full_width, full_height = image.size
    height, width = (box[3] - box[1], box[2] - box[0]) if box else (full_height, full_width)
    scale = compute_resize_scale(height, width, settings)
    draft = image.draft(None, (ceil(full_width * scale), ceil(full_height * scale))) if scale <= 0.5 else None
    return full_width / draft[1][2] if draft else 1.0


def convert_pillow_image(image: Image.Image) -> Array:
    """Return grey, RGB or RGBA pixels. Integer and float modes keep their type."""
    if image.mode.startswith(("I", "F")) or (image.mode in ("L", "RGB") and not image.has_transparency_data):
        return np.asarray(image)
    return np.asarray(image.convert("RGBA" if image.has_transparency_data else "RGB"))
