"""Estimate the memory and disk that a job needs, before it starts."""

import shutil
from pathlib import Path

import numpy as np
import psutil

from hopool.errors import RequestError
from hopool.files import Location
from hopool.job.settings import Job, format_size
from hopool.methods.coding.sparse_coding import MAX_FULL_GRAM_SIZE
from hopool.models.compactor import MAX_CACHED_PROJECTION_BYTES
from hopool.stages.train import estimate_exact_bytes, uses_exact_solver

PROCESS_BYTES = 300_000_000  # Python with the libraries and compiled kernels
OVERHEAD_BYTES = 330_000_000  # a busy worker's allocator and connections
NETWORK_BYTES = 900_000_000  # PyTorch with a small network
BLOCK_BYTES = 250_000_000  # blocks of signatures and their products, during training
CATALOGUE_BYTES_PER_IMAGE = 350


def _estimate_dictionary_gram_bytes(job: Job) -> int:
    sizes = [channel.vocabulary.size for channel in job.all_channels.values() if channel.coder.kind == "sparse"]
    return sum(4 * size**2 for size in sizes if size <= MAX_FULL_GRAM_SIZE)


def estimate_worker_bytes(job: Job, shard_rows: int, image_bytes: float = 0) -> int:
    """Return one thread's peak memory, given the measured peak for encoding one image."""
    sample_bytes = max(
        4 * channel.vocabulary.n_sampled * (channel.descriptor.raw_length + 2) * (channel.vocabulary.kind != "none")
        for channel in job.all_channels.values()
    )
    # Two shards, one of them being written, are each held as values, as chunks and as bytes.
    encoding_bytes = max(image_bytes, 16 * job.full_length) + 6 * 4 * job.n_features * shard_rows
    cached_bytes = _estimate_dictionary_gram_bytes(job) + NETWORK_BYTES * job.uses_network
    cached_bytes += min(job.signatures.projection * job.full_length, MAX_CACHED_PROJECTION_BYTES)
    return round(PROCESS_BYTES + OVERHEAD_BYTES + cached_bytes + max(2 * sample_bytes, encoding_bytes, BLOCK_BYTES))


def estimate_min_worker_bytes(job: Job) -> int:
    """Return the memory that a worker needs however few images there are."""
    n_values = 4 * job.full_length + 3 * job.n_features * (job.limits.shard_rows or 1)
    return PROCESS_BYTES + _estimate_dictionary_gram_bytes(job) + 4 * n_values


def estimate_driver_bytes(job: Job, n_train: int, n_images: int = 0) -> int:
    solver_bytes = estimate_exact_bytes(job, n_train) if uses_exact_solver(job, n_train) else BLOCK_BYTES
    return PROCESS_BYTES + solver_bytes + CATALOGUE_BYTES_PER_IMAGE * n_images


def check_solver_memory(job: Job, n_train: int) -> None:
    if (required := estimate_driver_bytes(job, n_train)) > psutil.virtual_memory().total:
        raise RequestError(
            f"the exact solver needs {format_size(required)} for {n_train:,} training rows, more than is installed: "
            "set classifier.kind = kda or ridge with classifier.solver = iterative, or lower split.train_per_class"
        )


def _estimate_min_row_bytes(job: Job) -> float:
    """Dense values hardly compress, while sparse products can be nearly all zeros."""
    n_values = sum(
        (0.8 if part.aggregates or part.is_concatenated else 0.02) * part.signature_length
        for part in job.parts.values()
    )
    return np.dtype(job.signatures.precision).itemsize * min(n_values, job.n_features)


def check_disk_space(jobs: list[Job], run_directory: Location, n_rows: int) -> None:
    """Refuse new local stores whose training signatures cannot fit, however well they compress."""
    if run_directory.is_local:
        required = n_rows * sum(map(_estimate_min_row_bytes, jobs))
        existing = next(directory for directory in Path(run_directory.path, "any").parents if directory.exists())
        if required > (free := shutil.disk_usage(existing).free):
            raise RequestError(
                f"the signatures need at least {format_size(required)}, and {run_directory} has {format_size(free)} "
                "free: choose another --out, or a shorter signature (see hopool plan)"
            )
