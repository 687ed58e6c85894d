"""`hopool index`: fit an encoder and encode every image, without labels."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from hopool.data.sources.catalogue import Listing, list_source
from hopool.errors import raise_as_request_error
from hopool.execution.context import ExecutionContext
from hopool.execution.executors import Executor
from hopool.execution.runner import Command
from hopool.models.model import save_model
from hopool.models.results import EncodeCounts
from hopool.stages.capacity import check_disk_space
from hopool.stages.context import RunContext
from hopool.stages.encode import encode_views
from hopool.stages.prepare import PreparedEncoder, prepare_encoder
from hopool.stages.request import (
    RunRequest,
    SourceListing,
    adopt_source,
    check_can_start,
    open_source,
    prepare_detached_request,
)
from hopool.stages.sampling import compute_shuffle_keys
from hopool.stages.scoring import summarize_encoding
from hopool.stages.sketches import iter_sketches
from hopool.stages.views import Views
from hopool.store.directories import INDEX_FLAG, OutputDirectory


@dataclass(frozen=True)
class IndexCommand(Command[Listing, EncodeCounts]):
    name = "index"
    request: RunRequest

    @property
    def output_directory(self) -> OutputDirectory:
        return self.request.output_directory

    def validate(self) -> Listing:
        check_can_start(self.request)
        with raise_as_request_error():
            return list_source(self.request.source, self.request.job.reads_arrays, self.request.job.data)

    def prepare_detached(self, inputs: Listing, executor: Executor) -> Self:
        return replace(self, request=prepare_detached_request(self.request, SourceListing(inputs, (), None), executor))

    def execute(self, inputs: Listing, context: ExecutionContext) -> EncodeCounts:
        source = open_source(self.request, inputs, context)
        images = np.arange(len(source.ids))
        if not (self.request.directory / "signatures").list_children():
            check_disk_space([self.request.job], self.request.directory, len(images))
        run = adopt_source(self.request, source, images)
        prepared = prepare_encoder(run, run.job, run.select_all_images())
        (run.cache / INDEX_FLAG).write_bytes(b"")
        shuffled = np.argsort(compute_shuffle_keys(source, images), kind="stable")
        encoded = encode_views(prepared.store, prepared.reference, source, Views.from_images(shuffled))
        for _ in iter_sketches(source, run.job, np.unique(source.digests, return_index=True)[1]):
            pass  # They are cached, so that later commands read no pixels to find near-duplicates.
        counts = summarize_encoding(encoded, run.directory / "problems.csv")
        self._publish_index(run, prepared)
        return counts

    def _publish_index(self, run: RunContext, prepared: PreparedEncoder) -> None:
        """Make the index the run's result, unless that would replace a trained model."""
        marker, store = self.output_directory.ensure_marker(), f"signatures/{prepared.store.name}"
        is_trained = (run.directory / "metrics.json").get_version() and "model" in marker
        if is_trained and not (self.request.relearn and marker.get("source") != str(run.source.root)):
            if marker.get("signatures") != store:
                run.context.add_note("the trained model has another encoder: repeat its command to use the index")
            return
        directory = run.directory / "models" / prepared.encoder.fingerprint
        prepared.copy_projection(directory)
        save_model(directory, prepared.encoder, np.unique(run.source.digests))
        (run.directory / "metrics.json").remove_file()
        (run.directory / "job.json").write_json(prepared.job.model_dump(mode="json", exclude_none=True))
        self.output_directory.update_marker(
            model=f"models/{directory.name}", signatures=store, source=str(run.source.root)
        )
