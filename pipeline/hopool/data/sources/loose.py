"""A source with one file for each image: a directory of files, or a single file."""

from dataclasses import replace

import numpy as np
import pyarrow.compute as pc

from hopool.data.sources.base import (
    LOOSE_FILE,
    MAX_IMAGE_BYTES,
    Content,
    Listing,
    Row,
    SourceKind,
    build_catalogue,
    build_oversize_error,
)
from hopool.data.sources.decoding import UnreadableImageError
from hopool.data.sources.large_files import LARGE_FILE_BYTES, TIFF_SUFFIXES, LargeFile
from hopool.data.sources.listing import IMAGE_SUFFIXES, SourceFiles
from hopool.data.sources.sidecars import HAS_SIDECAR, get_sidecar_suffixes
from hopool.files import Location
from hopool.job.settings import DataSettings

_SAMPLE_KEY_SUFFIX = r"\.[^/]*$"


def list_loose_files(files: SourceFiles, suffixes: tuple[str, ...]) -> Listing | None:
    if not len(table := files.select(suffixes)):
        return None
    images = build_catalogue(len(table), **{name: table[name] for name in table.column_names})
    first_ids = table["id"].take(np.flatnonzero(table["size"])[:1]).to_pylist()
    return Listing(files.directory, images, {}, required_files=tuple(files.directory / name for name in first_ids))


def _list_images(files: SourceFiles, data: DataSettings) -> Listing | None:
    """Add the column `has_sidecar` if any image has one, so that `read_sidecars` costs nothing otherwise."""
    listing = list_loose_files(files, IMAGE_SUFFIXES)
    sidecars = files.select(get_sidecar_suffixes(data))["id"]
    if listing is None or not len(sidecars):
        return listing
    image_keys, sidecar_keys = (
        pc.replace_substring_regex(paths, _SAMPLE_KEY_SUFFIX, "") for paths in (listing.images["id"], sidecars)
    )
    has_sidecar = pc.is_in(image_keys, sidecar_keys.combine_chunks())
    if not pc.any(has_sidecar).as_py():
        return listing
    return replace(listing, images=listing.images.append_column(HAS_SIDECAR, has_sidecar))


def read_loose_files(root: Location, rows: list[Row]) -> list[Content]:
    names = [row["id"] for row in rows if row["size"] <= MAX_IMAGE_BYTES and not _is_large_tiff(row)]
    responses = dict(zip(names, root.read_ranges(names, [None] * len(names), [None] * len(names)), strict=True))
    return [_to_content(root, row, responses.get(row["id"])) for row in rows]


def _is_large_tiff(row: Row) -> bool:
    return row["size"] > LARGE_FILE_BYTES and row["id"].lower().endswith(TIFF_SUFFIXES)


def _to_content(root: Location, row: Row, response: bytes | Exception | None) -> Content:
    if response is None:
        return LargeFile(root / row["id"]) if _is_large_tiff(row) else build_oversize_error()
    if not isinstance(response, Exception):
        return response
    if root.is_local and isinstance(response, PermissionError):
        return UnreadableImageError("permission to read the file is denied")
    if isinstance(response, FileNotFoundError) and not (row["stamp"] if root.is_local else row["size"]):
        return UnreadableImageError("the file is a broken link")
    with (root / row["id"]).translate_errors("read"):
        raise response


IMAGE_FILES = SourceKind("image files", IMAGE_SUFFIXES, _list_images, read_loose_files, archive_code=LOOSE_FILE)
