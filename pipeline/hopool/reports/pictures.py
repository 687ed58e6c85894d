"""Thumbnails and heat maps, as data URLs."""

import base64
import io

import numpy as np
from PIL import Image

from hopool.methods.numerics.arrays import Array

THUMBNAIL_SIDE = 200
HIGHLIGHT_COLOUR = np.array([1.0, 0.72, 0.1], np.float32)


def make_data_url(content: bytes, image_format: str) -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"


def _rescale_to_unit_range(values: Array) -> Array:
    return (values - values.min()) / (np.ptp(values) or 1)


def _encode_thumbnail(pixels: Array, side: int = THUMBNAIL_SIDE) -> str:
    image = Image.fromarray((255 * pixels).round().astype(np.uint8))
    image.thumbnail((side, side))
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=80)
    return make_data_url(buffer.getvalue(), "jpeg")


def draw_thumbnail(pixels: Array, side: int = THUMBNAIL_SIDE) -> str:
    """Return a JPEG data URL of `pixels`, contrast-stretched so that 12-bit data in a 16-bit file is visible."""
    return _encode_thumbnail(_rescale_to_unit_range(pixels), side)


def draw_heat_map(pixels: Array, scores: Array) -> str:
    """Return a JPEG data URL of `pixels` in dimmed grey, highlighted where `scores` (rows, columns) are high."""
    grey = _rescale_to_unit_range(pixels if pixels.ndim == 2 else pixels.mean(axis=2))[..., None]
    heat_map = Image.fromarray(_rescale_to_unit_range(scores).astype(np.float32))
    heat_map = heat_map.resize(grey.shape[1::-1], Image.Resampling.BICUBIC)
    weight = np.clip(np.asarray(heat_map), 0, 1)[..., None] ** 2
    return _encode_thumbnail((1 - weight) * 0.5 * grey + weight * HIGHLIGHT_COLOUR * (0.45 + 0.55 * grey))
