"""Apply a function to each image of a task, so that an error in one image never affects the others."""

import pickle
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from io import BytesIO
from itertools import batched, chain
from typing import Any, Protocol

import numpy as np

from hopool.data.sources.decoding import UnreadableImageError, decode_raw_pixels
from hopool.data.sources.formats.tiff import RegionReadRequiredError
from hopool.data.sources.inputs import load_input
from hopool.data.sources.preprocessing import compute_resize_scale
from hopool.data.sources.reading import Row
from hopool.encoder.features import ImageFeatures, extract_features, get_batch_size
from hopool.encoder.network import load_network
from hopool.encoder.network.batches import NetworkInput, RawImage
from hopool.encoder.network.requests import Request
from hopool.execution.tasks import image_counters, prepare_process, release_worker_slot
from hopool.job.settings import Job
from hopool.methods.intensity.ranges import UINT8_RANGE, select_image_range
from hopool.methods.numerics.arrays import Array
from hopool.store.signatures import BOX_EDGES

type Image = tuple[Any, Row]  # a file's bytes, an array or an `UnreadableImageError`, with its row
type ImageFunction = Callable[[Any, Row], Any]
type BatchFunction = Callable[[Sequence[Image]], Iterable[Any]]

SUBPROCESS_BATCH_SIZE = 64
MAX_RAW_PIXELS = 4_000_000


class ImageBatch(Protocol):
    """The picklable reference to some images that a task carries."""

    @property
    def ids(self) -> list[str]: ...

    def iter_images(self) -> Iterator[Image]: ...


def get_row_box(row: Row) -> list[int] | None:
    return [row[edge] for edge in BOX_EDGES] if row.get("right") else None


def load_row_pixels(content: Any, row: Row, job: Job, colour: bool | None = None) -> Array:
    pixels = load_input(content, job, get_row_box(row), colour)
    return pixels[:, ::-1] if row.get("flip") else pixels


def _load_network_input(content: Any, row: Row, job: Job) -> NetworkInput:
    """Return a `RawImage` if preprocessing would only divide by 255 and resize, and else `load_row_pixels`."""
    settings = job.image
    has_full_range = select_image_range(None, settings.value_range, settings.clip) == UINT8_RANGE
    is_whole = isinstance(content, bytes) and not (row.get("right") or settings.bands or settings.channels)
    if not is_whole or not has_full_range or settings.pyramid_level:
        return load_row_pixels(content, row, job)
    try:
        pixels, _ = decode_raw_pixels(content, settings)
    except RegionReadRequiredError:
        return load_row_pixels(content, row, job)
    if isinstance(pixels, dict):
        return load_row_pixels(pixels, row, job)
    height, width = pixels.shape[:2]
    scale = compute_resize_scale(height, width, settings)
    is_plain = type(pixels) is np.ndarray and pixels.dtype == np.uint8 and pixels.shape[2:] in ((), (3,))
    # Up to a reduction by 2, the raw pixels are no larger than the preprocessed floats.
    if not (is_plain and scale >= 0.5 and 0 < height * width <= MAX_RAW_PIXELS):
        return load_row_pixels(pixels, row, job)
    scaled_shape = max(1, round(height * scale)), max(1, round(width * scale))
    return RawImage(pixels[:, ::-1] if row.get("flip") else pixels, scaled_shape)


def map_images(function: ImageFunction, batch: ImageBatch, isolate: bool = False) -> Iterator[Any]:
    """Yield `function(content, row)` or an `UnreadableImageError` for each image. `isolate` uses a subprocess."""
    return _map_batches(partial(_apply_to_contents, function), 1, batch, isolate)


def map_features(
    job: Job,
    function: Callable[[ImageFeatures, Row], Any],
    batch: ImageBatch,
    isolate: bool = False,
    requests: list[Request] | None = None,
    needs_pixels: bool = True,
) -> Iterator[Any]:
    """Like `map_images`, for images that have been decoded and passed through the job's network with `requests`.

    Without `needs_pixels`, `function` may use only the network's outputs, and resizing is left to the network's device.
    """
    apply_to_batch = partial(_apply_to_features, job, function, requests, needs_pixels)
    return _map_batches(apply_to_batch, get_batch_size(job), batch, isolate)


def _apply_to_contents(function: ImageFunction, images: Sequence[Image]) -> Iterator[Any]:
    for content, row in images:
        try:
            yield content if isinstance(content, Exception) else function(content, row)
        except UnreadableImageError as error:
            yield error


def _apply_to_features(
    job: Job,
    function: Callable[[ImageFeatures, Row], Any],
    requests: list[Request] | None,
    needs_pixels: bool,
    images: Sequence[Image],
) -> Iterator[Any]:
    load_pixels = load_row_pixels if needs_pixels else _load_network_input
    decoded = list(_apply_to_contents(partial(load_pixels, job=job), images))
    if not needs_pixels and load_network(job.network).is_accelerated:
        release_worker_slot()  # The next task decodes while this one waits for the device.
    features = extract_features(job, [pixels for pixels in decoded if not isinstance(pixels, Exception)], requests)
    for pixels, (_, row) in zip(decoded, images, strict=True):
        yield pixels if isinstance(pixels, Exception) else function(features.pop(0), row)


def _map_batches(function: BatchFunction, size: int, batch: ImageBatch, isolate: bool) -> Iterator[Any]:
    images = batch.iter_images()
    results = (
        _map_in_subprocess(function, images) if isolate else chain.from_iterable(map(function, batched(images, size)))
    )
    for result in results:
        image_counters.count_image(isinstance(result, UnreadableImageError))
        yield result


def _map_in_subprocess(function: BatchFunction, images: Iterator[Image]) -> Iterator[Any]:
    """An image is reported as failed only if it kills two subprocesses, the second as that one's first image."""
    for pending in batched(images, SUBPROCESS_BATCH_SIZE):
        is_suspect = False
        while pending:
            results, exit_status = _run_subprocess(function, pending)
            yield from results
            pending = pending[len(results) :]
            if pending and is_suspect and not results:
                yield UnreadableImageError(f"it kills the process that reads it (exit status {exit_status})")
                pending = pending[1:]
            is_suspect = bool(results) or not is_suspect


def _run_subprocess(function: BatchFunction, images: Sequence[Image]) -> tuple[list[Any], int]:
    """Return the results that the subprocess sent before it ended, and its exit status."""
    request = pickle.dumps((function, images))
    process = subprocess.run([sys.executable, "-m", __name__], input=request, capture_output=True)
    stream, messages = BytesIO(process.stdout), []
    with suppress(EOFError, pickle.UnpicklingError):
        while True:
            messages.append(pickle.load(stream))
    if not messages:
        raise RuntimeError(f"a subprocess did not start: {process.stderr.decode(errors='replace')[-500:]}")
    if isinstance(messages[-1], Exception) and not isinstance(messages[-1], UnreadableImageError):
        raise messages[-1]
    return messages[1:], process.returncode


def _serve_parent() -> None:
    def send_message(value: Any) -> None:
        sys.stdout.buffer.write(pickle.dumps(value))
        sys.stdout.buffer.flush()

    function, images = pickle.load(sys.stdin.buffer)
    prepare_process()
    send_message("started")
    try:
        for image in images:
            send_message(*function([image]))
    except Exception as error:  # The image did not cause it, so the parent raises it.
        send_message(error)


if __name__ == "__main__":
    _serve_parent()
