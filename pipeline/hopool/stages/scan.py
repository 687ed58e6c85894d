"""Complete a source's catalogue: index its archives, and compute the digests of new or changed files."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from hopool.data.sources.catalogue import (
    Listing,
    compute_index_fingerprint,
    find_indices,
    index_archive,
    parse_parquet,
    replace_column,
    select_read_columns,
    serialize_parquet,
)
from hopool.data.sources.reading import Row, compute_digests, iter_contents, refresh_versions
from hopool.data.sources.samples import Sample, index_samples
from hopool.errors import RequestError
from hopool.execution.context import ExecutionContext
from hopool.files import Location, map_in_threads
from hopool.job.settings import DataSettings
from hopool.methods.numerics.arrays import Array, split_range
from hopool.stages.views import Views

MAX_FILES_PER_TASK = 512
MAX_BYTES_PER_TASK = 2**30
FINGERPRINT_COLUMNS = ("size", "stamp", "digest")


@dataclass(frozen=True)
class FileBatch:
    """An `ImageBatch` of rows of a catalogue, or of samples that have those rows in the column `files`."""

    root: Location
    table: pa.Table

    @property
    def ids(self) -> list[str]:
        return self.table["id"].to_pylist()

    def iter_images(self) -> Iterator[tuple[Any, Row]]:
        rows = self.table.to_pylist()
        if "files" in self.table.column_names:
            return ((Sample.from_row(self.root, row), row) for row in rows)
        return zip(iter_contents(self.root, rows), rows, strict=True)


class Source:
    """A catalogue whose digests are computed on demand, and cached in the directory `cache`.

    `images` has a row for each file. `ids`, `digests`, `sizes` and all indices are of samples, which are single files
    unless `data` combines them.

    `digests` holds the digests that are known to be current, and 0 for the others. If the listing has no file versions,
    the columns `stamp` and `digest` of `images` hold cached values, which `ensure_digests` verifies first.
    """

    def __init__(self, listing: Listing, data: DataSettings, cache: Location | None, context: ExecutionContext) -> None:
        self.root, self.cache, self.context = listing.root, cache, context
        context.executor.required_files += listing.required_files
        for note in listing.notes:
            context.add_note(note)
        catalogue = self._index_archives(listing.archives, data) if listing.archives else listing.images
        self.images = catalogue.combine_chunks()
        self.samples = index_samples(self.images["id"].chunk(0), data)
        self.ids = self.samples.ids if self.samples else self.images["id"].chunk(0)
        self._file_digests = np.array(self.images["digest"]).copy()
        if not listing.archives and cache and (cached := parse_parquet((cache / "files.parquet").read_bytes())):
            self._restore_digests(cached, listing.has_versions)
        self._update_digests()
        for note in self.samples.notes if self.samples else ():
            context.add_note(note)

    @property
    def sizes(self) -> Array:
        sizes = np.array(self.images["size"])
        return self.samples.sum_by_sample(sizes) if self.samples else sizes

    def hash_rows(self, views: Views) -> Array:
        """Return a hash of each row's content."""
        return views.hash_rows(self.digests[views.images])

    def select_batch(self, views: Views) -> FileBatch:
        """Return what a task needs to read these rows."""
        files = self._list_files(views.images)
        table = replace_column(self._select_rows(files), "digest", self._file_digests[files])
        columns = {name: table[name] for name in table.column_names}
        if self.samples:
            positions, offsets = self.samples.locate_files(views.images)
            columns |= {"image": self.samples.images[positions], "channel": self.samples.channels.take(positions)}
            files_column = pa.ListArray.from_arrays(offsets, pa.table(columns).to_struct_array().combine_chunks())
            columns = {"id": self.ids.take(views.images), "digest": self.digests[views.images], "files": files_column}
        return FileBatch(self.root, pa.table(columns | views.to_columns()))

    def ensure_digests(self, images: Array) -> Array:
        """Return the digests of the images at these indices, reading the files whose digest is unknown."""
        files = self._list_files(images[self.digests[images] == 0])
        unread = np.unique(files[self._file_digests[files] == 0])
        if len(unread):
            max_for_bytes = MAX_BYTES_PER_TASK // (np.array(self.images["size"])[unread].mean() + 1) + 1
            batch_size = int(min(np.clip(len(unread) // 16, 64, MAX_FILES_PER_TASK), max_for_bytes))
            batches = [unread[span] for span in split_range(0, len(unread), batch_size)]
            tasks = (partial(_fingerprint_files, self.root, self._select_rows(batch)) for batch in batches)
            columns = {name: np.array(self.images[name]).copy() for name in FINGERPRINT_COLUMNS}
            try:
                results = self.context.run_stage("fingerprint files", tasks, list(map(len, batches)), "files")
                for batch, fingerprints in zip(batches, results, strict=True):
                    self._file_digests[batch] = fingerprints["digest"]
                    for name, column in columns.items():
                        column[batch] = fingerprints[name]
            finally:
                for name, column in columns.items():
                    self.images = replace_column(self.images, name, column)
                self._update_digests()
                self._save_digests()
        return self.digests[images]

    def join_clusters(self, images: Array, cluster_ids: Array) -> Array:
        """Join the clusters of samples that share an image, as only a sample's first image has a sketch."""
        return self.samples.join_clusters(self._file_digests, images, cluster_ids) if self.samples else cluster_ids

    def _list_files(self, images: Array) -> Array:
        return self.samples.files[self.samples.locate_files(images)[0]] if self.samples else images

    def _update_digests(self) -> None:
        self.digests = self.samples.combine_digests(self._file_digests) if self.samples else self._file_digests

    def _select_rows(self, images: Array) -> pa.Table:
        return select_read_columns(self.images).take(images)

    def _restore_digests(self, cached: pa.Table, has_versions: bool) -> None:
        indices = find_indices(self.images["id"], cached["id"])
        versions = np.array(cached["stamp"])[indices]
        digests = np.where(indices >= 0, np.array(cached["digest"])[indices], np.uint64(0))
        if has_versions:
            digests[versions != np.array(self.images["stamp"])] = 0
            self._file_digests = digests.copy()
        else:
            self.images = replace_column(self.images, "stamp", versions)
        self.images = replace_column(self.images, "digest", digests)

    def _save_digests(self) -> None:
        if self.cache:
            table = self.images.select(["id", "stamp", "digest"]).filter(np.array(self.images["digest"]) != 0)
            (self.cache / "files.parquet").write_bytes(serialize_parquet(table))

    def _index_archives(self, archives: dict[str, str], data: DataSettings) -> pa.Table:
        files = {}
        if self.cache:
            for path, version in archives.items():
                files[path] = self.cache / f"{compute_index_fingerprint(self.root, path, version, data)}.parquet"
        tables = dict(zip(files, map_in_threads(_read_index, list(files.values())), strict=True))
        if unread := [path for path in archives if tables.get(path) is None]:
            tasks = (partial(_build_index, self.root, path, archives[path], data, files.get(path)) for path in unread)
            results = self.context.run_stage("index archives", tasks, [1] * len(unread), "archives")
            tables.update(zip(unread, map(parse_parquet, results), strict=True))
        empty_paths = [path for path in archives if not tables[path]]
        if len(empty_paths) == len(archives):
            raise RequestError(f"the archives at {self.root} contain no images")
        if empty_paths:
            self.context.add_note(f"{len(empty_paths):,} files contain no images, such as {empty_paths[0]}")
        return pa.concat_tables([tables.pop(path) for path in archives], promote_options="default")


def _fingerprint_files(root: Location, table: pa.Table) -> dict[str, Array]:
    """Return the current `FINGERPRINT_COLUMNS` of the rows of `table`."""
    rows = refresh_versions(root, table.to_pylist())
    columns = {name: np.array([row[name] for row in rows], np.int64) for name in ("size", "stamp")}
    return columns | {"digest": np.array(compute_digests(root, rows), np.uint64)}


def _read_index(file: Location) -> pa.Table | None:
    return parse_parquet(file.read_bytes())


def _build_index(root: Location, path: str, version: str, data: DataSettings, file: Location | None) -> bytes:
    content = serialize_parquet(index_archive(root, path, version, data))
    if file:
        file.write_bytes(content)
    return content
