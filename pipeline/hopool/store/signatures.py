"""A Zarr group of signatures, with a completion record for each shard.

A row is an image, a box and a flip. Rows are appended and never renumbered. A replaced image's row is rewritten in
place. The row of a deleted or unreadable image reads as NaN, and its `status` says which.
"""

__lazy_modules__ = ["zarr", "zarr.codecs"]

import warnings
from dataclasses import dataclass, replace
from itertools import batched
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import zarr
from zarr.codecs import Crc32cCodec, ZstdCodec

from hopool.errors import RunError
from hopool.files import PARTIAL_SUFFIX, Location, format_file_version, parse_json
from hopool.job.fingerprints import compute_digest
from hopool.methods.numerics.arrays import Array, split_range
from hopool.methods.numerics.precision import Precision
from hopool.store.matrix import CorruptDataError, StoredMatrix, write_files

OK, BLANK, FAILED, DELETED = range(4)
STATUS_NAMES = np.array(["ok", "blank", "failed", "deleted"], object)
COLUMN_CHUNK_ROWS = 65_536
BOX_EDGES = ("left", "top", "right", "bottom")


@dataclass(frozen=True)
class ShardRecord:
    """Written after its shard. A shard is valid only while it matches its record."""

    row_hashes: Array  # 0 for a deleted row
    problems: dict[int, str]  # the reason for each blank or failed row, by its index in the shard
    digest: int
    file_version: str | None
    seconds: float  # the median time per image

    @classmethod
    def parse_json(cls, content: bytes | None) -> Self | None:
        """Return None for a missing or corrupt record."""
        fields = parse_json(content)
        try:
            problems = {int(index): reason for index, reason in fields["problems"].items()}
            return cls(
                np.array(fields["rows"], np.uint64), problems, fields["digest"], fields["stamp"], fields["seconds"]
            )
        except (AttributeError, KeyError, OverflowError, TypeError, ValueError):
            return None

    def to_json(self) -> dict[str, Any]:
        fields = {"rows": self.row_hashes.tolist(), "problems": self.problems, "digest": self.digest}
        return fields | {"stamp": self.file_version, "seconds": self.seconds}


@dataclass(frozen=True)
class SignatureStore:
    location: Location
    n_features: int
    shard_rows: int
    n_rows: int = 0
    precision: Precision = "float32"

    @property
    def matrix(self) -> StoredMatrix:
        location = self.location / "signature"
        return StoredMatrix(location, self.n_rows, self.n_features, self.shard_rows, True, self.precision)

    def _locate_shard(self, shard: int) -> Location:
        return self.matrix.location / f"c/{shard}/0"

    def read_records(self, is_writer: bool = True) -> tuple[dict[int, ShardRecord], set[int]]:
        """Return each shard's record, and the shards whose files are unmodified. A writer deletes partial files."""
        files, directory = self.location.list_tree(), self.location / "records/shards"
        for path in files if is_writer else ():
            if path.endswith(PARTIAL_SUFFIX) and path.startswith(("signature/", "records/shards/")):
                (self.location / path).remove_file()
        records, unmodified = {}, set()
        for names in batched(
            (name for name in directory.list_children() if name.removesuffix(".json").isdecimal()), 256
        ):
            for name, content in zip(names, directory.read_many(names), strict=True):
                if record := ShardRecord.parse_json(content):
                    shard = int(name.removesuffix(".json"))
                    records[shard], info = record, files.get(f"signature/c/{shard}/0")
                    if info and format_file_version(info) == record.file_version:
                        unmodified.add(shard)
        return records, unmodified

    def find_rows(self, row_hashes: Array) -> Array:
        """Return the row that holds the signature of each of `row_hashes`, or -1. Blank and failed rows are absent."""
        records, unmodified = self.read_records(is_writer=False)
        stored_hashes = np.zeros((max(unmodified, default=0) + 1, self.shard_rows), np.uint64)
        for shard in unmodified:
            stored_hashes[shard, : len(records[shard].row_hashes)] = records[shard].row_hashes
            stored_hashes[shard, list(records[shard].problems)] = 0
        rows = pc.index_in(row_hashes, value_set=pa.array(stored_hashes.ravel())).fill_null(-1)
        return np.where(row_hashes == 0, -1, rows)

    def is_shard_valid(self, shard: int, record: ShardRecord) -> bool:
        try:
            content = self._locate_shard(shard).read_bytes() or b""
            return compute_digest(self.matrix.extract_checksums(content, verify=True)) == record.digest
        except CorruptDataError:
            return False

    def serialize_shard(self, values: Array) -> tuple[bytes, int]:
        """Return the shard's content and its digest."""
        (content,) = self.matrix.serialize_block(values).values()
        return content, compute_digest(self.matrix.extract_checksums(content, verify=False))

    def write_shard(self, shard: int, content: bytes | None, record: ShardRecord) -> ShardRecord:
        """Write any new `content`, and then its record. In between, the old record no longer matches the file."""
        if content is not None:
            self._locate_shard(shard).write_bytes(content)
        record = replace(record, file_version=self._locate_shard(shard).get_version())
        (self.location / f"records/shards/{shard}.json").write_json(record.to_json())
        return record

    def write_metadata(self, row_table: pa.Table, statuses: Array, attributes: dict[str, Any]) -> None:
        """Write everything beside the shards that zarr and xarray need, the group's own metadata last."""
        memory_store: dict[str, Any] = {}
        group = zarr.create_group(memory_store, attributes=attributes)
        group.create_group("records")
        columns = {"id": row_table["id"], "status": pa.array(STATUS_NAMES).take(statuses)}
        columns |= {name: row_table[name] for name in (*BOX_EDGES, "flip") if np.any(row_table[name])}
        self.matrix.create_array(
            memory_store,
            "signature",
            dimension_names=("image", "feature"),
            attributes={"coordinates": " ".join(columns)},
        )
        for name, column in columns.items():
            array = group.create_array(
                name,
                shape=(len(row_table),),
                dtype=str if pa.types.is_string(column.type) else np.asarray(column[:0]).dtype,
                chunks=(max(1, min(COLUMN_CHUNK_ROWS, len(row_table))),),
                compressors=[ZstdCodec(), Crc32cCodec()],
                dimension_names=("image",),
                config={"write_empty_chunks": True},
            )
            for rows in split_range(0, len(row_table), COLUMN_CHUNK_ROWS):
                array[rows] = np.asarray(column[rows])
        with warnings.catch_warnings(action="ignore"):  # Zarr warns that this, which xarray expects, is not standard.
            zarr.consolidate_metadata(memory_store)
        files = {key: content.to_bytes() for key, content in memory_store.items()}
        group_metadata = files.pop("zarr.json")
        write_files(self.location, files)
        (self.location / "zarr.json").write_bytes(group_metadata)

    def has_valid_metadata(self) -> bool:
        """Return whether everything that `write_metadata` writes exists and passes its checksums."""
        try:
            stored = open_finished_store(self.location)
            for name in stored.columns:
                for rows in split_range(0, self.n_rows, COLUMN_CHUNK_ROWS):
                    stored.read_column(name, rows)
        except RunError:
            return False
        names = ("signature", "records", *stored.columns)
        return all((self.location / name / "zarr.json").read_json() for name in names)


@dataclass(frozen=True)
class FinishedStore:
    matrix: StoredMatrix
    columns: dict[str, Any]  # the Zarr arrays beside the signatures

    def read_column(self, name: str, rows: Array | slice = slice(None)) -> Array:
        with (self.matrix.location.parent / name).translate_errors("read"):
            return self.columns[name][rows]

    def find_rows(self, *statuses: int) -> Array:
        """Return the rows that have one of `statuses` and are not mirror images."""
        names = self.read_column("status")
        is_selected = np.any([names == STATUS_NAMES[status] for status in statuses], axis=0)
        return np.flatnonzero(is_selected & ~self.read_column("flip") if "flip" in self.columns else is_selected)


def open_finished_store(location: Location) -> FinishedStore:
    with location.translate_errors("read"):
        columns: dict[str, Any] = dict(zarr.open_group(location.open_zarr_store(), mode="r").arrays())
        values = columns.pop("signature")
        for name, column in columns.items():
            if len((location / name / "c").list_children()) < column.nchunks:  # Zarr would read it as the fill value.
                raise CorruptDataError(f"a chunk of {location / name} is missing: repeat the command that wrote it")
    store = SignatureStore(location, values.shape[1], values.shards[0], values.shape[0], values.dtype.name)
    return FinishedStore(store.matrix, columns)
