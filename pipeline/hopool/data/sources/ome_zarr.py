"""A source of OME-Zarr images. Each group with `multiscales` metadata is an image, so a plate has one per field."""

import posixpath
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from hopool.data.sources.base import Content, Listing, Row, SourceKind, build_catalogue
from hopool.data.sources.large_files import LargeFile
from hopool.data.sources.listing import FILE_SCHEMA, ZARR_SUFFIX, FileEntry, SourceFiles, hash_file_version
from hopool.files import Location, format_file_version, map_in_threads, parse_json
from hopool.job.settings import DataSettings

ZARR_IMAGE = -3  # in the `archive` column
METADATA_FILES = (".zattrs", "zarr.json")


def _iter_images(store: Location) -> Iterator[FileEntry]:
    """Yield the images in `store`, with paths relative to it. A group inside an image holds masks, and is no image."""
    files = dict(sorted(store.list_tree().items()))
    names = [path for path in files if posixpath.basename(path) in METADATA_FILES]
    images: dict[str, list[tuple[str, dict[str, Any]]]] = {
        posixpath.dirname(name): []
        for name, content in zip(names, store.read_many(names), strict=True)
        if _has_multiscales(parse_json(content))
    }
    for path, info in files.items():
        parts = path.split("/")
        prefixes = ("/".join(parts[:depth]) for depth in range(len(parts)))
        if (image := next((prefix for prefix in prefixes if prefix in images), None)) is not None:
            images[image].append((path, info))
    for image, members in images.items():
        if members:
            versions = str([(path, format_file_version(info)) for path, info in members])
            yield image, sum(info["size"] for _, info in members), hash_file_version(versions)


def _has_multiscales(metadata: Any) -> bool:
    """Zarr format 3 nests the attributes, and OME-Zarr 0.5 nests them again."""
    for key in ("attributes", "ome"):
        metadata = metadata.get(key, metadata) if isinstance(metadata, dict) else {}
    return "multiscales" in metadata


def _list_images(files: SourceFiles, data: DataSettings) -> Listing | None:
    stores = files.select((ZARR_SUFFIX,))["id"].to_pylist()
    listings = map_in_threads(lambda name: sorted(_iter_images(files.directory / name)), stores)
    entries = [
        (f"{name}/{path}".rstrip("/"), size, version)
        for name, images in zip(stores, listings, strict=True)
        for path, size, version in images
    ]
    if not entries:
        return None
    table = pa.table(list(map(list, zip(*entries, strict=True))), schema=FILE_SCHEMA)
    columns = {name: table[name] for name in table.column_names}
    return Listing(files.directory, build_catalogue(len(table), archive=[ZARR_IMAGE] * len(table), **columns), {})


def _read_rows(root: Location, rows: list[Row]) -> list[Content]:
    return [LargeFile(root / row["id"], is_zarr=True) for row in rows]


ZARR_IMAGES = SourceKind(
    "OME-Zarr images", (ZARR_SUFFIX,), _list_images, _read_rows, archive_code=ZARR_IMAGE, overrides_previews=True
)
