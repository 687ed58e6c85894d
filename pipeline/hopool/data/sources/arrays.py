"""A source of descriptors that a user stored: a file for each image, or one array with a row for each image.

In both cases an image's content is the bytes of a .npy or .npz file, so later stages treat it like any other.
"""

__lazy_modules__ = ["zarr", "hopool.methods.descriptors.layout"]

import io
import zipfile
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import zarr

from hopool.data.sources.base import (
    LOOSE_FILE,
    Content,
    Listing,
    Row,
    SourceKind,
    build_archive_listing,
    build_catalogue,
)
from hopool.data.sources.decoding import UnreadableImageError
from hopool.data.sources.listing import SourceFiles, hash_file_version
from hopool.data.sources.loose import list_loose_files, read_loose_files
from hopool.data.sources.ranges import ByteRange, read_byte_ranges
from hopool.errors import RequestError
from hopool.files import Location
from hopool.job.fingerprints import compute_digest
from hopool.job.settings import DataSettings
from hopool.methods.descriptors.layout import locate_descriptors
from hopool.methods.numerics.arrays import Array, split_range

NUMPY_SUFFIXES = (".npy", ".npz")
ARRAY_SUFFIXES = (*NUMPY_SUFFIXES, ".zarr")
ZARR_METADATA_FILES = ("zarr.json", ".zgroup", ".zarray")
VALUE_NAMES = ("descriptors", "features", "embeddings", "embedding", "signature", "values", "x")
COLUMN_NAMES = {"id": ("id", "ids", "names", "paths"), "label": ("label", "labels", "y"), "group": ("group", "groups")}
POSITION_NAMES = ("xy", "positions")
BLOCK_BYTES = 64 * 2**20


def _find_array(arrays: Any, candidates: tuple[str, ...]) -> str | None:
    """Return the name in `arrays` of the first of `candidates` that is present, ignoring case."""
    names = {name.lower(): name for name in arrays}
    return next((names[candidate] for candidate in candidates if candidate in names), None)


def _find_value_array(arrays: Any) -> str:
    candidates = [name for name in arrays if name.lower() not in sum(COLUMN_NAMES.values(), POSITION_NAMES)]
    if (name := candidates[0] if len(candidates) == 1 else _find_array(arrays, VALUE_NAMES)) is None:
        raise ValueError(f"it holds the arrays {', '.join(arrays) or '(none)'}: name the one to use 'descriptors'")
    return name


def append_positions(values: Any, xy: Any = None, length: int | None = None) -> Array:
    """Return an array (descriptors, length + 2) whose last two columns are each descriptor's position."""
    try:
        descriptors = locate_descriptors(values, xy)
    except ValueError as error:
        hint = "" if xy is None else "; xy is in fractions of the width and height"
        raise UnreadableImageError(f"{error}{hint}") from None
    if length not in (None, actual_length := descriptors.values.shape[1]):
        raise UnreadableImageError(f"its descriptors have {actual_length:,} values, expected {length:,}")
    return np.hstack(descriptors)


def parse_descriptors(content: bytes, length: int | None) -> Array:
    """Return `append_positions` of the descriptors in a .npy or .npz file."""
    if not content.startswith((b"\x93NUMPY", b"PK")):
        raise UnreadableImageError("it is not a .npy or .npz file")
    try:
        values, xy = np.load(io.BytesIO(content)), None
        if not isinstance(values, np.ndarray):
            values, xy = values[_find_value_array(values)], values.get(_find_array(values, POSITION_NAMES) or "xy")
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise UnreadableImageError(f"the file cannot be used: {error}") from None
    return append_positions(values, xy, length)


class _LazyNpyArray:
    """A row-major .npy file, of which only the requested rows are read."""

    def __init__(self, file: Location, shape: tuple[int, ...], dtype: np.dtype, offset: int) -> None:
        self.file, self.shape, self.dtype, self.offset = file, shape, dtype, offset

    def __getitem__(self, rows: Array) -> Array:
        row_size = self.dtype.itemsize * int(np.prod(self.shape[1:]))
        ranges = [
            ByteRange("", self.offset + row_size * int(span[0]), self.offset + row_size * int(span[-1] + 1))
            for span in np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1)
        ]
        contents = read_byte_ranges(self.file, ranges)
        return np.frombuffer(b"".join(map(contents.__getitem__, ranges)), self.dtype).reshape(
            len(rows), *self.shape[1:]
        )


@lru_cache(1)
def _open_arrays(location: Location, version_hash: int) -> dict[str, Any]:
    """Return the arrays by name. A .npz file is loaded completely, since it may be compressed."""
    if location.name.lower().endswith(".zarr"):
        node = zarr.open(location.open_zarr_store(), mode="r")
        return {"values": node} if isinstance(node, zarr.Array) else dict(node.arrays())
    with location.open_binary() as file:
        if location.name.lower().endswith(".npz"):
            return dict(np.load(file))
        is_first_version = np.lib.format.read_magic(file) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
        shape, is_column_major, dtype = read_header(file)
        if not is_column_major and not dtype.hasobject:
            return {"values": _LazyNpyArray(location, shape, dtype, file.tell())}
        file.seek(0)
        return {"values": np.load(file)}


def _serialize_rows(location: Location, version_hash: int, indices: Array) -> list[bytes]:
    """Return each row as a .npy file."""
    with location.translate_errors("read"):
        arrays = _open_arrays(location, version_hash)
        values = np.ascontiguousarray(arrays[_find_value_array(arrays)][indices])
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, np.lib.format.header_data_from_array_1_0(values[0]))
    return [header.getvalue() + row.tobytes() for row in values]


def _read_array_rows(root: Location, rows: list[Row]) -> list[Content]:
    return list(_serialize_rows(root, rows[0]["stamp"], np.array([row["offset"] for row in rows])))


def _read_id_and_label_columns(arrays: Any, row_count: int) -> dict[str, pa.Array]:
    """A row's id is its entry in an array `id`, or else its index."""
    columns = {"id": pa.array(np.arange(row_count)).cast(pa.string())}
    for column, candidates in COLUMN_NAMES.items():
        if name := _find_array(arrays, candidates):
            columns[column] = pa.array(np.ravel(arrays[name][:]).tolist()).cast(pa.string())
            if len(columns[column]) != row_count:
                raise ValueError(f"it has {row_count:,} rows but {len(columns[column]):,} {column}s")
    if len(columns["id"].unique()) < row_count:
        raise ValueError("two rows have the same id")
    return columns


def _index_array(root: Location, path: str, version: str, data: DataSettings) -> pa.Table:
    version_hash = hash_file_version(version)
    try:
        arrays = _open_arrays(root, version_hash)
        values = arrays[_find_value_array(arrays)]
        if values.dtype.kind not in "buif" or not 2 <= len(values.shape) <= 4 or 0 in values.shape:
            raise ValueError(f"it needs numbers with a row for each image, not {values.dtype} of shape {values.shape}")
        count = values.shape[0]
        columns = _read_id_and_label_columns(arrays, count)
    except (ValueError, EOFError, zipfile.BadZipFile, FileNotFoundError, pa.ArrowException) as error:
        raise RequestError(f"{root} cannot be used as descriptors: {error}") from None
    size = values.dtype.itemsize * int(np.prod(values.shape[1:]))
    blocks = (np.arange(span.start, span.stop) for span in split_range(0, count, max(1, BLOCK_BYTES // size)))
    digests = [compute_digest(content) for rows in blocks for content in _serialize_rows(root, version_hash, rows)]
    constants = {"archive": [0] * count, "size": [size] * count, "stamp": [version_hash] * count}
    return build_catalogue(count, **columns, **constants, offset=np.arange(count), digest=digests).sort_by("id")


def _list_single_array(files: SourceFiles, data: DataSettings) -> Listing | None:
    listing = build_archive_listing(files, ARRAY_SUFFIXES) if files.version else None
    if listing and files.source.name.lower().endswith(".zarr"):
        names = [name for name in files.source.list_children() if name in ZARR_METADATA_FILES]
        return replace(listing, required_files=tuple(files.source / name for name in names))
    return listing


def _list_array_files(files: SourceFiles, data: DataSettings) -> Listing | None:
    return list_loose_files(files, NUMPY_SUFFIXES)


SINGLE_ARRAY = SourceKind(
    "arrays", ARRAY_SUFFIXES, _list_single_array, _read_array_rows, _index_array, holds_arrays=True
)
ARRAY_FILES = SourceKind(
    "array files", NUMPY_SUFFIXES, _list_array_files, read_loose_files, archive_code=LOOSE_FILE, holds_arrays=True
)
