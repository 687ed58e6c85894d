"""Open the source of a finished run or index, for the commands that take only its directory."""

from dataclasses import dataclass

from hopool.data.sources.catalogue import Listing, list_source
from hopool.errors import RequestError, raise_as_request_error
from hopool.execution.context import ExecutionContext
from hopool.execution.runner import Command
from hopool.job.settings import Job, StorageSettings
from hopool.job.validation import validate_section
from hopool.models.runs import Run
from hopool.stages.scan import Source
from hopool.store.directories import OutputDirectory


@dataclass(frozen=True)
class CollectionCommand[Result](Command[Listing, Result]):
    """A command that examines the collection which `run` was made from."""

    run: Run

    @property
    def output_directory(self) -> OutputDirectory:
        return OutputDirectory(self.run.folder, "run")

    def read_job(self) -> Job:
        """Return the run's job with its data settings, which a saved model omits."""
        file = self.run.folder / "job.json"
        if not isinstance(tables := file.read_json(), dict):
            raise RequestError(f"{file} is missing or corrupt: repeat the run's command")
        return self.run.job.model_copy(update={"data": validate_section(Job, tables).data})

    def validate(self) -> Listing:
        with raise_as_request_error():
            if not (url := self.output_directory.require_marker().get("source")):
                raise RequestError(f"{self.run.folder} does not name its source: repeat the run's command")
            # Endpoints come from the request, never from stored files.
            root = (self.run.storage or StorageSettings()).locate_source(url)
            return list_source(root, self.run.job.reads_arrays, self.read_job().data)

    def open_source(self, listing: Listing, context: ExecutionContext) -> Source:
        return Source(listing, self.read_job().data, self.run.folder / "cache", context)
