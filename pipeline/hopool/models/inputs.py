"""Images as Python callers pass them: paths, URLs, bytes, Pillow images and arrays."""

__lazy_modules__ = ["PIL.Image"]

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from PIL.Image import Image

from hopool.data.sources.decoding import UnreadableImageError
from hopool.data.sources.inputs import load_input
from hopool.data.sources.large_files import LARGE_FILE_BYTES, TIFF_SUFFIXES, LargeFile
from hopool.data.sources.listing import ZARR_SUFFIX
from hopool.data.sources.regions import iter_regions
from hopool.encoder.encoder import Encoder
from hopool.encoder.regions import RegionPool
from hopool.errors import RequestError
from hopool.files import parse_file_size
from hopool.job.settings import Job, StorageSettings
from hopool.methods.numerics.arrays import Array

type Url = str | os.PathLike[str]
type ImageLike = Url | bytes | Image | Array | Mapping[str, ImageLike] | tuple[ImageLike, ...]
type Images = ImageLike | Iterable[ImageLike]


def list_images(images: Any, job: Job) -> Sequence[ImageLike]:
    """Return `images` as a list, in which one path or image is one element.

    An array (n, height, width) is n images unless its width is the job's number of channels, or at most 4. An array of
    stored descriptors always has a row for each image. A job for groups takes a list of images for each group.
    """
    if isinstance(images, np.ndarray) and images.dtype.kind in "buif" and not job.reads_arrays:
        is_single = images.ndim == 2 or (
            images.ndim == 3 and images.shape[2] in (*range(5), len(job.image.channels or ()))
        )
    else:
        is_single = isinstance(images, str | bytes | os.PathLike | Image | Mapping)
    samples = [images] if is_single else list(images)
    if job.data.label_level == "image":
        return samples
    return [tuple(sample) if isinstance(sample, list) else sample for sample in samples]


def fetch_image(image: ImageLike, storage: StorageSettings) -> Any:
    """Return the content of each path or URL in `image`, and anything else unchanged."""
    if isinstance(image, Mapping):
        return {name: fetch_image(channel, storage) for name, channel in image.items()}
    if isinstance(image, tuple):
        return tuple(fetch_image(member, storage) for member in image)
    if not isinstance(image, str | os.PathLike):
        return image
    location = storage.locate_source(image)
    is_tiff = location.name.lower().endswith(TIFF_SUFFIXES)
    if is_tiff and parse_file_size(location.get_version() or "0") > LARGE_FILE_BYTES:
        return LargeFile(location)
    if (content := location.read_bytes()) is None:
        if ZARR_SUFFIX in location.path.lower() and location.list_children():
            return LargeFile(location, is_zarr=True)
        raise RequestError(f"there is no file {os.fspath(image)}")
    return content


def name_image(image: ImageLike) -> str:
    if isinstance(image, Mapping | tuple) and image:
        return name_image(next(iter(image.values() if isinstance(image, Mapping) else image)))
    return os.fspath(image) if isinstance(image, str | os.PathLike) else "an array"


def load_pixels(
    image: ImageLike, job: Job, storage: StorageSettings | None = None, colour: bool | None = None
) -> Array:
    with _name_errors(image):
        return load_input(fetch_image(image, storage or job.storage), job, colour=colour)


def encode_samples(
    encoder: Encoder, job: Job, images: Iterable[ImageLike], storage: StorageSettings | None = None
) -> Iterator[Array]:
    """Yield the signature of each result of `list_images`. `job` is the encoder's, with any other data settings."""
    if not job.pools_regions:
        yield from encoder.encode_images(load_pixels(image, job, storage) for image in images)
        return
    for image in images:
        with _name_errors(image):
            regions = iter_regions(fetch_image(image, storage or job.storage), job)
            pool = RegionPool(job, encoder.encode_images(region.pixels for region in regions))
        yield pool.compute_signature()


@contextmanager
def _name_errors(image: ImageLike) -> Iterator[None]:
    try:
        yield
    except UnreadableImageError as error:
        raise RequestError(f"cannot use {name_image(image)}: {error}") from None
