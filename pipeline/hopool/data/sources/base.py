"""The catalogue's schema, and the interface that each kind of source implements."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from hopool.data.sources.decoding import UnreadableImageError
from hopool.data.sources.large_files import LARGE_FILE_BYTES, LargeFile
from hopool.data.sources.listing import SourceFiles
from hopool.files import Location, parse_file_size
from hopool.job.fingerprints import compute_digest
from hopool.job.settings import DataSettings
from hopool.methods.numerics.arrays import Array

type Row = dict[str, Any]  # a row of the catalogue, optionally with a box: left, top, right, bottom
type Content = bytes | LargeFile | UnreadableImageError

MAX_IMAGE_BYTES = 2_000_000_000
FEW_IMAGES = 32
FEW_BYTES = 500_000
MAX_IMAGES_SCANNED_LOCALLY = 5000
LOOSE_FILE = -1  # in the `archive` column
NO_CONTENT = -1  # in the `offset` column: the archive names the image but does not contain it
SCHEMA = pa.schema(
    {
        "id": pa.string(),
        "archive": pa.int32(),  # the length of the id's prefix that names the archive, or a negative `archive_code`
        "offset": pa.int64(),
        "size": pa.int64(),
        "deflated": pa.bool_(),
        "stamp": pa.int64(),  # the hash of the file version
        "digest": pa.uint64(),  # of the content; 0 until it has been read
        "label": pa.string(),  # from a sidecar file
        "group": pa.string(),
    }
)
_DEFAULTS = {"archive": LOOSE_FILE, "offset": 0, "size": 0, "deflated": False, "stamp": 0, "digest": 0}


@dataclass(frozen=True)
class Listing:
    """What is known of a source before any image is read. An archive is any file that contains several images."""

    root: Location  # the directory or file that ids are relative to
    images: pa.Table  # the catalogue; empty if there are archives, which must be indexed first
    archives: dict[str, str]  # the file version of each archive, by its path relative to `root`
    notes: tuple[str, ...] = ()
    required_files: tuple[Location, ...] = ()  # files that exist, which show whether a worker can access the source
    has_versions: bool = True  # If false, `size` and `stamp` are 0 until `refresh_versions`.

    @property
    def byte_count(self) -> int:
        return sum(map(parse_file_size, self.archives.values())) + (pc.sum(self.images["size"]).as_py() or 0)

    @property
    def has_few_images(self) -> bool:
        return not self.archives and len(self.images) <= FEW_IMAGES

    @property
    def has_large_images(self) -> bool:
        return (pc.max(self.images["size"]).as_py() or 0) > LARGE_FILE_BYTES

    @property
    def is_quick_to_encode(self) -> bool:
        """Whether encoding every image takes less time than starting a cluster."""
        is_few = self.has_few_images and not self.has_large_images
        return is_few or (self.has_versions and self.byte_count <= FEW_BYTES)

    @property
    def is_quick_to_scan(self) -> bool:
        return self.is_quick_to_encode or (len(self.archives) < 2 and len(self.images) < MAX_IMAGES_SCANNED_LOCALLY)


@dataclass(frozen=True)
class SourceKind:
    """How to recognise, index and read one kind of source. `catalogue.SOURCE_KINDS` registers it.

    Attributes
    ----------
    description
        A plural noun for messages.
    suffixes
        The suffixes of the files that it needs listed.
    list_images
        `(files, data)`: return the listing, or None if the source is not of this kind.
    read_rows
        `(root, rows)`: return the content of each row, which has every column that this kind added to `SCHEMA`.
    index_archive
        `(root, path, version, data)`: return the catalogue of one of `Listing.archives`, with digests.
    index_settings
        The keys of `data`, besides `label_column` and `group_column`, that `index_archive` depends on.
    archive_code
        For a kind without archives, the negative value that its rows have in the `archive` column.
    read_versions
        `(root, rows)`: return each row's file version, or None if it is missing. For a kind that lists no versions.
    reads_regions
        If false, `read_rows` returns complete files, and is called with one row for all the boxes of a file.
        If true, it is called with every box, and may return different content for each.
    holds_arrays
        Whether its contents are stored descriptors, not images.
    overrides_previews
        Whether it is read in preference to a few much smaller images or archives beside it.
    """

    description: str
    suffixes: tuple[str, ...]
    list_images: Callable[[SourceFiles, DataSettings], Listing | None]
    read_rows: Callable[[Location, list[Row]], list[Content]]
    index_archive: Callable[[Location, str, str, DataSettings], pa.Table] | None = None
    index_settings: tuple[str, ...] = ()
    archive_code: int | None = None
    read_versions: Callable[[Location, list[Row]], list[str | None]] | None = None
    reads_regions: bool = False
    holds_arrays: bool = False
    overrides_previews: bool = False


def build_catalogue(count: int, **columns: Any) -> pa.Table:
    """Return a table of `count` rows. Omitted columns of `SCHEMA` get defaults, and other columns are appended."""
    standard = {
        field.name: columns.pop(field.name)
        if field.name in columns
        else pa.repeat(pa.scalar(_DEFAULTS.get(field.name), field.type), count)
        for field in SCHEMA
    }
    table = pa.table(standard, SCHEMA)
    for name, column in columns.items():
        table = table.append_column(name, column)
    return table


def build_archive_listing(files: SourceFiles, suffixes: tuple[str, ...]) -> Listing | None:
    """Return a listing whose archives are the files with one of `suffixes`, or None if there are none."""
    if not (versions := files.get_versions(suffixes)):
        return None
    required_file = files.source / next(iter(versions))
    return Listing(files.source, SCHEMA.empty_table(), versions, required_files=(required_file,))


def build_member_id(archive_path: str, member_name: str) -> str:
    """`archive_path` is empty if the archive is the source itself."""
    return f"{archive_path}/{member_name}" if archive_path else member_name


def get_archive_path(row: Row) -> str:
    return row["id"][: row["archive"]]


def compute_placeholder_digest(image_id: str, version_hash: int = 0) -> int:
    """Return the digest of an image that cannot be read. It equals no other image's, and changes with the version."""
    return compute_digest(f"{image_id} {version_hash}".encode())


def build_oversize_error() -> UnreadableImageError:
    return UnreadableImageError(f"the file is larger than {MAX_IMAGE_BYTES:,} bytes")


def find_indices(values: Any, known: Any) -> Array:
    """Return the first index in `known` of each value, or -1."""
    return np.array(pc.index_in(values, value_set=known, skip_nulls=True).fill_null(-1))


def replace_column(table: pa.Table, name: str, values: Any) -> pa.Table:
    return table.set_column(table.schema.get_field_index(name), table.schema.field(name), [values])


def serialize_parquet(table: pa.Table) -> bytes:
    buffer = io.BytesIO()
    pq.write_table(table, buffer, compression="zstd", write_page_checksum=True)
    return buffer.getvalue()


def parse_parquet(content: bytes | None) -> pa.Table | None:
    """Return the table, or None if `content` is None or corrupt."""
    try:
        return pq.ParquetFile(pa.BufferReader(content or b""), page_checksum_verification=True).read(use_threads=False)
    except (pa.ArrowException, OSError):
        return None
