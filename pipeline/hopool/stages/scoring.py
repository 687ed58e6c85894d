"""Score a source with a saved model, through a cache in the run, so that a later call scores only new images."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from tempfile import TemporaryDirectory
from typing import Any, Self

import numpy as np

from hopool.data.sources.catalogue import Listing
from hopool.errors import RunError
from hopool.execution.context import ExecutionContext
from hopool.execution.executors import Executor, InProcessExecutor
from hopool.execution.runner import Command, lock_directory
from hopool.files import Location
from hopool.job.fingerprints import compute_fingerprint
from hopool.job.settings import DataSettings
from hopool.models.model import Model
from hopool.models.runs import Run, get_run_directory
from hopool.stages.encode import EncodedRows, apply_updates, plan_updates
from hopool.stages.scan import Source
from hopool.stages.shards import EncoderReference
from hopool.stages.views import Views
from hopool.store.directories import OutputDirectory, has_index
from hopool.store.exports import count_problems, report_problems
from hopool.store.signatures import SignatureStore


@dataclass(frozen=True)
class ScoringCommand[Inputs, Result](Command[Inputs, Result]):
    """A command that scores a source. It shows in its run's status, and blocks no other command there."""

    is_exclusive = False
    model: Model
    source: Location

    @property
    def output_directory(self) -> OutputDirectory | None:
        run_directory = get_run_directory(self.model)
        return OutputDirectory(run_directory, "run") if run_directory else None

    def prepare_detached(self, inputs: Inputs, executor: Executor) -> Self:
        executor.required_files.append(self.model.location / "model.json")
        return self


@dataclass(frozen=True)
class Scorer:
    model: Model
    source: Source
    store: OutputDirectory
    is_persistent: bool

    @property
    def reference(self) -> EncoderReference:
        """A temporary store is on the driver's disk, which remote workers cannot reach."""
        is_shared = self.is_persistent or not self.source.context.executor.is_remote
        return replace(EncoderReference.from_model(self.model), is_store_shared=is_shared)

    def score_views(self, views: Views, verify: bool = False) -> EncodedRows:
        """Return the predictor's outputs. Only images that the run's index lacks are encoded."""
        self.source.ensure_digests(views.images)
        signatures = _open_index(self.model)
        rows = signatures.find_rows(self.source.hash_rows(views)) if signatures else np.full(len(views), -1)
        order = np.argsort(rows, kind="stable")  # Each task then reads few shards of signatures.
        (update,) = plan_updates({self.store.location: self.reference}, self.source, views[order], verify)
        if signatures:
            update.use_signatures(signatures, rows[order])
        (scored,) = apply_updates([update])
        inverse = np.argsort(order)
        return replace(scored, rows=scored.rows[inverse], statuses=scored.statuses[inverse])

    @property
    def problems_file(self) -> Location | None:
        return self.store.records_directory / "problems.csv" if self.is_persistent else None


@contextmanager
def open_scorer(model: Model, listing: Listing, data: DataSettings, context: ExecutionContext) -> Iterator[Scorer]:
    """The cache is temporary for a copied model, a read-only run, or a few images scored in this process."""
    run_directory = get_run_directory(model)
    is_trivial = listing.has_few_images and isinstance(context.executor, InProcessExecutor)
    context.executor.required_files.append(model.location / "model.json")
    context.executor.declare_network(model.job)
    with ExitStack() as stack:
        if run_directory and not is_trivial and _is_writable(run_directory / "cache"):
            tiling = [] if model.has_trained_tiling else [model.job.image]
            has_novelty = ["novelty"] if model.require_predictor().prototypes else []
            key = compute_fingerprint(
                "model", model.description["fingerprint"], str(listing.root), *has_novelty, *tiling
            )
            store = OutputDirectory(run_directory / f"cache/scores-{key}.zarr", "store")
            stack.enter_context(lock_directory(store, context, "score"))
            # The run's own cache has the digests of its files.
            cache = run_directory / "cache" if _is_run_source(run_directory, listing) else store.records_directory
            yield Scorer(model, Source(listing, data, cache, context), store, is_persistent=True)
        else:
            store = OutputDirectory(Location.parse(stack.enter_context(TemporaryDirectory(prefix="hopool-"))), "store")
            source = Source(listing, data, None, context)  # Workers would write the indexes of archives to a cache.
            source.cache = store.records_directory
            yield Scorer(model, source, store, is_persistent=False)


def _is_run_source(run_directory: Location, listing: Listing) -> bool:
    return (OutputDirectory(run_directory, "run").read_marker() or {}).get("source") == str(listing.root)


def _open_index(model: Model) -> SignatureStore | None:
    if not (
        isinstance(model, Run)
        and has_index(model.folder)
        and model.has_trained_tiling
        and (marker := OutputDirectory(model.store, "store").read_marker())
    ):
        return None
    job = model.job
    return SignatureStore(model.store, job.n_features, marker["shard_rows"], 0, job.signatures.precision)


def _is_writable(directory: Location) -> bool:
    with suppress(RunError):
        (directory / "writable").write_bytes(b"")
        (directory / "writable").remove_file()
        return True
    return False


def summarize_encoding(encoded: EncodedRows, problems_file: Location | None) -> Any:
    """Report the blank and failed images, and return the `EncodeCounts`."""
    report_problems(encoded.problems, problems_file)
    counts = {"n_images": len(encoded.rows), "n_encoded": encoded.n_encoded, "n_deleted": encoded.n_deleted}
    return counts | count_problems(encoded.problems)
