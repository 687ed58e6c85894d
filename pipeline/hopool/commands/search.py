"""`hopool search`: find the stored signatures with the highest cosine to an image's, exactly."""

import logging
import os
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pyarrow as pa

from hopool.data.sources.catalogue import find_indices, list_ids
from hopool.errors import BLANK_REASON, RequestError, RunError, raise_as_request_error
from hopool.execution.context import ExecutionContext
from hopool.execution.executors import Executor
from hopool.execution.runner import Command
from hopool.files import Location
from hopool.job.settings import StorageSettings
from hopool.methods.numerics.arrays import Array, split_evenly
from hopool.models.inputs import ImageLike, fetch_image, load_pixels
from hopool.models.model import Model
from hopool.reports.pages import render_page
from hopool.reports.pictures import draw_thumbnail
from hopool.stages.illustrate import draw_pictures, draw_row_thumbnail
from hopool.stages.scan import Source
from hopool.stages.views import Views
from hopool.store.directories import OutputDirectory
from hopool.store.matrix import RowSelection
from hopool.store.signatures import BOX_EDGES, OK, FinishedStore, open_finished_store

MAX_TASK_BYTES = 256 * 2**20
MAX_SMALL_STORE_BYTES = 2**34  # as float32; such a store is searched before a cluster could start
MAX_RESULTS = 100_000
MAX_SHEET_IMAGES = 200
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SearchIndex:
    """A finished store, with the locations of its model and its images."""

    store: FinishedStore
    encoder_fingerprint: str
    model_url: str
    source: Location
    cache: Location
    directory: OutputDirectory

    @classmethod
    def from_location(cls, location: Location, storage: StorageSettings) -> Self:
        """Open a store, or a run's current store. Endpoints come from `storage`, never from stored files."""
        with raise_as_request_error():
            run_marker = OutputDirectory(location, "run").read_marker() or {}
            store = location / run_marker.get("signatures", "")
            marker = (OutputDirectory(store, "store").read_marker() or {}) | run_marker
            if not {"made_by", "model", "source"} <= marker.keys() or not (store / "zarr.json").get_version():
                raise RequestError(
                    f"{location} holds no finished signatures: write a store with hopool encode, "
                    "or repeat the command that wrote this directory"
                )
            finished = open_finished_store(store)
        model_url, cache = (str(location), location / "cache") if run_marker else (marker["model"], store / "records")
        directory = OutputDirectory(location, "run" if run_marker else "store")
        return cls(finished, marker["made_by"], model_url, storage.locate_source(marker["source"]), cache, directory)


@dataclass(frozen=True)
class SearchCommand(Command[Array, pa.Table]):
    name = "search"
    is_exclusive = False
    index: SearchIndex
    model: Model
    image: ImageLike
    count: int
    sheet: Location | None
    image_content: bytes | None = None  # of a detached command's image file, which the workers may not see

    @property
    def status_directory(self) -> OutputDirectory:
        return self.index.directory

    def prepare_detached(self, inputs: Array, executor: Executor) -> Self:
        content = fetch_image(self.image, self.model.storage or self.model.job.storage)
        return replace(self, image_content=content) if isinstance(content, bytes) else self

    def serialize_result(self, result: pa.Table) -> Any:
        return result.to_pylist()

    def validate(self) -> Array:
        """Return the query's signature, at unit length."""
        if not 1 <= self.count <= MAX_RESULTS:
            raise RequestError(f"count must be from 1 to {MAX_RESULTS:,}; got {self.count}")
        if self.model.encoder.fingerprint != self.index.encoder_fingerprint:
            raise RequestError(
                f"{self.model.location} is not the model that made these signatures: give that one with --run"
            )
        if not (signature := self.model.encode([self.image_content or self.image])[0]).any():
            raise RequestError(f"cannot search for the image: {BLANK_REASON}")
        return signature / np.linalg.norm(signature)

    def is_small(self, inputs: Array) -> bool:
        return 4 * self.index.store.matrix.n_rows * len(inputs) < MAX_SMALL_STORE_BYTES

    def execute(self, inputs: Array, context: ExecutionContext) -> pa.Table:
        """Return the ids, any boxes and the similarities, most similar first. Ties go to the earlier row."""
        store, matrix = self.index.store, self.index.store.matrix
        rows = RowSelection(matrix, store.find_rows(OK))
        spans = split_evenly(len(rows), max(matrix.block_rows, MAX_TASK_BYTES // (4 * matrix.n_columns)))
        context.executor.required_files.append(matrix.location / "zarr.json")
        tasks = (partial(_search_rows, rows[span], inputs, self.count) for span in spans)
        indices, cosines = np.zeros(0, int), np.zeros(0, np.float32)
        for result in context.run_stage("search", tasks, [span.stop - span.start for span in spans], "images"):
            indices, cosines = _select_top(np.append(indices, result[0]), np.append(cosines, result[1]), self.count)
        columns = {
            name: store.read_column(name, indices).tolist() for name in ("id", *BOX_EDGES) if name in store.columns
        }
        results = pa.table(columns | {"similarity": cosines})
        if self.sheet:
            self.sheet.write_bytes(self._render_sheet(results[:MAX_SHEET_IMAGES], context))
        return results

    def _render_sheet(self, results: pa.Table, context: ExecutionContext) -> bytes:
        job, query_picture = self.model.job, None
        pictures: list[str | None] = [None] * len(results)
        if not job.reads_arrays:
            pixels = load_pixels(self.image_content or self.image, job, self.model.storage, colour=True)
            query_picture = draw_thumbnail(pixels)
            try:
                pictures = self._draw_results(results, context)
            except (RequestError, RunError) as error:
                logger.info("the contact sheet has no pictures: %s", error)
        query_id = os.fspath(self.image) if isinstance(self.image, str | os.PathLike) else ""
        cards = [{"id": query_id, "label": "query", "picture": query_picture}]
        for row, picture in zip(results.to_pylist(), pictures, strict=True):
            cards.append({"id": row["id"], "label": f"{row['similarity']:.3f}", "picture": picture})
        return render_page("search.html", name=self.index.source.name, cards=cards)

    def _draw_results(self, results: pa.Table, context: ExecutionContext) -> list[str | None]:
        """An image that is no longer in the source gives None."""
        listing = list_ids(self.index.source, results["id"].to_pylist(), self.model.job.data)
        source = Source(listing, self.model.job.data, self.index.cache, context)
        images = find_indices(results["id"], source.ids)
        edges: Any = [
            results[edge] if edge in results.column_names else np.zeros(len(results), int) for edge in BOX_EDGES
        ]
        views = Views.from_images(images, np.stack(edges, axis=1))[images >= 0]
        pictures = iter(draw_pictures(source, [partial(draw_row_thumbnail, self.model.job)] * len(views), views))
        return [next(pictures) if image >= 0 else None for image in images]


def _select_top(indices: Array, cosines: Array, count: int) -> tuple[Array, Array]:
    order = np.argsort(-cosines, kind="stable")[:count]
    return indices[order], cosines[order]


def _search_rows(rows: RowSelection, query: Array, count: int) -> tuple[Array, Array]:
    cosines = [block @ query / np.sqrt(np.maximum(np.vecdot(block, block), 1e-30)) for block in rows.iter_blocks()]
    return _select_top(rows.indices, np.concatenate(cosines), count)
