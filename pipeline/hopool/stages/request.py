"""Check a request to train, and open its run."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from hopool.data.labels.loading import Labels, find_companion_files, find_labels, read_labels
from hopool.data.sources.catalogue import Listing, list_source
from hopool.data.splits import TRAIN, check_trainable, get_given_assignments
from hopool.encoder.network import check_torch_installed
from hopool.errors import RequestError, raise_as_request_error
from hopool.execution.context import ExecutionContext
from hopool.execution.executors import Executor
from hopool.files import PARTIAL_SUFFIX, Location
from hopool.job.fingerprints import compute_digest
from hopool.job.loading import override_job
from hopool.job.settings import Job
from hopool.job.stored_presets import StoredPresets, apply_stored_presets, read_stored_presets, store_preset
from hopool.methods.classifiers.solvers import get_solver_class
from hopool.methods.numerics.arrays import Array
from hopool.models.model import Model
from hopool.stages.capacity import check_disk_space, check_solver_memory, estimate_min_worker_bytes
from hopool.stages.context import LabelledRun, RunContext
from hopool.stages.near_duplicates import group_labelled_rows
from hopool.stages.scan import Source
from hopool.store.directories import OutputDirectory, has_index

MIN_SHARED_FRACTION = 0.9  # of a model's training images, for a source at another URL to count as the same one


@dataclass(frozen=True)
class RunRequest:
    job: Job
    source: Location
    directory: Location
    relearn: bool = False
    label_files: Sequence[Location] = ()  # copies of the label tables that the cluster can reach
    stored_presets: StoredPresets = field(default_factory=lambda: StoredPresets(presets={}))

    @property
    def output_directory(self) -> OutputDirectory:
        return OutputDirectory(self.directory, "run")


@dataclass(frozen=True)
class SourceListing:
    """What can be known about a labelled source without workers and without writing."""

    listing: Listing
    label_files: Sequence[Location]
    labels: Labels | None  # None until the archives have been indexed

    def get_labels(self, source: Source, job: Job) -> Labels:
        return self.labels or read_labels(source.root, source.images, job.data, self.label_files)


def build_request(job: Job, source: Location, directory: Location, relearn: bool) -> RunRequest:
    """Return the request to run `job` with the version of its preset that `directory` stores, unless `relearn`."""
    if relearn:
        return RunRequest(job, source, directory, relearn)
    with raise_as_request_error():
        OutputDirectory(directory, "run").check_usable()
        stored = read_stored_presets(directory)
    return RunRequest(apply_stored_presets(job, stored), source, directory, stored_presets=stored)


def list_labelled_source(job: Job, source: Location, label_files: Sequence[Location] = ()) -> SourceListing:
    with raise_as_request_error():
        listing = list_source(source, job.reads_arrays, job.data)
        label_files = label_files or find_labels(listing.root, job.data)
        labels = None if listing.archives else read_labels(listing.root, listing.images, job.data, label_files)
    return SourceListing(listing, label_files, labels)


def check_can_start(request: RunRequest) -> None:
    if request.job.uses_network:
        check_torch_installed()
    with raise_as_request_error():
        request.output_directory.check_usable()


def validate_request(request: RunRequest) -> SourceListing:
    job = request.job
    check_can_start(request)
    inputs = list_labelled_source(job, request.source, request.label_files)
    if inputs.labels is not None:
        _check_labels(job, inputs.labels)
        if not (request.directory / "signatures").list_children():
            check_disk_space([job], request.directory, estimate_training_rows(job, inputs.labels))
    return inputs


def prepare_detached_request(request: RunRequest, inputs: SourceListing, executor: Executor) -> RunRequest:
    """Declare what workers need, and return the request that a worker can run without the client's disk."""
    executor.required_files += inputs.listing.required_files
    if not inputs.listing.has_versions:  # The source is a table of paths, which the driver reads.
        executor.required_files.append(inputs.listing.root)
    executor.min_worker_bytes = max(executor.min_worker_bytes, estimate_min_worker_bytes(request.job))
    return replace(request, label_files=tuple(_copy_label_file(file, request.directory) for file in inputs.label_files))


def _copy_label_file(file: Location, run_directory: Location) -> Location:
    # A directory of lists has no content, and stays in the source.
    if not file.is_local or (content := file.read_bytes()) is None:
        return file
    directory = run_directory / f"cache/labels-{compute_digest(content):x}"
    for original in (file, *find_companion_files(file)):
        (directory / original.name).write_bytes(original.read_bytes() or b"")
    return directory / file.name


def estimate_training_rows(job: Job, labels: Labels, scale: int = 1) -> int:
    """Estimate a split's training rows in a source that is `scale` times as large as the part that gave `labels`."""
    given, split = get_given_assignments(labels, job.split), job.split
    fraction = 1 if split.folds or split.train_per_class or split.test_per_class else 1 - split.test_fraction
    count = scale * (round(len(labels.images) * fraction) if given is None else int((given == TRAIN).sum()))
    return min(count, (split.train_per_class or count) * len(labels.classes)) * (1 + job.train.flip)


def _check_labels(job: Job, labels: Labels) -> None:
    get_solver_class(job.classifier.kind, labels.task)
    given, quota = get_given_assignments(labels, job.split), job.split.train_per_class
    check_trainable(labels, np.arange(len(labels.images)) if given is None else np.flatnonzero(given == TRAIN))
    if quota and given is None and labels.matrix.getnnz(axis=0).max() <= quota:
        raise RequestError(f"split.train_per_class = {quota} leaves no test image in any class")
    if given is not None and job.split.repeats > 1 and not (quota or job.split.test_per_class):
        raise RequestError("split.repeats would repeat the given split exactly: set split.train_per_class as well")
    check_solver_memory(job, estimate_training_rows(job, labels))


def open_source(request: RunRequest, listing: Listing, context: ExecutionContext) -> Source:
    """Open the source of a validated request, whose directory the caller has locked."""
    job, executor = request.job, context.executor
    executor.min_worker_bytes = max(executor.min_worker_bytes, estimate_min_worker_bytes(job))
    executor.declare_network(job)
    _remove_partial_files(request.directory)
    for note in job.notes:
        context.add_note(note)
    return Source(listing, job.data, request.directory / "cache", context)


def adopt_source(request: RunRequest, source: Source, images: Array) -> RunContext:
    """Read the digests of `images`, and store the request's preset unless the run belongs to another source."""
    source.ensure_digests(images)
    if not request.relearn:
        _check_same_source(request.output_directory, source)
    store_preset(request.job, request.stored_presets, request.directory)
    # A restarted command keeps what its first attempt learnt.
    return RunContext(request.job, request.directory, source, request.relearn and source.context.attempt == 1)


def open_run(request: RunRequest, inputs: SourceListing, context: ExecutionContext) -> LabelledRun:
    """Read the source and the labels of a validated request, whose directory the caller has locked."""
    source = open_source(request, inputs.listing, context)
    labels = inputs.get_labels(source, request.job)
    _check_labels(request.job, labels)
    for note in (*labels.summary, *labels.notes):
        context.add_note(note)
    is_indexed = has_index(request.directory)
    relearn = adopt_source(request, source, np.arange(len(source.ids)) if is_indexed else labels.images).relearn
    job = override_job(request.job, {"metrics.ap": request.job.metrics.ap or labels.ap})
    groups, near_duplicates = group_labelled_rows(source, job, labels)
    return LabelledRun(job, request.directory, source, relearn, labels, groups, near_duplicates, is_indexed)


def _check_same_source(directory: OutputDirectory, source: Source) -> None:
    """Refuse to replace the result of another collection. A collection that has moved is recognized by content."""
    marker = directory.ensure_marker()
    if "model" not in marker or marker.get("source") in (None, str(source.root)):
        return
    trained_on = source.digests[:0]
    with suppress(RequestError):  # A corrupt model is no result to protect.
        trained_on = Model(directory.location / marker["model"]).trained_on
    if (shared := np.isin(trained_on, source.digests).sum()) < MIN_SHARED_FRACTION * len(trained_on):
        raise RequestError(
            f"{directory.location} holds the result for {marker['source']}, and {source.root} has only {shared:,} of "
            f"its {len(trained_on):,} training images: choose another --out, or pass --relearn to replace that result"
        )


def _remove_partial_files(run_directory: Location) -> None:
    """Remove the files that a killed process was writing."""
    if run_directory.is_local:
        for directory in (run_directory / "cache", run_directory / "models"):
            for path in directory.list_tree():
                if path.endswith(PARTIAL_SUFFIX):
                    (directory / path).remove_file()
