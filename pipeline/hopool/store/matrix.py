"""A matrix stored as a chunked, checksummed Zarr array.

Zarr writes the metadata. Chunks and shards are assembled here and written as complete files, so a writer never reads or
deletes existing data, knows exactly what it stored, and copies each value once.
"""

__lazy_modules__ = ["zarr", "zarr.codecs"]

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice, pairwise
from typing import Any, Self

import google_crc32c
import numpy as np
import zarr
from numcodecs import blosc
from zarr.codecs import BloscCodec, Crc32cCodec

from hopool.errors import RunError
from hopool.files import Location, map_in_threads, map_with_prefetch
from hopool.methods.classifiers.kernels import KernelName, compute_feature_sums
from hopool.methods.numerics.arrays import Array, round_up, split_range
from hopool.methods.numerics.precision import MISSING, Precision, dequantize, quantize

type ColumnReader = Callable[[slice], Array]  # from a block of columns to its values in some set of rows

BLOCK_COLUMNS = 8192
COMPRESSION_LEVEL = 5
CHECKSUM_BYTES = 4
READ_BATCH_BYTES = 32 * 2**20


class CorruptDataError(RunError):
    """Stored data is missing or fails its checksum."""


@dataclass(frozen=True)
class StoredMatrix:
    """If `sharded`, each block of `block_rows` rows is one file. Otherwise each chunk of rows and columns is."""

    location: Location
    n_rows: int
    n_columns: int
    block_rows: int
    sharded: bool
    precision: Precision = "float32"

    @property
    def block_columns(self) -> int:
        return -(-self.n_columns // max(1, round(self.n_columns / BLOCK_COLUMNS)))

    @property
    def n_column_blocks(self) -> int:
        return -(-self.n_columns // self.block_columns)

    @property
    def n_bytes(self) -> int:
        return self.n_rows * self.n_columns * np.dtype(self.precision).itemsize

    def get_column_blocks(self, start: int = 0, stop: int | None = None) -> list[slice]:
        """Split the columns from `start` to `stop` at the chunks' boundaries."""
        width, stop = self.block_columns, self.n_columns if stop is None else stop
        firsts = range(start // width * width, stop, width)
        return [slice(max(first, start), min(first + width, stop)) for first in firsts]

    def create_array(self, parent: Any, name: str | None = None, **options: Any) -> Any:
        # LZ4 decodes three times as fast as zstd for a third more space, and training reads a store many times.
        return zarr.create_array(
            parent,
            name=name,
            shape=(self.n_rows, self.n_columns),
            dtype=self.precision,
            chunks=(self.block_rows, self.block_columns),
            shards=(self.block_rows, round_up(self.n_columns, self.block_columns)) if self.sharded else None,
            compressors=[BloscCodec(cname="lz4", clevel=COMPRESSION_LEVEL, shuffle="noshuffle"), Crc32cCodec()],
            fill_value=MISSING if self.precision == "int8" else np.nan,
            **options,
        )

    def write_metadata(self) -> None:
        memory_store: dict[str, Any] = {}
        self.create_array(memory_store)
        (self.location / "zarr.json").write_bytes(memory_store["zarr.json"].to_bytes())

    def write_block(self, values: Array, row: int = 0, column: int = 0) -> None:
        write_files(self.location, self.serialize_block(values, row, column))

    def serialize_block(self, values: Array, row: int = 0, column: int = 0) -> dict[str, bytes]:
        """Return the content of each file that stores `values`, whose corner (`row`, `column`) starts a chunk."""
        files = {}
        for rows in split_range(0, len(values), self.block_rows):
            block = (row + rows.start) // self.block_rows
            column_blocks = split_range(0, values.shape[1], self.block_columns)
            chunks = [self._compress_chunk(values[rows, columns]) for columns in column_blocks]
            if self.sharded:
                sizes = np.array([len(chunk) + CHECKSUM_BYTES for chunk in chunks], "<i8")
                shard_index = np.stack([sizes.cumsum() - sizes, sizes], axis=1).tobytes()
                files[f"c/{block}/0"] = _join_with_checksums([*chunks, shard_index])
            else:
                for index, chunk in enumerate(chunks, column // self.block_columns):
                    files[f"c/{block}/{index}"] = _join_with_checksums([chunk])
        return files

    def _compress_chunk(self, values: Array) -> bytes:
        shape = self.block_rows, self.block_columns
        if values.shape != shape:
            values = np.pad(values, [(0, count) for count in np.subtract(shape, values.shape)], constant_values=np.nan)
        stored = np.ascontiguousarray(quantize(values, self.precision))
        return blosc.compress(stored, b"lz4", COMPRESSION_LEVEL, blosc.NOSHUFFLE)

    def read_rows(
        self, rows: Array, columns: slice = slice(None), shard_indexes: dict[int, Array] | None = None
    ) -> Array:
        """Read written `rows`, given in ascending order, as float32. `shard_indexes` is a cache between calls."""
        values = dequantize(self.read_quantized(rows, columns, shard_indexes))
        if np.isnan(values[:, :1]).any():
            raise CorruptDataError(f"rows of {self.location} are missing")
        return values

    def read_quantized(
        self, rows: Array, columns: slice = slice(None), shard_indexes: dict[int, Array] | None = None
    ) -> Array:
        requested, width = range(self.n_columns)[columns], self.block_columns
        column_blocks = range(requested.start // width, -(-requested.stop // width))
        values = np.empty((len(rows), len(requested)), self.precision)
        scratch = np.empty((self.block_rows, width), self.precision)
        row_blocks, first_rows = np.unique(rows // self.block_rows, return_index=True)
        row_spans = list(pairwise([*first_rows, len(rows)]))
        shard_indexes = {} if shard_indexes is None else shard_indexes
        for batch in split_range(0, len(row_blocks), max(1, READ_BATCH_BYTES // (scratch.nbytes * len(column_blocks)))):
            fetched = self._fetch_chunks(row_blocks[batch].tolist(), column_blocks, shard_indexes)
            for (start, stop), chunks in zip(row_spans[batch], fetched, strict=True):
                chunk_rows = slice(None) if stop - start == self.block_rows else rows[start:stop] % self.block_rows
                for index, chunk in zip(column_blocks, chunks, strict=True):
                    left, right = max(requested.start, index * width), min(requested.stop, (index + 1) * width)
                    target = values[start:stop, left - requested.start : right - requested.start]
                    is_direct = target.shape == scratch.shape and target.flags.c_contiguous
                    blosc.decompress(self._verify_checksum(chunk), target if is_direct else scratch)
                    if not is_direct:
                        target[:] = scratch[chunk_rows, left - index * width : right - index * width]
        return values

    def is_valid(self) -> bool:
        try:
            for columns in self.get_column_blocks() if self.n_rows else ():
                self.read_quantized(np.arange(self.n_rows), columns)
        except CorruptDataError:
            return False
        return True

    def extract_checksums(self, shard: bytes, verify: bool) -> bytes:
        """Return the checksums of a shard's chunks. They identify its content at a tenth of the cost of a hash."""
        chunks = self._split_shard(np.frombuffer(shard, np.uint8))
        for chunk in chunks if verify else ():
            self._verify_checksum(chunk)
        return b"".join(chunk[-CHECKSUM_BYTES:].tobytes() for chunk in chunks)

    def _fetch_chunks(
        self, row_blocks: list[int], column_blocks: range, shard_indexes: dict[int, Array]
    ) -> list[list[Array]]:
        """Return the chunks of each block of rows, in one round of requests.

        Zarr's own reader requests a shard's index and then each chunk, on every read, which is three times as slow.
        """
        if not self.sharded:
            names = [f"c/{block}/{index}" for block in row_blocks for index in column_blocks]
            files = iter(self._fetch_ranges([(name, None, None) for name in names]))
            return [list(islice(files, len(column_blocks))) for _ in row_blocks]
        if len(column_blocks) == self.n_column_blocks:
            shards = self._fetch_ranges([(f"c/{block}/0", None, None) for block in row_blocks])
            return list(map(self._split_shard, shards))
        uncached = [block for block in row_blocks if block not in shard_indexes]
        tails = self._fetch_ranges([(f"c/{block}/0", -self._shard_index_bytes, None) for block in uncached])
        shard_indexes.update(zip(uncached, map(self._parse_shard_index, tails), strict=True))
        extents = [shard_indexes[block][column_blocks.start : column_blocks.stop] for block in row_blocks]
        ranges = [
            (f"c/{block}/0", int(extent[:, 0].min()), int(extent.sum(axis=1).max()))
            for block, extent in zip(row_blocks, extents, strict=True)
        ]
        return [
            [content[offset - start : offset - start + size] for offset, size in extent]
            for content, extent, (_, start, _) in zip(self._fetch_ranges(ranges), extents, ranges, strict=True)
        ]

    @property
    def _shard_index_bytes(self) -> int:
        """A shard ends with a 64-bit offset and size for each chunk."""
        return 16 * self.n_column_blocks + CHECKSUM_BYTES

    def _parse_shard_index(self, shard: Array) -> Array:
        return self._verify_checksum(shard[-self._shard_index_bytes :]).view("<i8").reshape(-1, 2)

    def _split_shard(self, shard: Array) -> list[Array]:
        return [shard[offset : offset + size] for offset, size in self._parse_shard_index(shard)]

    def _fetch_ranges(self, ranges: Sequence[tuple[str, int | None, int | None]]) -> list[Array]:
        """Return each (file, start, end) as a uint8 array, which can be sliced without a copy."""
        responses: list[Any] = self.location.read_ranges(*zip(*ranges, strict=True)) if ranges else []
        for (name, _, _), response in zip(ranges, responses, strict=True):
            if isinstance(response, Exception):
                raise CorruptDataError(f"cannot read {self.location / name}: {response}") from response
        return [np.frombuffer(response, np.uint8) for response in responses]

    def _verify_checksum(self, content: Array) -> Array:
        """Return `content` without its trailing checksum."""
        body = content[:-CHECKSUM_BYTES]
        if not len(body) or _compute_checksum(body) != content[-CHECKSUM_BYTES:].tobytes():
            raise CorruptDataError(f"a chunk of {self.location} fails its checksum")
        return body


def _compute_checksum(body: bytes | Array) -> bytes:
    return google_crc32c.value(body).to_bytes(CHECKSUM_BYTES, "little")


def _join_with_checksums(bodies: list[bytes]) -> bytes:
    return b"".join(part for body in bodies for part in (body, _compute_checksum(body)))


def write_files(directory: Location, files: dict[str, bytes]) -> None:
    map_in_threads(lambda name: (directory / name).write_bytes(files[name]), list(files))


@dataclass(frozen=True)
class RowSelection:
    """Rows of a stored matrix, in ascending order."""

    matrix: StoredMatrix
    indices: Array
    shard_indexes: dict[int, Array] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, rows: slice | Array) -> Self:
        return replace(self, indices=self.indices[rows])

    def read_columns(self, columns: slice) -> Array:
        return self.matrix.read_rows(self.indices, columns, self.shard_indexes)

    def iter_blocks(self) -> Iterator[Array]:
        """Yield complete rows, one shard at a time."""
        boundaries = np.flatnonzero(np.diff(self.indices // self.matrix.block_rows)) + 1
        return map_with_prefetch(self.matrix.read_rows, np.split(self.indices, boundaries))


class CachedMatrix:
    """All rows of a stored matrix: in memory after the first read if they fit in `max_bytes`, else read each time."""

    def __init__(self, matrix: StoredMatrix, max_bytes: int) -> None:
        self.matrix, self.fits_in_memory = matrix, matrix.n_bytes <= max_bytes
        self._rows = RowSelection(matrix, np.arange(matrix.n_rows))
        self._values: Array | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A pickle includes the values if they fit in memory, so that it does not depend on the directory."""
        self._load_values()
        return vars(self)

    def read_columns(self, columns: slice) -> Array:
        self._load_values()
        return self._rows.read_columns(columns) if self._values is None else dequantize(self._values[:, columns])

    def _load_values(self) -> None:
        if self._values is None and self.fits_in_memory:
            self._values = self.matrix.read_quantized(self._rows.indices)


def sum_over_blocks(kernel: KernelName, left: ColumnReader, right: ColumnReader | None, blocks: list[slice]) -> Array:
    """Return the kernel's sums over `blocks` of columns between two sets of rows, or within `left`."""

    def read_block(columns: slice) -> tuple[Array, Array]:
        values = left(columns)
        return values, values if right is None else right(columns)

    total: Any = np.float64(0)
    for left_values, right_values in map_with_prefetch(read_block, blocks):
        total = total + compute_feature_sums(kernel, left_values, right_values)
    return total
