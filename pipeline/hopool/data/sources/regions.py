"""The regions of a sample: its images or, with `image.tile_size`, their tiles."""

from collections.abc import Iterator
from itertools import groupby, islice, pairwise
from typing import Any, NamedTuple

import numpy as np

from hopool.data.sources.decoding import Box, UnreadableImageError
from hopool.data.sources.inputs import convert_image, get_first_image, load_input, select_input
from hopool.data.sources.preprocessing import preprocess_image
from hopool.data.sources.rasters import Level, clip_box, crop_pixels, open_levels
from hopool.data.sources.samples import Sample
from hopool.job.settings import Job
from hopool.methods.numerics.arrays import Array

BLOCK_SIDE = 2048  # Tiles are read in blocks of about this side, so that a file's chunks are decoded about once.
CONTRAST_CELL_SIDE = 4  # Averaging over cells removes most sensor noise.
MIN_BRIGHTNESS = 0.25  # A darker tile's contrast is relative to this, as its noise does not shrink with it.


class Region(NamedTuple):
    image: int  # its image's index in the sample
    box: Box | None
    pixels: Array


def iter_regions(
    content: Any, job: Job, box: Box | None = None, limit: int | None = None, seed: Any = 0
) -> Iterator[Region]:
    """Yield the encoder's input for each region, without background tiles, or for about `limit` random ones.

    `content` is one image, a `Sample`, or a tuple of the images of a group.
    """
    rng = np.random.default_rng(seed)
    images = content.images if isinstance(content, Sample) else content if isinstance(content, tuple) else [content]
    indices = sorted(rng.permutation(len(images))[:limit].tolist())
    contents = content.read_images(indices) if isinstance(content, Sample) else (("", images[i]) for i in indices)
    section = content.section if isinstance(content, Sample) else (0, 1)
    for index, (image_id, image) in zip(indices, contents, strict=True):
        try:
            if isinstance(image, Exception):
                raise image
            if not job.image.tile_size:
                yield Region(index, None, load_input(image, job, box))
                continue
            with open_levels(convert_image(image), job.image) as (level, *_):
                tiles = list_tiles(clip_box(level, box), job.image.tile_size)
                tiles = rng.permutation(tiles) if limit else np.array_split(tiles, section[1])[section[0]]
                foreground = _read_foreground(level, tiles, job, keeps_one=section[1] == 1)
                for tile, pixels in islice(foreground, limit and -(-limit // len(indices))):
                    yield Region(index, tile, pixels)
        except UnreadableImageError as error:
            if job.data.label_level == "group" and image_id:
                raise UnreadableImageError(f"{image_id}: {error}") from None
            raise


def count_regions(content: Any, job: Job) -> int:
    """Return the number of regions with any background, if each image of a group is as large as the first."""
    image_count = len(content.images) if isinstance(content, Sample) else 1
    if not job.image.tile_size:
        return image_count
    with open_levels(get_first_image(content), job.image) as (level, *_):
        return image_count * len(list_tiles(clip_box(level, None), job.image.tile_size))


def list_tiles(box: Box, tile_size: int) -> Array:
    """Return boxes (n, 4) that partition `box`, block by block. A margin under half a tile joins the last tile.

    >>> list_tiles((0, 0, 540, 100), 200).tolist()
    [[0, 0, 200, 100], [200, 0, 400, 100], [400, 0, 540, 100]]
    """
    columns, rows = (
        np.array(list(pairwise([*range(start, max(stop - tile_size // 2, start) + 1, tile_size), stop])))
        for start, stop in (box[0::2], box[1::2])
    )
    row_indices, column_indices = np.indices((len(rows), len(columns))).reshape(2, -1)
    tiles = np.stack([columns[column_indices], rows[row_indices]], axis=2).reshape(-1, 4)
    return tiles[np.lexsort(_locate_blocks(tiles).T)]


def _locate_blocks(tiles: Array) -> Array:
    return tiles[:, :2] // BLOCK_SIDE


def _read_foreground(level: Level, tiles: Array, job: Job, keeps_one: bool) -> Iterator[tuple[Box, Array]]:
    """With `keeps_one`, an image that is all background, such as a flawless surface, is described by its last tile."""
    settings = job.image.model_copy(update={"max_side": 0, "min_side": 0, "max_area": None})
    remaining_count = len(tiles)
    for _, members in groupby(zip(_locate_blocks(tiles).tolist(), tiles, strict=True), lambda pair: pair[0]):
        boxes = np.array([tile for _, tile in members])
        corner, (right, bottom) = boxes[:, :2].min(axis=0), boxes[:, 2:].max(axis=0).tolist()
        block = level.read_pixels(slice(int(corner[1]), bottom), slice(int(corner[0]), right))
        for tile, (left, top, right, bottom) in zip(boxes.tolist(), boxes - np.tile(corner, 2), strict=True):
            raw = crop_pixels(block, slice(top, bottom), slice(left, right))
            pixels = select_input(preprocess_image(raw, settings, job.uses_colour), job)
            remaining_count -= 1
            if compute_contrast(pixels) >= settings.min_tile_contrast or (keeps_one and not remaining_count):
                keeps_one = False
                yield tile, pixels


def compute_contrast(pixels: Array) -> float:
    """Return the largest range, in any channel, of the means of small cells, relative to the channel's brightness."""
    side = min(CONTRAST_CELL_SIDE, *pixels.shape[:2])
    planes = np.moveaxis(np.atleast_3d(pixels), 2, 0)
    for _ in range(2):
        length = planes.shape[1] // side * side
        planes = np.add.reduce([planes[:, start:length:side] for start in range(side)]).swapaxes(1, 2)
    return float((np.ptp(planes, axis=(1, 2)) / np.maximum(planes.mean(axis=(1, 2)), MIN_BRIGHTNESS * side**2)).max())
