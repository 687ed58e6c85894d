"""A source of Parquet files that contain the images' bytes, as Hugging Face stores data sets."""

from array import array
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from hopool.data.sources.base import (
    NO_CONTENT,
    SCHEMA,
    Content,
    Listing,
    Row,
    SourceKind,
    build_archive_listing,
    build_catalogue,
    build_member_id,
    compute_placeholder_digest,
    get_archive_path,
)
from hopool.data.sources.columns import build_image_column_error, find_column, remove_column_credentials
from hopool.data.sources.decoding import UnreadableImageError
from hopool.data.sources.listing import SourceFiles, hash_file_version
from hopool.data.sources.parquet_columns import (
    find_image_columns,
    get_leaf_index,
    list_text_columns,
    read_annotation_columns,
    read_text_columns,
)
from hopool.data.sources.parquet_pages import ValueRange, decompress_range, locate_values
from hopool.data.sources.ranges import ByteRange, build_changed_error, read_byte_ranges
from hopool.errors import RequestError
from hopool.files import Location, parse_file_size
from hopool.job.fingerprints import compute_digest
from hopool.job.settings import DataSettings

PARQUET_SUFFIXES = (".parquet", ".pq")
ID_COLUMN_NAMES = ("file_name", "file_path", "image_path", "image_name", "path", "image_id", "id")
BUFFER_BYTES = 2**20
BATCH_BYTES = 4 * 2**20
MAX_BATCHED_OVERHEAD_BYTES = 2 * 2**20  # A range that exceeds its image by more is read alone, and cached.
# A value that `locate_values` omits has this codec, its row group in `offset`, and its row in that group in `skip`.
UNLOCATED = -1


def open_parquet(file: Any) -> pq.ParquetFile:
    """Read pages on demand, so that memory does not depend on the size of a row group."""
    return pq.ParquetFile(file, buffer_size=BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True)


def _list_parquet_files(files: SourceFiles, data: DataSettings) -> Listing | None:
    if (listing := build_archive_listing(files, PARQUET_SUFFIXES)) is None:
        return None
    largest = listing.root / max(listing.archives, key=lambda path: parse_file_size(listing.archives[path]))
    with largest.translate_errors("read"), largest.open_binary() as file:
        try:
            return listing if find_image_columns(open_parquet(file), data) else None
        except pa.ArrowInvalid:  # Indexing reports it, unless another kind of source takes precedence.
            return listing


def _index_parquet_file(root: Location, path: str, version: str, data: DataSettings) -> pa.Table:
    """Return the catalogue of the file `root / path`, in the order of its rows."""
    location = root / path
    with location.translate_errors("read"), location.open_local_copy() as file:
        try:
            parquet = open_parquet(file)
            if not (leaves := find_image_columns(parquet, data)):
                return SCHEMA.empty_table()
            if data.image_column and not find_column(list(leaves), data.image_column):
                raise build_image_column_error(f"{location} has no column {data.image_column!r}", list(leaves))
            if len(leaves) > 1:
                raise build_image_column_error(f"{location} has {len(leaves)} image columns", list(leaves))
            ((image_column, leaf),) = leaves.items()
            id_columns = _list_id_columns(parquet, image_column, data)
            ids = [build_member_id(path, name) for name in _read_row_names(parquet, id_columns)]
            columns = _locate_images(file, parquet, leaf, ids) | read_annotation_columns(
                parquet, path, id_columns, data
            )
        except (pa.ArrowException, OSError) as error:
            if getattr(error, "errno", None):  # an error of the disk, not of the format
                raise
            raise RequestError(f"{location} is not a readable Parquet file: {error}") from None
    constants = {"archive": len(path), "stamp": hash_file_version(version)}
    columns |= {
        name: pa.repeat(pa.scalar(value, SCHEMA.field(name).type), len(ids)) for name, value in constants.items()
    }
    return build_catalogue(len(ids), id=ids, **columns)


def _list_id_columns(parquet: pq.ParquetFile, image_column: str, data: DataSettings) -> list[str]:
    """Return the columns that may name the images, in order of preference."""
    names = list_text_columns(parquet)
    candidates = (find_column(names, name) for name in (data.id_column, f"{image_column}.path", *ID_COLUMN_NAMES))
    return list(dict.fromkeys(name for name in candidates if name))


def _read_row_names(parquet: pq.ParquetFile, id_columns: list[str]) -> list[str]:
    """Return a unique name for each row. It includes the row's number unless the file's own names are unique."""
    row_count = parquet.metadata.num_rows
    columns = read_text_columns(parquet, "the source", id_columns)[0].values()
    cells = next((cells for cells in columns if pc.any(pc.not_equal(cells, "")).as_py()), None)
    if cells is None:
        return [f"{row:06}" for row in range(row_count)]
    names = [name.replace("\\", "/").lstrip("/") for name in remove_column_credentials(cells).to_pylist()]
    if len(set(names) - {""}) == row_count:
        return names
    parts = (name.rpartition("/") for name in names)
    return [f"{directory}{slash}{row:06}_{name}".rstrip("_") for row, (directory, slash, name) in enumerate(parts)]


def _iter_values(parquet: pq.ParquetFile, row_group: int, leaf: str) -> Iterator[bytes | None]:
    chunk = parquet.metadata.row_group(row_group).column(get_leaf_index(parquet, leaf))
    batch_size = int(np.clip(BATCH_BYTES * chunk.num_values // max(1, chunk.total_uncompressed_size), 1, 256))
    for batch in parquet.iter_batches(batch_size, [row_group], [leaf], use_threads=False):
        column = batch.column(0)
        yield from (column.flatten()[0] if pa.types.is_struct(column.type) else column).to_pylist()


def _locate_images(file: Any, parquet: pq.ParquetFile, leaf: str, ids: list[str]) -> dict[str, pa.Array]:
    """Return the columns of `ValueRange`, `size`, `digest` and `leaf` for every row of the file."""
    leaf_index = get_leaf_index(parquet, leaf)
    is_nullable = parquet.schema.column(leaf_index).max_definition_level > 0
    locations, digests = array("q"), array("Q")
    for row_group in range(parquet.num_row_groups):
        if not (metadata := parquet.metadata.row_group(row_group)).num_rows:
            continue
        ranges = locate_values(file, metadata.column(leaf_index), is_nullable)
        for row, content in enumerate(_iter_values(parquet, row_group, leaf)):
            if content:
                digests.append(compute_digest(content))
                location = ranges.get(digests[-1]) or ValueRange(row_group, 0, 0, row, UNLOCATED)
            else:
                digests.append(compute_placeholder_digest(ids[len(digests)]))
                location = ValueRange(NO_CONTENT, 0, 0, 0, 0)
            locations.extend((len(content or b""), *location))
    types = {"size": pa.int64(), "offset": pa.int64(), "codec": pa.int8()}
    matrix = np.array(locations).reshape(len(ids), -1)
    columns = {
        name: pa.array(values, types.get(name, pa.int32()))
        for name, values in zip(("size", *ValueRange._fields), matrix.T, strict=True)
    }
    if UNLOCATED in np.array(columns["codec"]):
        columns["leaf"] = pa.repeat(pa.scalar(leaf), len(ids))
    return columns | {"digest": pa.array(np.array(digests))}


def _get_byte_range(row: Row) -> ByteRange:
    return ByteRange(get_archive_path(row), row["offset"], row["offset"] + row["stored_size"])


def _decompress_page(root: Location, byte_range: ByteRange, content: bytes, codec: int, decoded_size: int) -> bytes:
    try:
        return decompress_range(content, codec, decoded_size)
    except (OSError, pa.ArrowException):
        raise build_changed_error(root / byte_range.path) from None


@lru_cache(1)
def _read_large_page(root: Location, byte_range: ByteRange, codec: int, decoded_size: int, version_hash: int) -> bytes:
    return _decompress_page(root, byte_range, read_byte_ranges(root, [byte_range])[byte_range], codec, decoded_size)


def _read_located_rows(root: Location, rows: list[Row]) -> dict[str, Content]:
    rows_by_range = defaultdict(list)
    for row in rows:
        rows_by_range[_get_byte_range(row)].append(row)
    small_ranges = [
        _get_byte_range(row) for row in rows if row["stored_size"] - row["size"] <= MAX_BATCHED_OVERHEAD_BYTES
    ]
    stored = read_byte_ranges(root, small_ranges)
    contents: dict[str, Content] = {}
    for byte_range, (first, *others) in sorted(rows_by_range.items()):
        if byte_range in stored:
            decoded = _decompress_page(root, byte_range, stored.pop(byte_range), first["codec"], first["decoded_size"])
        else:
            decoded = _read_large_page(root, byte_range, first["codec"], first["decoded_size"], first["stamp"])
        contents |= {row["id"]: decoded[row["skip"] : row["skip"] + row["size"]] for row in (first, *others)}
    return contents


def _read_row_groups(root: Location, rows: list[Row]) -> dict[str, Content]:
    """Read each row group through PyArrow, up to the last of `rows` in it."""
    row_groups: dict[tuple[str, int, str], dict[int, str]] = defaultdict(dict)
    for row in rows:
        row_groups[get_archive_path(row), row["offset"], row["leaf"]][row["skip"]] = row["id"]
    contents: dict[str, Content] = {row["id"]: b"" for row in rows}
    for (path, row_group, leaf), ids in row_groups.items():
        with (root / path).translate_errors("read"), (root / path).open_binary() as file:
            values = zip(range(max(ids) + 1), _iter_values(open_parquet(file), row_group, leaf), strict=False)
            contents |= {ids[index]: content or b"" for index, content in values if index in ids}
    return contents


def _read_parquet_rows(root: Location, rows: list[Row]) -> list[Content]:
    contents = _read_located_rows(root, [row for row in rows if row["stored_size"]])
    contents |= _read_row_groups(root, [row for row in rows if row["codec"] == UNLOCATED])
    return [
        UnreadableImageError("the row has no image bytes") if row["offset"] == NO_CONTENT else contents[row["id"]]
        for row in rows
    ]


PARQUET_FILES = SourceKind(
    "Parquet files of images",
    PARQUET_SUFFIXES,
    _list_parquet_files,
    _read_parquet_rows,
    _index_parquet_file,
    index_settings=("image_column", "id_column", "split_column", "concept_columns", "box_columns"),
    overrides_previews=True,
)
