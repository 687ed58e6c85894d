"""Decoders for samples of more than 8 bits, which Pillow would truncate.

Each takes the file's bytes and the Pillow image, whose header has been checked, and returns None for an 8-bit file.
"""

__lazy_modules__ = ["imagecodecs"]

import re
from collections.abc import Callable
from typing import Any

import imagecodecs
import numpy as np

from hopool.data.sources.formats.common import convert_cmyk_to_rgb
from hopool.methods.numerics.arrays import Array


def _scale_to_uint16(pixels: Array, max_value: int) -> Array:
    """Map the declared range [0, max_value] to [0, 65535]. Distinct values stay distinct."""
    if max_value == 65535:
        return pixels.astype(np.uint16, copy=False)
    table = np.rint(np.linspace(0, 65535, max_value + 1)).astype(np.uint16)
    return table[np.minimum(pixels, max_value)]


def _decode_png(content: bytes, image: Any) -> Array | None:
    if content[24] != 16:  # the bit depth in the IHDR chunk
        return None
    return imagecodecs.apng_decode(content, index=image.tell()) if image.tell() else imagecodecs.png_decode(content)


def _decode_jpeg2000(content: bytes, image: Any) -> Array | None:
    # The first component's Ssiz field holds its bit depth minus one, below a sign bit.
    bit_depth = (content[content.index(b"\xff\x4f\xff\x51") + 42] & 0x7F) + 1
    if bit_depth <= 8:
        return None
    pixels = imagecodecs.jpeg2k_decode(content, planar=False)
    if pixels.dtype != np.uint16:
        return pixels
    pixels = _scale_to_uint16(pixels, 2**bit_depth - 1)
    return convert_cmyk_to_rgb(pixels) if image.mode == "CMYK" else pixels


def _decode_avif(content: bytes, image: Any) -> Array | None:
    # The third byte of each av1C box has the flags high_bitdepth (0x40) and twelve_bit (0x20).
    flags = [match[0] for match in re.findall(rb"av1C\x81.(.)", content, re.DOTALL)]
    if not any(flag & 0x40 for flag in flags):
        return None
    pixels = imagecodecs.avif_decode(content, index=image.tell())
    if pixels.dtype == np.uint8:  # Only an auxiliary image was deep.
        return None
    return _scale_to_uint16(pixels, 4095 if any(flag & 0x20 for flag in flags) else 1023)


def _decode_ppm(content: bytes, image: Any) -> Array | None:
    if image.mode not in ("I", "RGB"):
        return None
    codec_name, _, offset, arguments = image.tile[0]
    mode_max_value = 65535 if image.mode == "I" else 255
    max_value = mode_max_value if codec_name == "raw" else arguments[-1]
    if max_value <= 255:
        return None
    shape = (image.height, image.width, 3) if image.mode == "RGB" else (image.height, image.width)
    count = int(np.prod(shape))
    if codec_name == "ppm_plain":
        samples = np.array(re.sub(rb"#.*", b"", content[offset:]).split()[:count]).astype(np.uint16)
    else:
        samples = np.frombuffer(content, ">u2", count, offset)
    return _scale_to_uint16(samples.reshape(shape), max_value)


# By Pillow's format name.
DEEP_DECODERS: dict[str, Callable[[bytes, Any], Array | None]] = {
    "PNG": _decode_png,
    "JPEG2000": _decode_jpeg2000,
    "AVIF": _decode_avif,
    "PPM": _decode_ppm,
}
