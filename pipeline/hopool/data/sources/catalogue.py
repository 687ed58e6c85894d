"""The catalogue of a source: one Arrow table of its images, which stays small at millions of rows.

This module registers the kinds of source, and is the package's interface for listing and indexing them.
"""

from dataclasses import replace

import pyarrow as pa

from hopool.data.sources.archives import ARCHIVES
from hopool.data.sources.arrays import ARRAY_FILES, SINGLE_ARRAY
from hopool.data.sources.base import (
    SCHEMA,
    Listing,
    Row,
    SourceKind,
    build_catalogue,
    find_indices,
    get_archive_path,
    parse_parquet,
    replace_column,
    serialize_parquet,
)
from hopool.data.sources.columns import SourceColumns
from hopool.data.sources.listing import IMAGE_SUFFIXES, ZARR_SUFFIX, SourceFiles, is_image, list_files
from hopool.data.sources.loose import IMAGE_FILES
from hopool.data.sources.ome_zarr import ZARR_IMAGES
from hopool.data.sources.parquet import PARQUET_FILES
from hopool.data.sources.parquet_columns import get_annotation_columns, is_annotation_column
from hopool.data.sources.path_tables import PATH_TABLE, read_table_columns
from hopool.data.sources.sidecars import HAS_SIDECAR, get_sidecar_suffixes, read_sidecars
from hopool.errors import RequestError
from hopool.files import Location, map_in_threads, parse_file_size
from hopool.job.fingerprints import compute_fingerprint
from hopool.job.settings import DataSettings

__all__ = [
    "IMAGE_SUFFIXES",
    "SCHEMA",
    "SOURCE_KINDS",
    "Listing",
    "SourceColumns",
    "build_catalogue",
    "compute_index_fingerprint",
    "find_indices",
    "find_row_kind",
    "index_archive",
    "is_image",
    "list_ids",
    "list_source",
    "parse_parquet",
    "read_sidecars",
    "read_source_columns",
    "replace_column",
    "select_read_columns",
    "serialize_parquet",
]

# In order of precedence, for a source that has files of several kinds
SOURCE_KINDS = [IMAGE_FILES, ZARR_IMAGES, ARCHIVES, PARQUET_FILES, PATH_TABLE, SINGLE_ARRAY, ARRAY_FILES]
MIN_PREVIEW_RATIO = 10  # of the bytes of a data set to the bytes of the previews beside it


def list_source(source: Location, of_arrays: bool = False, data: DataSettings | None = None) -> Listing:
    """List a source of images, or with `of_arrays` a source of stored descriptors. No image is read."""
    data = data or DataSettings()
    kinds = [kind for kind in SOURCE_KINDS if kind.holds_arrays == of_arrays]
    files = list_files(source, sum((kind.suffixes for kind in kinds), get_sidecar_suffixes(data)))
    listings: dict[SourceKind, Listing] = {}
    for kind in kinds:
        if listing := kind.list_images(files, data):
            listings[kind] = listing
            if files.version:
                break
    if not listings:
        raise _build_empty_source_error(files, of_arrays)
    chosen = listings.pop(_choose_kind(listings))
    notes = [
        f"{len(listing.archives or listing.images):,} {kind.description} are not read, since the source mixes formats"
        for kind, listing in listings.items()
    ]
    return replace(chosen, notes=(*chosen.notes, *notes))


def _choose_kind(listings: dict[SourceKind, Listing]) -> SourceKind:
    first_kind, first = next(iter(listings.items()))
    if first.archives or first.has_few_images:
        for kind, listing in listings.items():
            if kind.overrides_previews and listing.byte_count > MIN_PREVIEW_RATIO * first.byte_count:
                return kind
    return first_kind


def _build_empty_source_error(files: SourceFiles, of_arrays: bool) -> RequestError:
    if of_arrays:
        return RequestError(f"{files.source} holds no .npy or .npz files of descriptors")
    if files.source.name.lower().endswith(SINGLE_ARRAY.suffixes):
        return RequestError(f"{files.source} holds arrays, not images: use the preset descriptors or embeddings")
    return RequestError(
        f"{files.source} holds no images (.jpg, .png, .tif and the like), .tar or .zip archives, or Parquet files with "
        "image bytes. For a table of paths or URLs, give the .csv or .parquet file itself as the source; "
        "for .npy files, use the preset descriptors or embeddings"
    )


def list_ids(root: Location, ids: list[str], data: DataSettings | None = None) -> Listing:
    """Return a listing that includes those of `ids` that still exist. Loose files are looked up, not listed."""
    archive_suffixes = tuple(f"{suffix}/" for kind in SOURCE_KINDS if kind.index_archive for suffix in kind.suffixes)
    is_one_file_each = not (data and data.combines_files) and not any(ZARR_SUFFIX in name.lower() for name in ids)
    if is_one_file_each and not root.get_version():
        versions = dict(zip(ids, map_in_threads(lambda name: (root / name).get_version(), ids), strict=True))
        if sizes := {name: parse_file_size(version) for name, version in versions.items() if version}:
            return Listing(root, build_catalogue(len(sizes), id=list(sizes), size=list(sizes.values())), {})
        if not any(suffix in name.lower() for name in ids for suffix in archive_suffixes):
            raise RequestError(f"the images are no longer in {root}")
    return list_source(root, data=data)


def _find_archive_kind(archive: Location) -> SourceKind:
    return next(kind for kind in SOURCE_KINDS if kind.index_archive and archive.name.lower().endswith(kind.suffixes))


def find_row_kind(root: Location, row: Row) -> SourceKind:
    if row["archive"] >= 0:
        return _find_archive_kind(root / get_archive_path(row))
    return next(kind for kind in SOURCE_KINDS if kind.archive_code == row["archive"])


def index_archive(root: Location, path: str, version: str, data: DataSettings) -> pa.Table:
    """Return the catalogue of one of `Listing.archives`."""
    index = _find_archive_kind(root / path).index_archive
    assert index is not None
    return index(root, path, version, data)


def compute_index_fingerprint(root: Location, path: str, version: str, data: DataSettings) -> str:
    """Return the cache key of `index_archive` with these arguments."""
    settings = data.model_dump(include=set(_find_archive_kind(root / path).index_settings), exclude_defaults=True)
    inputs = path, version, data.label_column, data.group_column
    return compute_fingerprint("index", *inputs, settings) if settings else compute_fingerprint("index", *inputs)


def select_read_columns(images: pa.Table) -> pa.Table:
    """Return the columns of a catalogue that reading its images needs."""
    annotations = "label", "group", "split", HAS_SIDECAR
    return images.drop_columns(
        [name for name in images.column_names if name in annotations or is_annotation_column(name)]
    )


def read_source_columns(root: Location, images: pa.Table, data: DataSettings) -> SourceColumns | None:
    """Return the other columns of Parquet files or of a table of paths, or None for any other source."""
    kind = find_row_kind(root, images[:1].to_pylist()[0]) if len(images) else None
    if kind is PATH_TABLE:
        return read_table_columns(root, images, data)
    return get_annotation_columns(root.name, images) if kind is PARQUET_FILES else None
