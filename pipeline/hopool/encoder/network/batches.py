"""Images of different sizes in one buffer, so that a batch reaches a device in a single transfer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from hopool.methods.numerics.arrays import Array

ALIGNMENT = 4  # bytes, so that the buffer can be viewed as float32
HEADER_FIELDS = ("start", "stop", "item_size", "channel_count", "height", "width", "scaled_height", "scaled_width")


class RawImage(NamedTuple):
    """Decoded pixels whose conversion to floats and bilinear resize are left to the network's device."""

    pixels: Array  # uint8, (height, width) or (height, width, 3)
    scaled_shape: tuple[int, int]  # (height, width) under the job's `image` settings


type NetworkInput = RawImage | Array  # An array holds preprocessed pixels, from 0 to 1.


def allocate_images(images: Sequence[NetworkInput]) -> tuple[list[Array], Array]:
    """Return each image's (height, width, channels) array, and the headers that locate them in a packed buffer."""
    headers = np.zeros(len(images), [(name, np.int64) for name in HEADER_FIELDS])
    arrays, start = [], 0
    for index, image in enumerate(images):
        pixels, scaled_shape = image if isinstance(image, RawImage) else (np.float32(image), image.shape[:2])
        pixels = np.atleast_3d(pixels)
        height, width, channel_count = pixels.shape
        stop = start + pixels.nbytes + -pixels.nbytes % ALIGNMENT
        headers[index] = start, stop, pixels.itemsize, channel_count, height, width, *scaled_shape
        arrays.append(pixels)
        start = stop
    return arrays, headers


@dataclass(frozen=True)
class ImageBatch:
    data: Array  # uint8; the bytes of each image's array
    headers: Array  # one record of HEADER_FIELDS for each image

    @classmethod
    def from_images(cls, images: Sequence[NetworkInput]) -> Self:
        arrays, headers = allocate_images(images)
        data = np.empty(headers["stop"][-1], np.uint8)
        for pixels, start in zip(arrays, headers["start"], strict=True):
            np.ndarray(pixels.shape, pixels.dtype, data, start)[...] = pixels
        return cls(data, headers)

    def __len__(self) -> int:
        return len(self.headers)

    def __getitem__(self, span: slice) -> Self:
        headers = self.headers[span].copy()
        start, stop = int(headers["start"][0]), int(headers["stop"][-1])
        headers["start"] -= start
        headers["stop"] -= start
        return type(self)(self.data[start:stop], headers)
