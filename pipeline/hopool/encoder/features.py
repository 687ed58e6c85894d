"""The intermediate results of one image. They are cached, so recipes that share a step compute it once."""

import copy
import time
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, lru_cache, partial
from math import ceil, sqrt
from typing import Any, Self

import numpy as np

from hopool.encoder.function import call_descriptor_function
from hopool.encoder.network import load_network
from hopool.encoder.network.batches import NetworkInput, RawImage
from hopool.encoder.network.requests import DescriptorRequest, NetworkOutputs, Request, list_descriptor_requests
from hopool.errors import RequestError
from hopool.job.recipe import EXTERNAL_DESCRIPTORS, DescriptorSettings
from hopool.job.settings import GridSettings, Job
from hopool.methods.descriptors.grid import Grid
from hopool.methods.descriptors.layout import LocatedDescriptors, take_nearest_rows
from hopool.methods.descriptors.registry import (
    DESCRIPTORS,
    GriddedImage,
    compute_channel_statistics,
    compute_descriptors,
    mix_channels,
)
from hopool.methods.numerics.arrays import Array
from hopool.methods.numerics.normalise import normalise_rows

MAX_BATCHED_SIDE = 512  # A GPU's batch of larger images would not fit a worker's memory.


@lru_cache(64)
def build_grid(shape: tuple[int, ...], settings: GridSettings) -> Grid:
    """Return the patch grid. All steps grow in proportion until it has at most `settings.max_patches` patches."""
    steps = settings.steps
    while len(grid := Grid.from_shape(shape, steps, settings.radii)) > settings.max_patches:
        steps = tuple(ceil(step * sqrt(len(grid) / settings.max_patches)) for step in steps)
    return grid


class ImageFeatures:
    """One image, with its network outputs and the results computed from it so far.

    For stored descriptors, `pixels` is their rows, each followed by its position.
    """

    def __init__(
        self, job: Job, pixels: Array, network_outputs: NetworkOutputs | None = None, network_seconds: float = 0.0
    ) -> None:
        self.job = job
        self.pixels = pixels
        self.network_outputs = network_outputs or {}
        self.results: dict[Hashable, Any] = {}
        self.seconds: dict[Hashable, float] = {"network": network_seconds}
        self.used_keys: set[Hashable] = set()
        self.is_mirrored = False

    @cached_property
    def gridded_image(self) -> GriddedImage:
        return GriddedImage(self.pixels, build_grid(self.pixels.shape, self.job.grid))

    @cached_property
    def mirrored(self) -> Self:
        """The horizontally flipped image, which shares `results` and `seconds` with this one."""
        mirrored = copy.copy(self)
        mirrored.pixels = self.pixels[:, ::-1]
        mirrored.gridded_image = GriddedImage(mirrored.pixels, self.gridded_image.grid)
        mirrored.is_mirrored = True
        return mirrored

    def compute_once[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """Return the cached result of `compute()`. It is timed, so it must not call this method itself."""
        key = key, self.is_mirrored
        self.used_keys.add(key)
        if key not in self.results:
            start_time = time.thread_time()
            self.results[key] = compute()
            self.seconds[key] = time.thread_time() - start_time
        return self.results[key]

    def time_call[T](self, function: Callable[[Self], T]) -> tuple[T, float]:
        """Return `function(self)`, and its CPU time including that of the cached results that it used."""
        self.used_keys.clear()
        cached_seconds = dict(self.seconds)
        start_time = time.thread_time()
        result = function(self)
        seconds = time.thread_time() - start_time
        return result, seconds + sum(cached_seconds.get(key, 0) for key in {"network", *self.used_keys})

    def get_descriptors(self, settings: DescriptorSettings) -> LocatedDescriptors:
        """Return descriptors before PCA and coordinates. Several kinds are concatenated (first paper, equation 36)."""
        options = settings.smoothing, settings.root, settings.floor, settings.layers, settings.unit
        main, *others = (
            self.compute_once((kind, weight, options), partial(self._compute_descriptors, kind, weight, settings))
            for kind, weight in settings.weights.items()
        )
        if not others:
            return main
        return self.compute_once((*settings.weights.items(), options), partial(_fuse_descriptors, main, others))

    def _compute_descriptors(self, kind: str, weight: float, settings: DescriptorSettings) -> LocatedDescriptors:
        if kind not in EXTERNAL_DESCRIPTORS:
            image = self.gridded_image
            if not len(image.grid):
                return LocatedDescriptors(np.zeros((0, DESCRIPTORS[kind].length), np.float32), image.positions)
            values = compute_descriptors(image, kind, settings.smoothing, settings.root, settings.floor, weight)
            return LocatedDescriptors(values, image.positions)
        values, positions = self.get_external_descriptors(kind, settings)
        if values.shape[1] != settings.lengths[kind]:
            raise RequestError(
                f"{self.job.function.name or kind} gives descriptors of {values.shape[1]:,} values, "
                f"where it gave {settings.lengths[kind]:,} before"
            )
        values = normalise_rows(values) if settings.unit else values
        return LocatedDescriptors(values * np.float32(sqrt(weight)), positions)

    def get_external_descriptors(self, kind: str, settings: DescriptorSettings) -> LocatedDescriptors:
        if kind == "function":
            return call_descriptor_function(self.job.function, self.pixels)
        if kind == "channels":
            return LocatedDescriptors(compute_channel_statistics(self.gridded_image), self.gridded_image.positions)
        rows = self.pixels if kind == "stored" else self.network_outputs[DescriptorRequest(kind, settings.layers)]
        return LocatedDescriptors(np.ascontiguousarray(rows[:, :-2]), rows[:, -2:])


def _fuse_descriptors(main: LocatedDescriptors, others: list[LocatedDescriptors]) -> LocatedDescriptors:
    nearest_rows = [take_nearest_rows(*other, main.positions) for other in others]
    return LocatedDescriptors(np.hstack([main.values, *nearest_rows]), main.positions)


def extract_features(
    job: Job, images: Sequence[NetworkInput], requests: list[Request] | None = None
) -> list[ImageFeatures]:
    """Run the job's network, if it has one, on all `images` at once. `requests` defaults to the job's descriptors.

    A `RawImage` is valid only if the job has no descriptors other than the network's.
    """
    pixel_arrays = [image.pixels if isinstance(image, RawImage) else image for image in images]
    if not job.uses_network or not images:
        return [ImageFeatures(job, pixels) for pixels in pixel_arrays]
    network = load_network(job.network)
    requests = requests or list_descriptor_requests(job.parts.values())
    start_time = time.thread_time()
    outputs = network.compute_outputs(list(map(_convert_to_rgb, images)), requests)
    seconds = (time.thread_time() - start_time) / len(images)
    # A network describes a constant image too, but such an image is blank, which zeros express.
    blank_indices = [index for index, pixels in enumerate(pixel_arrays) if _is_constant(pixels)]
    for request, rows in outputs.items():
        (rows[..., :-2] if isinstance(request, DescriptorRequest) else rows)[blank_indices] = 0
    return [
        ImageFeatures(job, pixels, {request: rows[index] for request, rows in outputs.items()}, seconds)
        for index, pixels in enumerate(pixel_arrays)
    ]


def _convert_to_rgb(image: NetworkInput) -> NetworkInput:
    if isinstance(image, RawImage) or image.shape[2:] in ((), (3,)):
        return image
    return np.moveaxis(mix_channels(np.moveaxis(image, 2, 0)), 0, 2)


def _is_constant(pixels: Array) -> bool:
    # The middle row decides for nearly every image. Resizing leaves rounding errors in a constant float image.
    parts = pixels[len(pixels) // 2, ::16], pixels
    return all(np.abs(part - np.float32(pixels[0, 0])).max() < 1e-6 for part in parts)


def get_batch_size(job: Job) -> int:
    """Return how many images to decode for one call of `extract_features`."""
    if not job.uses_network:
        return 1
    if not 0 < (job.image.tile_size or job.image.max_side) <= MAX_BATCHED_SIDE:
        return job.network.batch
    return load_network(job.network).batch_size
