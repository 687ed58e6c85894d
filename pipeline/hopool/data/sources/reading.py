"""Read images' bytes in batches, ahead of their use. A storage error stops the run, and fails no image."""

from collections.abc import Hashable, Iterator
from functools import partial

from hopool.data.sources.base import Content, Row, SourceKind, compute_placeholder_digest
from hopool.data.sources.catalogue import find_row_kind
from hopool.data.sources.large_files import LargeFile
from hopool.data.sources.listing import hash_file_version
from hopool.data.sources.ranges import build_changed_error
from hopool.files import Location, map_with_prefetch, parse_file_size
from hopool.job.fingerprints import compute_digest

__all__ = ["Content", "Row", "compute_digests", "iter_contents", "refresh_versions"]

BATCH_BYTES = 32 * 2**20
BATCH_FILES = 64
BOX_COLUMNS = ("left", "top", "right", "bottom")


def _get_read_key(kind: SourceKind, row: Row) -> Hashable:
    """Rows with equal keys have the same content."""
    return (row["id"], *map(row.get, BOX_COLUMNS)) if kind.reads_regions else row["id"]


def _iter_batches(kind: SourceKind, rows: list[Row]) -> Iterator[list[Row]]:
    """Limit the distinct reads of a batch, so that further boxes of a file that it already reads are free."""
    batch: list[Row] = []
    keys: set[Hashable] = set()
    byte_count = 0
    for row in rows:
        if (key := _get_read_key(kind, row)) not in keys:
            if batch and (byte_count + row["size"] > BATCH_BYTES or len(keys) == BATCH_FILES):
                yield batch
                batch, keys, byte_count = [], set(), 0
            keys.add(key)
            byte_count += row["size"]
        batch.append(row)
    yield batch


def _read_batch(kind: SourceKind, root: Location, rows: list[Row]) -> list[Content]:
    distinct_rows = {_get_read_key(kind, row): row for row in rows}
    contents = dict(zip(distinct_rows, kind.read_rows(root, list(distinct_rows.values())), strict=True))
    for key, row in distinct_rows.items():
        content = contents[key]
        if (
            isinstance(content, bytes)
            and row["digest"]
            and not kind.reads_regions
            and row["digest"] != compute_digest(content)
        ):
            raise build_changed_error(f"{row['id']} in {root}")
    return [contents[_get_read_key(kind, row)] for row in rows]


def iter_contents(root: Location, rows: list[Row]) -> Iterator[Content]:
    """Yield the bytes of each row of one catalogue, verified against its digest where that is known."""
    if rows:
        kind = find_row_kind(root, rows[0])
        for contents in map_with_prefetch(partial(_read_batch, kind, root), _iter_batches(kind, rows)):
            yield from contents


def refresh_versions(root: Location, rows: list[Row]) -> list[Row]:
    """Return `rows` with current sizes and versions if the listing has none, and with 0 for each outdated digest."""
    if not rows or (read_versions := find_row_kind(root, rows[0]).read_versions) is None:
        return rows
    refreshed = []
    for row, version in zip(rows, read_versions(root, rows), strict=True):
        version_hash = hash_file_version(version) if version else 0
        was_read = row["digest"] != compute_placeholder_digest(row["id"], row["stamp"])
        digest = row["digest"] if version and version_hash == row["stamp"] and was_read else 0
        refreshed.append(row | {"size": parse_file_size(version or "0"), "stamp": version_hash, "digest": digest})
    return refreshed


def compute_digests(root: Location, rows: list[Row]) -> list[int]:
    """Return each row's digest, reading only the rows whose digest is 0."""
    contents = iter_contents(root, [row for row in rows if not row["digest"]])

    def compute_row_digest(row: Row) -> int:
        content = next(contents)
        if isinstance(content, bytes):
            return compute_digest(content)
        if isinstance(content, LargeFile):
            return content.compute_digest()
        return compute_placeholder_digest(row["id"], row["stamp"])

    return [row["digest"] or compute_row_digest(row) for row in rows]
