"""Link sketches as resumable stages: index them in the driver, then search and verify on the workers."""

__lazy_modules__ = ["faiss"]

import secrets
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import faiss
import numpy as np

from hopool.execution.context import ExecutionContext
from hopool.execution.tasks import load_once
from hopool.files import Location
from hopool.job.fingerprints import compute_fingerprint
from hopool.methods.analysis.candidates import (
    MAX_EXHAUSTIVE_COUNT,
    Search,
    SearchResult,
    Sketches,
    find_candidates,
    search_in_process,
)
from hopool.methods.analysis.links import find_links, iter_verification_tasks
from hopool.methods.numerics.arrays import Array, split_range
from hopool.stages.scan import Source

CANDIDATES_PER_CHECKPOINT = 2**18


def load_or_find_links(source: Source, identity: Any, load_sketches: Callable[[], Sketches], **options: Any) -> Array:
    """Return `find_links(load_sketches(), **options)`, cached under `identity`, which must determine the sketches."""
    assert source.cache is not None
    stages = _LinkStages(source.cache / compute_fingerprint("links", identity, options), source.context)
    return stages.load_or_compute(
        "links", lambda: find_links(load_sketches(), **options, search=stages.search_index, verify=stages.verify_pairs)
    )


@dataclass(frozen=True)
class _LinkStages:
    directory: Location
    context: ExecutionContext

    def load_or_compute(self, name: str, compute: Callable[[], Array]) -> Array:
        return (self.directory / f"{name}.npz").load_or_compute_arrays(lambda: {"values": compute()})["values"]

    def search_index(self, sketches: Sketches, indexed: Array, queries: Array) -> Array:
        with self.context.track_stage("find similar images", len(queries), "images"):
            map_searches = self._search_on_workers if len(queries) > MAX_EXHAUSTIVE_COUNT else search_in_process
            search = partial(find_candidates, sketches, indexed, queries, self._report_progress, map_searches)
            return self.load_or_compute(compute_fingerprint("links", indexed, queries), search)

    def _search_on_workers(self, index: Any, searches: Iterable[Search]) -> Iterator[SearchResult]:
        file = self.directory / f"index-{secrets.token_hex(8)}.faiss"
        with file.open_atomic() as stream:
            faiss.write_index(index, faiss.PyCallbackIOWriter(stream.write))  # type: ignore[attr-defined]
        del index
        try:
            yield from self.context.executor.map_tasks("find", (partial(_search_file, file, item) for item in searches))
        finally:
            file.remove_file()

    def verify_pairs(self, sketches: Sketches, candidates: Array) -> Array:
        scores = []
        with self.context.track_stage("verify near-duplicates", len(candidates), "pairs"):
            for span in split_range(0, len(candidates), CANDIDATES_PER_CHECKPOINT):
                verify = partial(self._verify_on_workers, sketches, candidates[span])
                scores.append(self.load_or_compute(compute_fingerprint("links", candidates[span]), verify))
                self.context.progress.done = span.stop
        return np.concatenate(scores)

    def _verify_on_workers(self, sketches: Sketches, candidates: Array) -> Array:
        scores = []
        for batch in self.context.executor.map_tasks("verify", iter_verification_tasks(sketches, candidates)):
            scores.append(batch)
            self._report_progress(len(batch))
        return np.concatenate(scores)

    def _report_progress(self, count: int) -> None:
        self.context.executor.cancellation.raise_if_requested()
        self.context.progress.done += count


def _search_file(file: Location, search: Search) -> SearchResult:
    def read_index() -> Any:
        with file.translate_errors("read"), file.open_binary() as stream:
            return faiss.read_index(faiss.PyCallbackIOReader(stream.read))  # type: ignore[attr-defined]

    return search(load_once(file, read_index))
