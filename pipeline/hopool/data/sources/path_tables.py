"""A source that is a table of paths or URLs, so that no directory or bucket is listed.

An id is a cell without its credentials. A task reads a signed URL from the table itself, never from its arguments.
"""

import json
import re
from collections import defaultdict
from dataclasses import replace
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hopool.data.sources.base import (
    MAX_IMAGE_BYTES,
    Content,
    Listing,
    Row,
    SourceKind,
    build_catalogue,
    build_oversize_error,
    compute_placeholder_digest,
    find_indices,
)
from hopool.data.sources.columns import SourceColumns, build_image_column_error, find_column, remove_column_credentials
from hopool.data.sources.decoding import UnreadableImageError
from hopool.data.sources.listing import SourceFiles
from hopool.data.sources.ranges import build_changed_error
from hopool.data.sources.table_files import TABLE_SUFFIXES, DelimitedTable, ParquetTable, is_image_reference, open_table
from hopool.errors import RequestError
from hopool.files import Location, map_in_threads
from hopool.files.filesystems import get_filesystem_class
from hopool.files.urls import remove_url_credentials
from hopool.job.settings import DataSettings

TABLE_ROW = -2  # in the `archive` column
PROBE_COUNT = 20
_AUXILIARY_COLUMN = re.compile(
    r"mask|seg|depth|label|annot|thumb|licen[cs]e|page|landing|author|profile", re.IGNORECASE
)
_URL_SCHEME = r"^(?P<scheme>[A-Za-z][\w+.:-]*)://"
_MISSING_FILE_ERRORS = (FileNotFoundError, NotADirectoryError, IsADirectoryError)


def _choose_path_column(table: ParquetTable | DelimitedTable, data: DataSettings) -> str:
    names = table.column_names
    if data.image_column:
        if column := find_column(names, data.image_column) or find_column(names, f"{data.image_column}.path"):
            return column
        raise build_image_column_error(f"{table.name} has no text column {data.image_column!r}", names)
    candidates = []
    for name, values in table.read_sample().items():
        cells = [value for value in values if isinstance(value, str) and value.strip()]
        if 2 * sum(map(is_image_reference, cells)) > len(cells):
            candidates.append(name)
    candidates = [name for name in candidates if not _AUXILIARY_COLUMN.search(name)] or candidates
    if len(candidates) != 1:
        problem = f"{table.name} has {len(candidates) or 'no'} columns of image paths or URLs"
        raise build_image_column_error(problem, candidates or names)
    return candidates[0]


def _build_ids(cells: pa.Array) -> pa.Array:
    """Remove credentials. URLs that differ in nothing else are told apart by the number of their first row."""
    ids = remove_column_credentials(cells)
    if ids.equals(cells):
        return ids
    first_rows = find_indices(cells, cells)
    is_ambiguous = first_rows != find_indices(ids, ids)
    numbered_ids = pc.binary_join_element_wise(ids, pa.array(first_rows + 1).cast(pa.string()), "#row=")
    return pc.if_else(pc.is_in(ids, ids.filter(is_ambiguous)), numbered_ids, ids)


def _check_references(table: Location, ids: pa.Array) -> None:
    if (row := pc.index(pc.match_substring(ids, "\n"), True).as_py()) >= 0:
        raise RequestError(f"the path in row {row + 1} of {table} spans several lines: close its quotation mark")
    for scheme in pc.unique(pc.struct_field(pc.extract_regex(ids, _URL_SCHEME), "scheme")).drop_null().to_pylist():
        get_filesystem_class(scheme.lower())
    if not table.is_local:
        local_paths = ids.filter(pc.match_substring_regex(ids, r"^([/\\]|(file|local)://)", ignore_case=True))
        if len(local_paths):
            raise RequestError(
                f"the remote table {table} names the local file {local_paths[0].as_py()!r}: "
                "use relative paths or URLs, or copy the table to the local disk"
            )


def _list_table_rows(files: SourceFiles, data: DataSettings) -> Listing | None:
    if not files.version or not files.get_versions(TABLE_SUFFIXES):
        return None
    with open_table(files.source, data.encoding) as table:
        column = _choose_path_column(table, data)
        cells = table.read_columns([column])[column]
    ids = _build_ids(cells)
    _check_references(files.source, ids)
    rows = np.array(pc.sort_indices(ids))
    sorted_ids = ids.take(rows)
    is_first = np.append(True, pc.not_equal(sorted_ids[1:], sorted_ids[:-1]))[: len(rows)]
    rows = rows[is_first & np.array(pc.not_equal(sorted_ids, ""), bool)]
    del sorted_ids
    if not len(rows):
        raise RequestError(f"the column {column!r} of {files.source} is empty")
    images = build_catalogue(len(rows), id=ids.take(rows), archive=np.full(len(rows), TABLE_ROW, np.int32), offset=rows)
    required_files = _find_local_file(files.source, images["id"][:PROBE_COUNT].to_pylist())
    if (is_signed := np.array(pc.not_equal(ids, cells))[rows]).any():
        key = json.dumps([column, data.encoding, files.version])
        indices = pa.array(np.zeros(len(rows), np.int8), mask=~is_signed)
        images = images.append_column("signed_in", pa.DictionaryArray.from_arrays(indices, [key]))
        required_files += (files.source,)
    empty_count = pc.sum(pc.equal(cells, "")).as_py()
    notes = (f"{empty_count:,} rows of {table.name} have no {column!r}, and are left out",) if empty_count else ()
    return Listing(files.source, images, {}, notes, required_files, has_versions=False)


def _find_local_file(table: Location, ids: list[str]) -> tuple[Location, ...]:
    """A worker without the disk would otherwise report each of its images as missing."""
    locations = (_resolve_reference(table, image_id) for image_id in ids)
    return next(((location,) for location in locations if location.is_local and location.get_version()), ())


def read_table_columns(root: Location, images: pa.Table, data: DataSettings) -> SourceColumns:
    """Return the other columns of the table `root`, for its rows that name one of `images`."""
    with open_table(root, data.encoding) as table:
        path_column = _choose_path_column(table, data)
        columns = table.read_columns(table.column_names)
    image_indices = find_indices(_build_ids(columns.pop(path_column)), images["id"].combine_chunks())
    rows = np.flatnonzero(image_indices >= 0)
    columns = {name: remove_column_credentials(cells.take(rows)) for name, cells in columns.items()}
    return SourceColumns(table.name, image_indices[rows], rows + table.first_line, columns, table.class_columns)


@lru_cache(1)
def _read_signed_urls(root: Location, key: str) -> pa.Array:
    column, encoding, _version = json.loads(key)
    with open_table(root, encoding) as table:
        return table.read_columns([column])[column]


def _resolve_reference(table: Location, reference: str) -> Location:
    if re.match(_URL_SCHEME, reference):
        return table.resolve_url(reference)
    path = reference.replace("\\", "/").removeprefix("./")
    if path.startswith("/"):
        return replace(table, path=path)
    directory = table.parent
    while not table.is_local and path.startswith("../"):  # Object storage takes ".." literally.
        directory, path = directory.parent, path.removeprefix("../")
    return directory / path


def _locate_row(root: Location, row: Row) -> Location:
    if not row.get("signed_in"):
        return _resolve_reference(root, row["id"])
    url = "".join(_read_signed_urls(root, row["signed_in"])[row["offset"] :][:1].to_pylist())
    if remove_url_credentials(url) != row["id"].partition("#row=")[0]:
        raise build_changed_error(root)
    return root.resolve_url(url)


def _read_versions(root: Location, rows: list[Row]) -> list[str | None]:
    locations = [_locate_row(root, row) for row in rows]
    if all(location.is_local for location in locations):
        return [location.get_version() for location in locations]
    first_version = locations[0].get_version()
    return [first_version, *map_in_threads(lambda location: location.get_version(refresh=False), locations[1:])]


def _read_table_rows(root: Location, rows: list[Row]) -> list[Content]:
    locations = {row["id"]: _locate_row(root, row) for row in rows if row["size"] <= MAX_IMAGE_BYTES}
    ids_by_filesystem = defaultdict(list)
    for image_id, location in locations.items():
        ids_by_filesystem[location.protocol, location.authority].append(image_id)
    responses: dict[str, bytes | Exception] = {}
    for ids in ids_by_filesystem.values():
        paths, limits = [locations[image_id].fs_path for image_id in ids], [None] * len(ids)
        responses.update(zip(ids, locations[ids[0]].read_paths(paths, limits, limits), strict=True))
    return [
        _to_content(locations[row["id"]], row, responses[row["id"]])
        if row["id"] in locations
        else build_oversize_error()
        for row in rows
    ]


def _to_content(location: Location, row: Row, response: bytes | Exception) -> Content:
    if not isinstance(response, Exception):
        return response
    # A file that disappears after it was digested must not be recorded as failed under that digest.
    if row["digest"] in (0, compute_placeholder_digest(row["id"], row["stamp"])):
        if isinstance(response, _MISSING_FILE_ERRORS):
            return UnreadableImageError("the file does not exist")
        if location.is_local and isinstance(response, PermissionError):
            return UnreadableImageError("permission to read the file is denied")
    with location.translate_errors("read"):
        raise response


PATH_TABLE = SourceKind(
    "tables of paths", (), _list_table_rows, _read_table_rows, archive_code=TABLE_ROW, read_versions=_read_versions
)
