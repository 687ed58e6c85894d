"""Load the input of a job's descriptors, which is pixels or stored descriptors, from one image."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from hopool.data.sources.arrays import append_positions, parse_descriptors
from hopool.data.sources.decoding import Box, UnreadableImageError, convert_pillow_image, decode_and_preprocess
from hopool.data.sources.formats.tiff import RegionReadRequiredError
from hopool.data.sources.large_files import LargeFile
from hopool.data.sources.preprocessing import PreprocessedImage, preprocess_image
from hopool.data.sources.rasters import open_levels, read_overview
from hopool.data.sources.samples import ChannelFiles, Sample
from hopool.job.settings import ImageSettings, Job
from hopool.methods.numerics.arrays import Array


def load_input(image: Any, job: Job, box: Box | None = None, colour: bool | None = None) -> Array:
    """Return the encoder's input for what `load_image` accepts. With `colour`, return grey or RGB for display."""
    if job.reads_arrays:
        image, length = get_first_image(image), job.descriptor.lengths.get("stored")
        return parse_descriptors(image, length) if isinstance(image, bytes) else append_positions(image, None, length)
    if colour is not None:
        return load_image(image, job.image, colour, box).pixels
    return select_input(load_image(image, job.image, job.uses_colour, box), job)


def select_input(image: PreprocessedImage, job: Job) -> Array:
    """Return the pixels that the descriptors of `job` read, if `image` has the channels that it expects."""
    if job.image.channels and image.channels is None:
        raise UnreadableImageError(f"it is grey or RGB; expected the channels {', '.join(job.image.channels)}")
    if image.channels is None:
        return image.pixels
    if not job.image.channels and not job.adapt.intensity:
        raise UnreadableImageError(
            f"the image has {len(image.channels.names)} bands or channels, and the job expects grey or RGB: "
            "select one or three with image.bands, from 0, or train on such images with adapt.intensity = true"
        )
    return image.channels.pixels if job.reads_channels else image.pixels


def load_image(image: Any, settings: ImageSettings, colour: bool, box: Box | None = None) -> PreprocessedImage:
    """Preprocess a file's content, a Pillow image, an array, a mapping of channels, or a group's first image.

    The mask of a `numpy.ma` array marks no-data.
    """
    image = convert_image(get_first_image(image))
    if isinstance(image, np.ndarray):
        return preprocess_image(image, settings, colour, box)
    if isinstance(image, bytes) and not settings.pyramid_level:
        with suppress(RegionReadRequiredError):
            return decode_and_preprocess(image, settings, colour, box)
    with open_levels(image, settings) as levels:
        pixels, shrink_factor = read_overview(levels, settings, box)
    result = preprocess_image(pixels, settings, colour)
    return result._replace(shrink_factor=shrink_factor * result.shrink_factor)


def get_first_image(content: Any) -> Any:
    """A group is shown, and compared with others for near-duplicates, by its first image."""
    if isinstance(content, Sample):
        _, content = next(content.read_images([0]))
    elif isinstance(content, tuple):
        content = content[0]
    if isinstance(content, Exception):
        raise content
    return content


def convert_image(image: Any) -> Any:
    """Return a file's content unchanged, a mapping as `ChannelFiles`, and any other image as an array."""
    if isinstance(image, Mapping):
        return ChannelFiles((str(name), convert_image(channel)) for name, channel in image.items())
    if isinstance(image, Image.Image):
        return convert_pillow_image(ImageOps.exif_transpose(image))
    return image if isinstance(image, bytes | LargeFile | ChannelFiles | np.ma.MaskedArray) else np.asarray(image)
