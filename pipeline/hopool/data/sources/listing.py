"""List the files of a source, without hidden files and without hopool's own output directories."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import batched
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from hopool.errors import RequestError
from hopool.files import Location, format_file_version, parse_file_size
from hopool.job.fingerprints import compute_digest

type FileEntry = tuple[str, int, int]  # relative path, size, version hash

# Formats that cannot be decoded are listed too, so that they are reported as failed and not silently skipped.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".tif", ".tiff", ".bmp", ".gif", ".webp", ".avif", ".jp2"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".heic", ".heif", ".dcm", ".dng", ".cr2", ".nef", ".arw", ".czi", ".nd2", ".jxl"),
    *(".svs", ".btf"),
)
ZARR_SUFFIX = ".zarr"  # A directory with this suffix is listed as one empty file.
_ZARR_PREFIX = re.compile(r"(?i).*?\.zarr(?=/)")
SYSTEM_DIRECTORIES = ("__macosx", "__pycache__", "@eadir", "$recycle.bin")
OUTPUT_MARKERS = ("run.json", "records/store.json")  # relative to the output directory
FILE_SCHEMA = pa.schema({"id": pa.string(), "size": pa.int64(), "stamp": pa.int64()})


@dataclass(frozen=True)
class SourceFiles:
    """The files below a directory, or one file."""

    source: Location
    table: pa.Table  # of FILE_SCHEMA
    version: str | None = None  # of `source`, if it is one file

    @property
    def directory(self) -> Location:
        """The directory that the table's paths are relative to."""
        return self.source.parent if self.version else self.source

    def select(self, suffixes: tuple[str, ...]) -> pa.Table:
        """Return the rows with one of `suffixes`, sorted by path."""
        pattern = "|".join(suffix.replace(".", r"\.") for suffix in suffixes)
        matches = pc.match_substring_regex(self.table["id"], f"({pattern})$", ignore_case=True)
        return self.table.filter(matches).sort_by("id")

    def get_versions(self, suffixes: tuple[str, ...]) -> dict[str, str]:
        """Return the version of each file with one of `suffixes`, by its path relative to `source`."""
        rows = self.select(suffixes).to_pylist()
        if rows and self.version:
            return {"": self.version}
        return {row["id"]: f"{row['size']} {row['stamp']}" for row in rows}


def is_visible(path: str) -> bool:
    """Return whether no component of `path` is hidden or belongs to an operating system."""
    return not any(name.startswith(".") or name.lower() in SYSTEM_DIRECTORIES for name in path.split("/"))


def is_image(path: str) -> bool:
    return path.lower().endswith(IMAGE_SUFFIXES) and is_visible(path)


def hash_file_version(version: str) -> int:
    """Return 63 bits, which fit the signed column `stamp`."""
    return compute_digest(version.encode()) >> 1


def list_files(source: Location, suffixes: tuple[str, ...]) -> SourceFiles:
    """List `source` itself if it is a file or a Zarr array, and otherwise the files below it with one of `suffixes`."""
    entries: Iterator[FileEntry]
    if version := source.get_version() or _get_zarr_version(source):
        entries = iter([(source.name, parse_file_size(version), hash_file_version(version))])
    elif not source.is_local:
        entries = _list_remote_directory(source, suffixes)
    elif Path(source.path).is_dir():
        entries = _walk_local_directory(source.path, "", suffixes, frozenset())
    else:
        raise RequestError(f"there is no directory or file {source}")
    with source.translate_errors("list"):
        try:
            batches = [
                pa.record_batch(list(zip(*batch, strict=True)), FILE_SCHEMA) for batch in batched(entries, 2**16)
            ]
        except UnicodeEncodeError as error:
            raise RequestError(f"the file name {error.object!a} is not valid UTF-8: rename the file") from None
    return SourceFiles(source, pa.Table.from_batches(batches, FILE_SCHEMA), version)


def _get_zarr_version(source: Location) -> str | None:
    if not source.name.lower().endswith(ZARR_SUFFIX):
        return None
    chunks = sorted((path, format_file_version(info)) for path, info in source.list_tree().items())
    size = sum(parse_file_size(version) for _, version in chunks)
    return f"{size} {hash_file_version(str(chunks))}" if chunks else None


def _is_output_marker(file: Location) -> bool:
    content = file.read_json()
    return isinstance(content, dict) and "hopool_format" in content


def _list_remote_directory(source: Location, suffixes: tuple[str, ...]) -> Iterator[FileEntry]:
    files = source.list_tree()
    output_directories = tuple(
        path.removesuffix(marker)
        for marker in OUTPUT_MARKERS
        for path in files
        if path.endswith(f"/{marker}") and _is_output_marker(source / path)
    )
    entries = dict(
        (match[0], None) if (match := _ZARR_PREFIX.match(path)) else (path, info) for path, info in files.items()
    )
    for path, info in entries.items():
        if path.lower().endswith(suffixes) and is_visible(path) and not path.startswith(output_directories):
            yield (path, info["size"], hash_file_version(format_file_version(info))) if info else (path, 0, 0)


def _walk_local_directory(
    directory: str, prefix: str, suffixes: tuple[str, ...], ancestors: frozenset[tuple[int, int]]
) -> Iterator[FileEntry]:
    """Follow links, from which data sets are often assembled. This is many times faster than fsspec's `walk`."""
    status = os.stat(directory)  # noqa: PTH116
    if (inode := (status.st_dev, status.st_ino)) in ancestors:
        return
    markers = (f"{directory}/{marker}" for marker in OUTPUT_MARKERS)
    if prefix and any(os.access(path, os.R_OK) and _is_output_marker(Location(path)) for path in markers):
        return
    with os.scandir(directory) as entries:
        for entry in entries:
            name = entry.name.lower()
            if name.startswith(".") or name in SYSTEM_DIRECTORIES:
                continue
            if entry.is_dir() and name.endswith(ZARR_SUFFIX):
                yield prefix + entry.name, 0, 0
            elif entry.is_dir():
                yield from _walk_local_directory(entry.path, f"{prefix}{entry.name}/", suffixes, ancestors | {inode})
            elif name.endswith(suffixes) and entry.is_file():
                status = entry.stat()
                yield (
                    prefix + entry.name,
                    status.st_size,
                    hash((status.st_size, status.st_mtime_ns, status.st_ctime_ns)),
                )
            elif name.endswith(suffixes) and entry.is_symlink():
                yield prefix + entry.name, 0, 0
