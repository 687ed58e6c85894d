"""Bring stores up to date with their images."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa

from hopool.data.sources.catalogue import find_indices, parse_parquet, serialize_parquet
from hopool.errors import BLANK_REASON, RunError
from hopool.execution.executors import Task
from hopool.files import Location
from hopool.job.fingerprints import compute_digest
from hopool.job.settings import Job
from hopool.methods.numerics.arrays import Array, split_range
from hopool.stages.regions import iter_sections
from hopool.stages.scan import Source
from hopool.stages.shards import (
    EncoderReference,
    StoreTarget,
    build_sample_encoder,
    locate_section_cache,
    update_shards,
)
from hopool.stages.views import Views
from hopool.store.directories import FORMAT_VERSION, OutputDirectory
from hopool.store.exports import Problem
from hopool.store.matrix import CorruptDataError, RowSelection
from hopool.store.signatures import BLANK, BOX_EDGES, DELETED, FAILED, OK, ShardRecord, SignatureStore

MAX_SHARD_BYTES = 32 * 2**20
MAX_TASK_BYTES = 96 * 2**20  # of all the shards that one task writes
ALWAYS_ALLOWED_FAILURES = 10
MAX_POOLED_SHARD_ROWS = 16


@dataclass(frozen=True)
class EncodedRows:
    """The outcome of encoding some views into one store."""

    store: SignatureStore
    rows: Array  # each view's row in the store
    statuses: Array  # each view's status
    problems: list[Problem]
    n_encoded: int
    n_deleted: int
    seconds_per_image: float  # the median, as if no work had been shared with other stores

    def find_usable(self, mask: Array | bool = True) -> Array:
        """Return the views in `mask` that are neither failed nor blank, in the store's order."""
        indices = np.flatnonzero((self.statuses == OK) & mask)
        return indices[np.argsort(self.rows[indices])]

    def select_rows(self, indices: Array) -> RowSelection:
        """Return the stored rows of views that are listed in the store's order."""
        return RowSelection(self.store.matrix, self.rows[indices])

    def read_values(self, indices: Array) -> Array:
        """Read the stored rows of views that are listed in any order."""
        rows = self.rows[indices]
        return self.store.matrix.read_rows(np.sort(rows))[np.argsort(np.argsort(rows))]


def choose_shard_rows(job: Job, n_rows: int, n_columns: int | None = None) -> int:
    """A shard must fit in memory and take at most a minute, and a small job still needs enough shards to share."""
    max_for_time = 1024 if job.full_length < 2**15 and not job.uses_network else 256
    if job.pools_regions:
        max_for_time = int(np.clip(n_rows // 32, 1, MAX_POOLED_SHARD_ROWS))
    max_for_memory = MAX_SHARD_BYTES // (4 * (n_columns or job.n_features))
    shard_count = 32 if job.uses_network else 256  # A network needs batches. Other jobs need a task for each worker.
    return job.limits.shard_rows or max(1, min(max_for_memory, max(8, -(-n_rows // shard_count)), max_for_time))


def _open_stores(references: dict[Location, EncoderReference], n_rows: int) -> list[StoreTarget]:
    """New stores get one shard size, so that one task can write to all of them."""
    row_bytes = sum(4 * reference.n_columns for reference in references.values())
    sizes = [choose_shard_rows(reference.job, n_rows, reference.n_columns) for reference in references.values()]
    targets = []
    for location, reference in references.items():
        directory = OutputDirectory(location, "store")
        marker = directory.ensure_marker()
        if not {"made_by", "shard_rows"} <= marker.keys():
            (directory.records_directory / "shards").remove_tree()  # Any shards have an unknown size and encoder.
            marker = {"made_by": reference.fingerprint, "shard_rows": min(*sizes, max(1, MAX_TASK_BYTES // row_bytes))}
            directory.update_marker(**marker)
        store = SignatureStore(location, reference.n_columns, marker["shard_rows"], 0, reference.precision)
        targets.append(StoreTarget(store, reference))
    return targets


class StoreUpdate:
    """Compares what a store holds with what it should hold, to find its pending shards. Creating it writes nothing."""

    def __init__(self, target: StoreTarget, source: Source, requested: Views, verify: bool) -> None:
        self.source, self.requested, self.shard_rows = source, requested, target.store.shard_rows
        self._row_file = target.store.location / "records/rows.parquet"
        self.row_table, self.views, self.requested_rows, self._has_new_rows = self._append_new_rows()
        self.target = replace(target, store=replace(target.store, n_rows=len(self.row_table)))
        source.ensure_digests(self.views.images[self.views.images >= 0])  # Rows that are not requested stay too.
        # The index -1, of an image that has left the source, selects the appended zero.
        digests = np.append(source.digests, np.uint64(0))[self.views.images]
        self.row_hashes = np.where(digests == 0, np.uint64(0), self.views.hash_rows(digests))
        self.content_digest = compute_digest(self.row_hashes.tobytes())
        self.records, unmodified_shards = self.target.store.read_records()
        self.stored_hashes = np.zeros_like(self.row_hashes)
        for shard, record in self.records.items():
            shard_hashes = self.stored_hashes[shard * self.shard_rows :][: len(record.row_hashes)]
            shard_hashes[:] = record.row_hashes[: len(shard_hashes)]
        self.is_stale = self.stored_hashes != self.row_hashes
        n_shards = -(-len(self.row_hashes) // self.shard_rows)
        self.is_pending = verify | ~np.isin(np.arange(n_shards), list(unmodified_shards))
        self.is_pending[np.flatnonzero(self.is_stale) // self.shard_rows] = True
        rows_to_encode = np.flatnonzero(self.is_stale & (self.row_hashes != 0))
        self.pending_counts = np.bincount(rows_to_encode // self.shard_rows, minlength=n_shards)
        self.records = {shard: record for shard, record in self.records.items() if shard < n_shards}
        self.n_alive = int(np.count_nonzero(self.row_hashes))
        self.n_failed = sum(_count_failures(r) for shard, r in self.records.items() if not self.is_pending[shard])
        self.n_encoded = self.n_repaired = 0
        self.signature_rows = np.full(len(self.row_hashes), -1)

    def use_signatures(self, signatures: SignatureStore, requested_rows: Array) -> None:
        """Compute scores from `signatures`, in which `requested_rows` is each requested view's row, or -1."""
        self.target = replace(self.target, signatures=signatures)
        self.signature_rows[self.requested_rows] = requested_rows

    def _append_new_rows(self) -> tuple[pa.Table, Views, Array, bool]:
        """Return the row table with new rows appended, its rows' views, the requested rows, and whether any is new."""
        table = parse_parquet(self._row_file.read_bytes()) or self._build_row_table(self.requested[:0])
        images = find_indices(table["id"], self.source.ids)
        views = _get_table_views(table, images)
        rows = find_indices(self.requested.hash_rows(self.requested.images), pa.array(views.hash_rows(images)))
        if (is_new := rows < 0).any():
            new_views = self.requested[is_new]
            rows[is_new] = len(table) + np.arange(len(new_views))
            table = pa.concat_tables([table, self._build_row_table(new_views)])
            views = _get_table_views(table, np.append(images, new_views.images))
        return table, views, rows, bool(is_new.any())

    def _build_row_table(self, views: Views) -> pa.Table:
        return pa.table({"id": self.source.ids.take(views.images), **views.to_columns()})

    def save_row_table(self) -> None:
        if self._has_new_rows:
            self._row_file.write_bytes(serialize_parquet(self.row_table))

    def add_record(self, shard: int, record: ShardRecord, n_encoded: int) -> None:
        if self.is_pending[shard]:
            self.n_failed += _count_failures(record)
        self.records[shard] = record
        self.n_encoded += n_encoded
        self.n_repaired += int(n_encoded > self.pending_counts[shard])
        self._check_failures()

    def _collect_reasons(self) -> dict[int, str]:
        return {
            shard * self.shard_rows + row: reason
            for shard, record in self.records.items()
            for row, reason in record.problems.items()
        }

    def _check_failures(self) -> None:
        allowed = max(ALWAYS_ALLOWED_FAILURES, self.target.reference.job.limits.failed_share * self.n_alive)
        if self.n_failed > allowed or self.n_failed >= self.n_alive:
            row, reason = next(entry for entry in self._collect_reasons().items() if entry[1] != BLANK_REASON)
            advice = "; to continue without them, raise limits.failed_share" if self.n_failed < self.n_alive else ""
            name = self.row_table["id"][row].as_py()
            raise RunError(f"{self.n_failed:,} of {self.n_alive:,} images failed, such as {name}: {reason}{advice}")

    def finish_store(self) -> EncodedRows:
        self._check_failures()
        store, reasons = self.target.store, self._collect_reasons()
        statuses = np.where(self.row_hashes == 0, DELETED, OK).astype(np.int8)
        statuses[list(reasons)] = [BLANK if reason == BLANK_REASON else FAILED for reason in reasons.values()]
        directory = OutputDirectory(store.location, "store")
        if directory.ensure_marker().get("described") != self.content_digest or not store.has_valid_metadata():
            attributes = {"hopool_format": FORMAT_VERSION, "made_by": self.target.reference.fingerprint}
            store.write_metadata(self.row_table, statuses, attributes)
            directory.update_marker(described=self.content_digest, n_alive=self.n_alive)
        if self.target.reference.job.pools_regions:
            locate_section_cache(store.location).remove_tree()
        statuses = statuses[self.requested_rows]
        problem_rows = self.requested_rows[(statuses != OK) & ~self.requested.flips]
        problem_ids = self.row_table["id"].take(problem_rows).to_pylist()
        problems = sorted(map(Problem, problem_ids, (reasons[row] for row in problem_rows)))
        n_deleted = int((self.is_stale & (self.row_hashes == 0)).sum())
        if self.n_repaired:
            self.source.context.add_note(f"{self.n_repaired:,} corrupt shards were rebuilt")
        if n_deleted:
            self.source.context.add_note(f"{n_deleted:,} stored images are no longer in the source")
        seconds = float(np.median([record.seconds for record in self.records.values() if record.seconds] or [0]))
        return EncodedRows(store, self.requested_rows, statuses, problems, self.n_encoded, n_deleted, seconds)


def _get_table_views(table: pa.Table, images: Array) -> Views:
    boxes = np.stack([table[edge] for edge in BOX_EDGES], axis=1) if np.any(table["right"]) else None
    return Views.from_images(images, boxes, np.array(table["flip"]))


def _count_failures(record: ShardRecord) -> int:
    return sum(reason != BLANK_REASON for reason in record.problems.values())


def plan_updates(
    references: dict[Location, EncoderReference], source: Source, views: Views, verify: bool = False
) -> list[StoreUpdate]:
    """The references' jobs must share their pixel settings. With `verify`, every shard will be read and checked."""
    return [StoreUpdate(target, source, views, verify) for target in _open_stores(references, len(views))]


def apply_updates(updates: Sequence[StoreUpdate]) -> list[EncodedRows]:
    """Encode only new and changed images. Stores whose shards hold the same rows are filled by the same tasks."""
    groups = defaultdict(list)
    for update in updates:
        update.save_row_table()
        if update.is_pending.any():
            groups[update.shard_rows, update.content_digest].append(update)
    for group in groups.values():
        _write_pending_shards(group)
    return [update.finish_store() for update in updates]


def encode_views(
    location: Location, reference: EncoderReference, source: Source, views: Views, verify: bool = False
) -> EncodedRows:
    """Bring the store at `location` up to date for `views`."""
    return apply_updates(plan_updates({location: reference}, source, views, verify))[0]


def retry_after_repair[Encoded, Result](encode: Callable[..., Encoded], consume: Callable[[Encoded], Result]) -> Result:
    """Return `consume(encode())`. On `CorruptDataError`, retry once with `encode(verify=True)`, which repairs it."""
    encoded = encode()
    try:
        return consume(encoded)
    except CorruptDataError:
        return consume(encode(verify=True))


def _encode_large_samples(updates: Sequence[StoreUpdate]) -> None:
    """Give each section of a large sample its own task, so that the task of its shard only pools their results."""
    first, source = updates[0], updates[0].source
    is_stale = np.any([update.is_stale for update in updates], axis=0)
    views = first.views[is_stale & (first.row_hashes != 0) & (first.signature_rows < 0)]
    references = {update.target.store.location: update.target.reference for update in updates}
    encoder = build_sample_encoder(references, source.root)
    batches = (source.select_batch(views[span]) for span in split_range(0, len(views), 1024))
    if sections := list(iter_sections(encoder.job, batches, min_count=2)):
        tasks = (partial(encoder.cache_section, section) for section in sections)
        list(source.context.run_stage("encode large samples", tasks, [1] * len(sections), "sections", True))


def _write_pending_shards(updates: Sequence[StoreUpdate]) -> None:
    first, context = updates[0], updates[0].source.context
    if first.target.reference.job.pools_regions and first.target.reference.is_store_shared:
        _encode_large_samples(updates)
    targets = [update.target for update in updates]
    counts = np.max([update.pending_counts for update in updates], axis=0)

    def make_task(shard: int) -> Task:
        rows = slice(shard * first.shard_rows, (shard + 1) * first.shard_rows)
        batch = first.source.select_batch(first.views[rows][first.row_hashes[rows] != 0])
        records = [update.records.get(shard) for update in updates]
        return partial(
            update_shards, targets, records, shard, first.row_hashes[rows], batch, first.signature_rows[rows]
        )

    stage = "score" if first.target.reference.n_outputs else "encode"
    if not any(update.is_stale.any() for update in updates):
        stage = "check signatures"
    tasks = map(make_task, np.flatnonzero(np.any([update.is_pending for update in updates], axis=0)).tolist())
    context.executor.start_workers()
    with context.track_stage(stage, int(counts.sum()), "images"):
        for shard, results in context.executor.map_tasks(stage, tasks, reads_images=True, ordered=False):
            for update, (record, n_encoded, content) in zip(updates, results, strict=True):
                if content is not None:
                    record = update.target.store.write_shard(shard, content, record)
                update.add_record(shard, record, n_encoded)
            context.progress.failed = first.n_failed
            context.progress.done += int(counts[shard])
