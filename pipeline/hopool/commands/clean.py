"""`hopool clean`: delete what a run can compute again. Models, results, splits and vocabularies stay."""

from dataclasses import dataclass

from hopool.errors import raise_as_request_error
from hopool.execution.context import ExecutionContext
from hopool.execution.runner import Command
from hopool.files import Location, parse_file_size
from hopool.store.directories import OutputDirectory
from hopool.store.locks import check_not_running

# In cache/: descriptor samples, Gram matrices, solver checkpoints, scores, report pictures, copies of label files,
# and the sketches and links of near-duplicates.
DISPOSABLE_PREFIXES = ("descriptors-", "kernel-", "model-", "scores-", "pictures-", "labels-", "sketches-", "links-")


@dataclass(frozen=True)
class CleanCommand(Command[OutputDirectory, int]):
    name = "clean"
    stores_status = False  # The status says how the run ended, which cleaning does not change.
    directory: Location

    @property
    def output_directory(self) -> OutputDirectory:
        return OutputDirectory(self.directory, "run")

    def validate(self) -> OutputDirectory:
        with raise_as_request_error():
            self.output_directory.require_marker()
        return self.output_directory

    def execute(self, inputs: OutputDirectory, context: ExecutionContext) -> int:
        """Return the number of bytes freed."""
        check_not_running(self.directory, shared=True)
        stores, cache = self.directory / "signatures", self.directory / "cache"
        locations = [stores / name for name in stores.list_children() if name.startswith("encoder-")]
        for name in cache.list_children():
            if name.startswith(DISPOSABLE_PREFIXES):
                locations.append(cache / name)
            elif name.startswith("encoder-"):  # An interrupted projection leaves its sample of signatures.
                locations.append(cache / name / "sample.zarr")
        return sum(map(_remove_location, locations))


def _remove_location(location: Location) -> int:
    if version := location.get_version():
        location.remove_file()
        return parse_file_size(version)
    (location / "zarr.json").remove_file()  # First, so that no reader takes part of a store for a complete one.
    return location.remove_tree()
