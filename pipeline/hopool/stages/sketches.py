"""Compute the sketches of a source's images, and cache them by content digest."""

import tempfile
import weakref
from collections.abc import Iterator
from functools import partial
from itertools import batched, compress
from typing import Any
from zlib import crc32

import numpy as np

from hopool.data.sources.inputs import load_image, load_input
from hopool.data.sources.reading import Row
from hopool.files import Location
from hopool.job.fingerprints import compute_digest, compute_fingerprint
from hopool.job.settings import ImageSettings, Job
from hopool.methods.analysis.sketches import (
    DESCRIPTOR_SKETCH,
    IMAGE_SKETCH,
    sketch_descriptors,
    sketch_image,
)
from hopool.methods.numerics.arrays import Array, split_range
from hopool.stages.images import ImageBatch, map_images
from hopool.stages.scan import Source
from hopool.stages.views import Views

REDUCED_AREA = 160**2  # pixels that are decoded for a sketch
FULL_AREA = 2000**2  # the same where only identical pixels are linked, which a reduced JPEG decode would change
MAX_IMAGES_PER_TASK = 512
TASKS_PER_CACHE_FILE = 16
MAX_RANGE_READ_FRACTION = 0.02  # For more of a cache file's sketches than this, the complete file is read.


class SketchFile:
    """An array of sketches in a temporary file. It is mapped only during an access, so resident memory stays flat."""

    def __init__(self, dtype: np.dtype[Any], count: int) -> None:
        self.dtype = dtype
        self._count = count
        self._file = tempfile.TemporaryFile(prefix="hopool-")  # noqa: SIM115  (The finalizer closes it.)
        weakref.finalize(self, self._file.close)
        # A sparse file would turn a full disk into SIGBUS at a later write to the mapping.
        for rows in split_range(0, count, 2**12):
            self._file.write(bytes((rows.stop - rows.start) * dtype.itemsize))
        self._file.flush()

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, indices: Array | slice) -> Array:
        return np.array(np.memmap(self._file, self.dtype, "r", shape=self._count)[indices])

    def read_field(self, name: str) -> Array:
        return np.concatenate([self[rows][name].copy() for rows in split_range(0, self._count, 2**12)])

    def __setitem__(self, indices: Array | slice, sketches: Array) -> None:
        np.memmap(self._file, self.dtype, "r+", shape=self._count)[indices] = sketches


def get_sketch_dtype(job: Job) -> np.dtype[Any]:
    return DESCRIPTOR_SKETCH if job.reads_arrays else IMAGE_SKETCH


def compute_sketch_key(job: Job) -> str:
    """Return a fingerprint of everything but an image's content that its sketch depends on."""
    return compute_fingerprint("sketches", None if job.reads_arrays else _get_image_settings(job))


def iter_sketches(source: Source, job: Job, images: Array) -> Iterator[tuple[Array, Array]]:
    """Yield batches of (indices into `images`, sketches). `images` are catalogue indices with distinct digests.

    Only images that the source's cache lacks are read. An unreadable image has a sketch of zeros.
    """
    assert source.cache is not None
    directory = source.cache / compute_sketch_key(job)
    digests = source.digests[images]
    is_missing = np.ones(len(images), bool)
    for indices, sketches in _iter_cached_sketches(directory, digests, get_sketch_dtype(job)):
        is_missing[indices] = False
        yield indices, sketches
    if not is_missing.any():
        return
    missing = np.flatnonzero(is_missing)
    missing = missing[np.argsort(images[missing])]  # In catalogue order, one request fetches many archive members.
    batch_size = int(np.clip(len(missing) // 16, 64, MAX_IMAGES_PER_TASK))
    batches = [missing[span] for span in split_range(0, len(missing), batch_size)]
    tasks = (partial(sketch_batch, job, source.select_batch(Views.from_images(images[batch]))) for batch in batches)
    results = source.context.run_stage("sketch images", tasks, list(map(len, batches)), "images", reads_images=True)
    for completed in batched(zip(batches, results, strict=True), TASKS_PER_CACHE_FILE):
        indices, sketches = map(np.concatenate, zip(*completed, strict=True))
        name = f"{compute_digest(digests[indices].tobytes()):016x}"
        (directory / f"{name}.bin").write_bytes(sketches.tobytes())
        checksums = np.array([crc32(sketch.tobytes()) for sketch in sketches], np.uint32)
        (directory / f"{name}.npz").write_arrays({"digests": digests[indices], "checksums": checksums})
        yield indices, sketches


def _iter_cached_sketches(directory: Location, digests: Array, dtype: np.dtype[Any]) -> Iterator[tuple[Array, Array]]:
    """Yield batches of (indices into `digests`, sketches). A corrupt sketch is omitted, so it is computed again.

    Each .npz file lists the digests and the checksums of the sketches in the .bin file of the same name.
    """
    order = np.argsort(digests)
    for name in directory.list_children() if len(digests) else ():
        if name.endswith(".npz") and (contents := (directory / name).read_arrays()):
            indices = order[np.searchsorted(digests, contents["digests"], sorter=order) % len(order)]
            if len(rows := np.flatnonzero(digests[indices] == contents["digests"])):
                file = directory / name.replace(".npz", ".bin")
                records = _read_records(file, rows, len(indices), dtype.itemsize)
                is_valid = np.array(list(map(crc32, records))) == contents["checksums"][rows]
                yield indices[rows[is_valid]], np.frombuffer(b"".join(compress(records, is_valid)), dtype)


def _read_records(file: Location, rows: Array, record_count: int, record_bytes: int) -> list[bytes]:
    starts, ends = (record_bytes * rows).tolist(), (record_bytes * (rows + 1)).tolist()
    if len(rows) > MAX_RANGE_READ_FRACTION * record_count:
        content = file.read_bytes() or b""
        return [content[start:end] for start, end in zip(starts, ends, strict=True)]
    return [record if isinstance(record, bytes) else b"" for record in file.read_ranges([""] * len(rows), starts, ends)]


def _get_image_settings(job: Job) -> ImageSettings:
    """Return the job's choice of pages and bands, with a size and a value range that no preset changes."""
    max_area = REDUCED_AREA if job.split.group_near_duplicates else FULL_AREA
    selection = job.image.model_dump(include={"max_pixels", "page", "bands"})
    return ImageSettings(**selection, max_side=0, min_side=0, max_area=max_area)


def sketch_content(job: Job, content: Any, row: Row | None = None) -> Array:
    """Return the sketch of a file's bytes or of an array."""
    if job.reads_arrays:
        return sketch_descriptors(load_input(content, job)[:, :-2])  # The last two columns are positions.
    colour = not job.split.group_near_duplicates
    return sketch_image(load_image(content, _get_image_settings(job), colour).pixels)


def sketch_batch(job: Job, batch: ImageBatch, isolate: bool = False) -> Array:
    sketches = np.zeros(len(batch.ids), get_sketch_dtype(job))
    for index, result in enumerate(map_images(partial(sketch_content, job), batch, isolate)):
        if not isinstance(result, Exception):
            sketches[index] = result
    return sketches
