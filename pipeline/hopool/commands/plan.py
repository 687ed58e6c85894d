"""`hopool plan`: estimate a job's cost from its settings and a small timed sample, without a cluster or any output."""

import time
import tracemalloc
from contextlib import suppress
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from hopool.data.labels.loading import NoLabelsError
from hopool.data.sources.catalogue import Listing, list_source
from hopool.data.sources.inputs import load_input
from hopool.data.sources.regions import count_regions, iter_regions
from hopool.encoder.adaptation import get_channel_prefix
from hopool.encoder.encoder import Encoder
from hopool.encoder.features import extract_features
from hopool.errors import RequestError
from hopool.execution.context import ExecutionContext
from hopool.execution.runner import Command
from hopool.files import Location, parse_file_size
from hopool.job.loading import override_job
from hopool.job.settings import Job
from hopool.models.results import Plan
from hopool.stages.adapt import resolve_adaptive_settings
from hopool.stages.capacity import check_solver_memory, estimate_driver_bytes, estimate_worker_bytes
from hopool.stages.encode import choose_shard_rows
from hopool.stages.images import load_row_pixels, map_images
from hopool.stages.learn import learn_encoder
from hopool.stages.request import SourceListing, estimate_training_rows, list_labelled_source
from hopool.stages.scan import Source
from hopool.stages.train import uses_exact_solver
from hopool.stages.training_set import open_memory_training_set
from hopool.stages.views import Views
from hopool.store.signatures import SignatureStore

TIMED_IMAGES = 16
SAMPLE_FRACTION = 0.2  # A vocabulary from this fraction of the usual sample codes about as fast as the real one.
TYPICAL_PASSES = 12
READ_BYTES_PER_SECOND = 1e9
COMPACT_PROJECTION = 4096


class Measurements(NamedTuple):
    seconds_per_image: float
    stored_bytes_per_image: int
    peak_bytes_per_image: int
    learning_seconds: float
    flops: float


@dataclass(frozen=True)
class PlanCommand(Command[SourceListing, Plan]):
    name = "plan"
    job: Job
    source: Location

    def validate(self) -> SourceListing:
        try:
            return list_labelled_source(self.job, self.source)
        except NoLabelsError:
            return SourceListing(list_source(self.source, self.job.reads_arrays, self.job.data), (), None)

    def execute(self, inputs: SourceListing, context: ExecutionContext) -> Plan:
        """Of several archives only one is read, and the others are assumed to be like it.

        For a source without labels, this plans an index.
        """
        listing, scale = _select_one_archive(inputs.listing)
        source, labels = Source(listing, self.job.data, None, context), None
        try:
            labels = inputs.get_labels(source, self.job)
        except RequestError:  # With one archive per class, only the whole source has labels.
            source, scale = Source(inputs.listing, self.job.data, None, context), 1
            with suppress(NoLabelsError):
                labels = inputs.get_labels(source, self.job)
        n_images, n_labelled = scale * len(source.ids), scale * len(labels.images) if labels else 0
        n_train = estimate_training_rows(self.job, labels, scale) if labels else 0
        n_unlabelled = min(n_images - n_labelled, self.job.train.max_unlabelled if labels else n_images)
        check_solver_memory(self.job, n_train)
        files = _read_sample_files(self.job, source)
        with threadpool_limits(1):
            with open_memory_training_set(files) as training:
                job = resolve_adaptive_settings(self.job, training)
                encoder = Encoder(job, learn_encoder(_reduce_learning(job), training)[0].parameters)
            measured = _measure_encoder(encoder, files)
        n_encoded = n_labelled + max(n_unlabelled, 0) + job.train.flip * n_train // 2
        n_splits = job.split.repeats * (job.split.folds or 1) + bool(job.split.folds)
        if is_exact := uses_exact_solver(job, n_train):
            training_seconds = (n_train**2 * job.n_features + 15 * n_train**3) / measured.flops
        else:
            training_seconds = TYPICAL_PASSES * n_train * 4 * job.n_features / READ_BYTES_PER_SECOND
        split_seconds = measured.learning_seconds + n_encoded * measured.seconds_per_image + training_seconds
        n_stored = n_splits * (n_encoded if job.signatures.keep_test else n_train)
        return Plan(
            n_images=n_images,
            n_labelled=n_labelled,
            n_train=n_train,
            signature_length=job.n_features,
            solver="exact" if is_exact else "iterative",
            seconds_per_image=measured.seconds_per_image,
            core_hours=n_splits * split_seconds / 3600,
            disk_bytes=n_stored * measured.stored_bytes_per_image,
            compact_choices=_list_compact_choices(job, n_splits * n_encoded),
            worker_bytes=estimate_worker_bytes(job, choose_shard_rows(job, n_encoded), measured.peak_bytes_per_image),
            driver_bytes=estimate_driver_bytes(job, n_train, n_images),
        )


def _select_one_archive(listing: Listing) -> tuple[Listing, int]:
    """Return a listing of the largest archive, and how many times larger the source is. Test shards may lack labels."""
    if not listing.archives:
        return listing, 1
    path = max(listing.archives, key=lambda path: ("train" in path.lower(), parse_file_size(listing.archives[path])))
    selected = replace(listing, archives={path: listing.archives[path]})
    return selected, round(listing.byte_count / max(1, selected.byte_count))


def _read_sample_files(job: Job, source: Source) -> list[Any]:
    count = max(TIMED_IMAGES, job.vocabulary.size // 500)
    images = np.unique(np.linspace(0, len(source.ids) - 1, count).astype(int))
    results = map_images(
        lambda content, row: (content, load_row_pixels(content, row, job)),
        source.select_batch(Views.from_images(images)),
    )
    if files := [result[0] for result in results if not isinstance(result, Exception)]:
        return files
    raise RequestError(f"none of {len(images)} sampled images can be read: see hopool inspect")


def _reduce_learning(job: Job) -> Job:
    overrides = {}
    for name, channel in job.all_channels.items():
        size = max(round(SAMPLE_FRACTION * channel.vocabulary.n_sampled), 2 * channel.vocabulary.size)
        overrides[f"{get_channel_prefix(name)}vocabulary"] = {"sample": size, "steps": 10}
    return override_job(job, overrides)


def _measure_encoder(encoder: Encoder, files: list[Any]) -> Measurements:
    """A sample of several regions is timed by one, so its estimate includes any background tiles."""
    job, n_regions = encoder.job, fmean(count_regions(content, encoder.job) for content in files)
    if job.pools_regions:
        files = [next(iter_regions(content, job, limit=1)).pixels for content in files]

    def load_file(content: Any) -> np.ndarray:
        return content if job.pools_regions else load_input(content, job)

    def encode_files(contents: list[Any]) -> list[np.ndarray]:
        return [next(encoder.encode_images([load_file(content)])) for content in contents]

    images = list(map(load_file, files))
    encode_files(files[:1])  # The first call loads the kernels.
    tracemalloc.start()
    encode_files([files[int(np.argmax([pixels.size for pixels in images]))]])
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    start_time = time.perf_counter()
    signatures = np.stack(encode_files(files[: max(2, min(TIMED_IMAGES, 2**25 // job.full_length))]))
    store = SignatureStore(Location(""), job.full_length, len(signatures), len(signatures), job.signatures.precision)
    stored_bytes = len(store.serialize_shard(signatures)[0]) // len(signatures)
    seconds = (time.perf_counter() - start_time) / len(signatures)
    if job.signatures.projection:
        stored_bytes = job.signatures.projection * np.dtype(store.precision).itemsize
    n_patches = fmean(len(image.get_descriptors(job.descriptor).values) for image in extract_features(job, images[:4]))
    learning_seconds = 2 * job.vocabulary.n_sampled * seconds / max(n_patches, 1) + 5
    return Measurements(n_regions * seconds, stored_bytes, peak_bytes, learning_seconds, _measure_flops())


def _measure_flops() -> float:
    matrix, start_time = np.ones((1024, 1024), np.float32), time.perf_counter()
    return 2 * len(matrix @ matrix) ** 3 / (time.perf_counter() - start_time)


def _list_compact_choices(job: Job, n_rows: int) -> dict[str, int]:
    """Return the bytes before compression, by the settings that give them."""
    row_bytes = {
        f"signatures.precision={name}": np.dtype(name).itemsize * job.full_length for name in ("float16", "int8")
    }
    if job.full_length > COMPACT_PROJECTION:
        row_bytes[f"signatures.precision=int8 signatures.projection={COMPACT_PROJECTION}"] = COMPACT_PROJECTION
    return {settings: n_rows * size for settings, size in row_bytes.items()}
