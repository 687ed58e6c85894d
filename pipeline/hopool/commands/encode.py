"""`hopool encode`: bring a Zarr store up to date with the signatures of a source's images."""

from dataclasses import dataclass

import numpy as np

from hopool.data.sources.catalogue import Listing, list_source
from hopool.errors import RequestError, raise_as_request_error
from hopool.execution.context import ExecutionContext
from hopool.execution.runner import Command
from hopool.files import Location
from hopool.models.model import Model
from hopool.models.results import EncodeCounts
from hopool.stages.encode import StoreUpdate, apply_updates, plan_updates
from hopool.stages.scan import Source
from hopool.stages.scoring import summarize_encoding
from hopool.stages.shards import EncoderReference
from hopool.stages.views import Views
from hopool.store.directories import OutputDirectory


@dataclass(frozen=True)
class EncodeCommand(Command[Listing, EncodeCounts]):
    name = "encode"
    model: Model
    source: Location
    store: Location
    overwrite: bool = False

    @property
    def output_directory(self) -> OutputDirectory:
        return OutputDirectory(self.store, "store")

    def validate(self) -> Listing:
        self.model.check_can_encode()
        with raise_as_request_error():
            self.output_directory.check_usable()
            # The Zarr attributes name the encoder too, in case the marker is corrupt.
            attributes = ((self.store / "zarr.json").read_json() or {}).get("attributes", {})
            made_by = (attributes | (self.output_directory.read_marker() or {})).get("made_by")
            if made_by not in (None, self.model.encoder.fingerprint):
                raise RequestError(
                    f"{self.store} holds signatures of another vocabulary or other settings: choose a new directory"
                )
            return list_source(self.source, self.model.job.reads_arrays, self.model.job.data)

    def is_small(self, inputs: Listing) -> bool:
        return inputs.is_quick_to_encode

    def execute(self, inputs: Listing, context: ExecutionContext) -> EncodeCounts:
        directory, model = self.output_directory, self.model
        reference = EncoderReference(model.job, model.location, model.encoder.fingerprint)
        context.executor.required_files.append(reference.arrays_file)
        context.executor.declare_network(model.job)
        source = Source(inputs, model.job.data, directory.records_directory, context)
        views = Views.from_images(np.arange(len(source.ids)))
        source.ensure_digests(views.images)
        (update,) = plan_updates({self.store: reference}, source, views)
        if not self.overwrite:
            self._check_rows_are_kept(update, str(inputs.root))
        directory.update_marker(model=str(model.location), source=str(inputs.root))
        (encoded,) = apply_updates([update])
        return summarize_encoding(encoded, directory.records_directory / "problems.csv")

    def _check_rows_are_kept(self, update: StoreUpdate, source_url: str) -> None:
        """Another source may only add rows. The same source may also change any, and erase up to half."""
        is_stored = update.stored_hashes != 0
        is_lost = is_stored & update.is_stale
        previous_url = self.output_directory.ensure_marker().get("source", "another source")
        if previous_url != source_url and is_lost.any():
            cause = f"were encoded from {previous_url}, and would be replaced or erased"
        elif (is_lost := is_lost & (update.row_hashes == 0)).sum() > is_stored.sum() / 2:
            cause = "are not in this source, and would be erased"
        else:
            return
        raise RequestError(
            f"{is_lost.sum():,} of the {is_stored.sum():,} images in {self.store} {cause}: "
            "choose a new directory, or pass --overwrite"
        )
