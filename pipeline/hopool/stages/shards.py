"""The encoding task: from the bytes of one shard's images to that shard of one or more stores."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from hopool.encoder.encoder import Encoder
from hopool.encoder.features import ImageFeatures
from hopool.encoder.network import load_network
from hopool.encoder.network.requests import (
    NETWORK_KINDS,
    PoolingRequest,
    ProductRequest,
    Request,
    list_signature_requests,
)
from hopool.errors import BLANK_REASON
from hopool.execution.tasks import load_once, release_worker_slot
from hopool.files import Location
from hopool.job.settings import Job
from hopool.methods.numerics.arrays import Array
from hopool.methods.numerics.precision import Precision
from hopool.models.compactor import Compactor
from hopool.models.model import Model, load_cached_model
from hopool.models.predictor import Predictor
from hopool.stages.images import map_features, map_images
from hopool.stages.regions import SampleEncoder
from hopool.stages.scan import FileBatch
from hopool.store.matrix import CorruptDataError, RowSelection
from hopool.store.signatures import ShardRecord, SignatureStore

MAX_DEVICE_BASIS_BYTES = 512 * 2**20


@dataclass(frozen=True)
class LoadedEncoder:
    encoder: Encoder
    compactor: Compactor
    predictor: Predictor | None = None
    product_request: ProductRequest | None = None  # If set, the network's device multiplies by the predictor's basis.

    def list_requests(self) -> list[Request]:
        return [self.product_request] if self.product_request else list_signature_requests(self.encoder.job)

    def encode_image(self, features: ImageFeatures) -> Array:
        """Return the signature, or its (n_parts, n_classes) products with the basis. A blank image gives zeros."""
        if self.product_request:
            return features.network_outputs[self.product_request]
        return self.encoder.compute_signature(features)

    def compute_rows(self, encodings: Array) -> Array:
        """Return the store's rows for stacked results of `encode_image`."""
        if self.predictor and self.product_request:
            return self.predictor.finish_outputs(encodings.swapaxes(0, 1).astype(np.float64))
        signatures = self.compactor.compact_signatures(encodings)
        return self.predictor.compute_outputs(signatures) if self.predictor else signatures


@dataclass(frozen=True)
class EncoderReference:
    """What computes a store's rows. Tasks carry only this, and each worker loads the arrays once."""

    job: Job
    directory: Location  # of the encoder's arrays and projection
    fingerprint: str
    n_outputs: int = 0  # If not 0, the directory is a model's, and the rows are its outputs instead of signatures.
    is_store_shared: bool = True  # If false, only the driver can reach the store, so tasks return their shards to it.

    @classmethod
    def from_model(cls, model: Model) -> Self:
        """Return the reference that computes the outputs of the model's predictor."""
        return cls(model.job, model.location, model.description["fingerprint"], model.require_predictor().n_outputs)

    @property
    def arrays_file(self) -> Location:
        return self.directory / "arrays.npz"

    @property
    def n_columns(self) -> int:
        return self.n_outputs or self.job.n_features

    @property
    def precision(self) -> Precision:
        return "float32" if self.n_outputs else self.job.signatures.precision

    def load_encoder(self) -> LoadedEncoder:
        if self.n_outputs:
            model = load_cached_model(self.directory, f"{self.fingerprint}-{self.n_outputs}")
            return LoadedEncoder(
                model.encoder, model.compactor, model.predictor, self._plan_product(model.require_predictor())
            )
        return LoadedEncoder(Encoder(self.job, self.arrays_file.require_arrays()), Compactor(self.job, self.directory))

    def _plan_product(self, predictor: Predictor) -> ProductRequest | None:
        """Return a request if the network's accelerator pools every part, and its signatures are scored unchanged."""
        job, basis = self.job, predictor.basis.matrix
        requests = list_signature_requests(job)
        parts = tuple(request for request in requests if isinstance(request, PoolingRequest))
        is_unchanged = job.signatures.precision == "float32" and not job.signatures.projection
        is_small_linear_model = job.classifier.kernel == "linear" and basis.n_bytes <= MAX_DEVICE_BASIS_BYTES
        if (
            len(parts) == len(job.parts)
            and is_unchanged
            and is_small_linear_model
            and not job.pools_regions
            and load_network(job.network).is_accelerated
        ):
            return ProductRequest(parts, self.fingerprint, predictor.read_product_rows)
        return None


@dataclass(frozen=True)
class StoreTarget:
    store: SignatureStore
    reference: EncoderReference
    signatures: SignatureStore | None = None  # If the rows are scores: a store whose signatures need no encoding.


class ShardWriter:
    """Assembles a shard from its stored rows that are still valid, and from new ones."""

    def __init__(self, target: StoreTarget, shard: int, row_hashes: Array, previous: ShardRecord | None) -> None:
        self.store, self.reference, self.shard, self.row_hashes = target.store, target.reference, shard, row_hashes
        self.previous = previous if previous and self.store.is_shard_valid(shard, previous) else None
        self.is_current = bool(self.previous and np.array_equal(self.previous.row_hashes, row_hashes))
        self.is_pending = row_hashes != 0
        self.values = np.full((len(row_hashes), self.store.n_features), np.nan, np.float32)
        self.problems: dict[int, str] = {}
        self._seconds: list[float] = []
        self._buffer: dict[int, Array] = {}
        if self.previous:
            self._reuse_rows(self.previous)

    def _reuse_rows(self, previous: ShardRecord) -> None:
        count = min(len(previous.row_hashes), len(self.row_hashes))
        unchanged = np.flatnonzero((previous.row_hashes[:count] == self.row_hashes[:count]) & self.is_pending[:count])
        self.is_pending[unchanged] = False
        self.problems = {row: previous.problems[row] for row in unchanged.tolist() if row in previous.problems}
        if not self.is_current:
            rows = np.setdiff1d(unchanged, [row for row, reason in self.problems.items() if reason != BLANK_REASON])
            self.values[rows] = self.store.matrix.read_rows(self.shard * self.store.shard_rows + rows)

    def score_stored_rows(self, signatures: SignatureStore, stored_rows: Array) -> None:
        """Score the pending rows that `signatures` holds. `stored_rows` is each row's index there, or -1."""
        rows = np.flatnonzero(self.is_pending & (stored_rows >= 0))
        distinct, inverse = np.unique(stored_rows[rows], return_inverse=True)
        if len(rows):
            with suppress(CorruptDataError):  # The images are encoded instead.
                (loaded,) = _load_encoders([self.reference])
                assert loaded.predictor is not None
                blocks = RowSelection(signatures.matrix, distinct).iter_blocks()
                self._set_rows(rows, np.concatenate(list(map(loaded.predictor.compute_outputs, blocks)))[inverse])
                self.is_pending[rows] = False

    def add_row(self, row: int, result: tuple[Array, float] | Exception, loaded: LoadedEncoder) -> None:
        if isinstance(result, Exception):
            self.problems[row] = str(result)
            return
        encoding, seconds = result
        self._seconds.append(seconds)
        if not encoding.any():
            self.problems[row] = BLANK_REASON
        if loaded.predictor or loaded.compactor.matrix.n_rows:  # Only a matrix product gains from a batch.
            self._buffer[row] = encoding
        else:
            self.values[row] = loaded.compute_rows(encoding[None])
        if len(self._buffer) == loaded.compactor.batch_rows:
            self.flush_buffer(loaded)

    def flush_buffer(self, loaded: LoadedEncoder) -> None:
        if rows := list(self._buffer):
            self._set_rows(rows, loaded.compute_rows(np.stack([self._buffer.pop(row) for row in rows])))

    def _set_rows(self, rows: Array | list[int], values: Array) -> None:
        self.values[rows] = values[:, : self.store.n_features]  # A store of test scores has no column for novelty.

    def serialize_shard(self) -> tuple[bytes | None, ShardRecord]:
        """Return the shard's content, or None if it is unchanged, and its record."""
        if self.is_current and self.previous:
            return None, self.previous
        content, digest = self.store.serialize_shard(self.values)
        return content, ShardRecord(
            self.row_hashes, self.problems, digest, None, float(np.median(self._seconds or [0]))
        )


def _load_encoders(references: Sequence[EncoderReference]) -> list[LoadedEncoder]:
    key = tuple((item.directory, item.fingerprint, item.n_outputs, item.job.pools_regions) for item in references)
    return load_once(key, lambda: [reference.load_encoder() for reference in references])


def _load_plain_encoders(references: Sequence[EncoderReference]) -> list[Encoder]:
    return [loaded.encoder for loaded in _load_encoders(references)]


def locate_section_cache(store: Location) -> Location:
    return store / "records/sections"


def build_sample_encoder(references: dict[Location, EncoderReference], root: Location) -> SampleEncoder:
    """`references` are by the location of the store that they fill."""
    load_encoders = partial(_load_plain_encoders, list(references.values()))
    first = next(iter(references.values()))
    caches = list(map(locate_section_cache, references)) if first.is_store_shared else []
    return SampleEncoder(first.job, load_encoders, first.fingerprint, root, caches)


def _encode_image(
    references: Sequence[EncoderReference], features: ImageFeatures, _: object
) -> list[tuple[Array, float]]:
    return [features.time_call(loaded.encode_image) for loaded in _load_encoders(references)]


def _encode_pending_rows(writers: list[ShardWriter], batch: FileBatch, isolate: bool) -> None:
    references = [writer.reference for writer in writers]
    encoders = _load_encoders(references)
    is_pending = np.any([writer.is_pending for writer in writers], axis=0)
    batch = FileBatch(batch.root, batch.table.filter(is_pending[writers[0].row_hashes != 0]))
    requests = [request for loaded in encoders for request in loaded.list_requests()]
    needs_pixels = any(reference.job.kinds - NETWORK_KINDS for reference in references)
    if references[0].job.pools_regions:
        sample_encoder = build_sample_encoder({item.store.location: item.reference for item in writers}, batch.root)
        results = map_images(sample_encoder.encode_sample, batch, isolate)
    else:
        encode_image = partial(_encode_image, references)
        results = map_features(references[0].job, encode_image, batch, isolate, requests, needs_pixels)
    for row, result in zip(np.flatnonzero(is_pending).tolist(), results, strict=True):
        for index, writer in enumerate(writers):
            if writer.is_pending[row]:
                writer.add_row(row, result if isinstance(result, Exception) else result[index], encoders[index])
    for writer, loaded in zip(writers, encoders, strict=True):
        writer.flush_buffer(loaded)


def update_shards(
    targets: Sequence[StoreTarget],
    records: Sequence[ShardRecord | None],
    shard: int,
    row_hashes: Array,
    batch: FileBatch,
    stored_rows: Array,
    isolate: bool = False,
) -> tuple[int, list[tuple[ShardRecord, int, bytes | None]]]:
    """Return `shard`, and each target's new record, number of encoded images, and any content for the driver to write.

    `batch` has an image for each non-zero row hash. The targets' jobs must share their pixel settings.
    `stored_rows` holds each row's index in the first target's `signatures`, or -1.
    """
    writers = [ShardWriter(target, shard, row_hashes, record) for target, record in zip(targets, records, strict=True)]
    if signatures := targets[0].signatures:
        writers[0].score_stored_rows(signatures, stored_rows)
    if pending_writers := [writer for writer in writers if writer.is_pending.any()]:
        _encode_pending_rows(pending_writers, batch, isolate)
    serialized = [writer.serialize_shard() for writer in writers]
    release_worker_slot()
    results = []
    for writer, (content, record) in zip(writers, serialized, strict=True):
        if writer.reference.is_store_shared:
            content, record = None, writer.store.write_shard(shard, content, record)
        results.append((record, int(writer.is_pending.sum()), content))
    return shard, results
