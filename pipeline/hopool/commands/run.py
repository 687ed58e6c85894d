"""`hopool run`: split, fit an encoder, encode, train and test."""

from dataclasses import dataclass, replace
from typing import Any, Self

from hopool.execution.context import ExecutionContext
from hopool.execution.executors import Executor
from hopool.execution.runner import Command
from hopool.stages.fit import fit_split, refits_on_all_rows
from hopool.stages.prepare import prepare_encoder
from hopool.stages.request import RunRequest, SourceListing, open_run, prepare_detached_request, validate_request
from hopool.stages.results import write_results
from hopool.stages.split import iter_splits
from hopool.store.directories import OutputDirectory


@dataclass(frozen=True)
class RunCommand(Command[SourceListing, dict[str, Any]]):
    name = "run"
    request: RunRequest

    @property
    def output_directory(self) -> OutputDirectory:
        return self.request.output_directory

    def validate(self) -> SourceListing:
        return validate_request(self.request)

    def execute(self, inputs: SourceListing, context: ExecutionContext) -> dict[str, Any]:
        run = open_run(self.request, inputs, context)
        fits = []
        for index, (key, split) in enumerate(iter_splits(run)):
            prepared = prepare_encoder(run, run.job, run.select_training_set(key, split))
            fits.append(fit_split(run, prepared, split, refit=index == 0 and refits_on_all_rows(run)))
        return write_results(run, fits)

    def prepare_detached(self, inputs: SourceListing, executor: Executor) -> Self:
        return replace(self, request=prepare_detached_request(self.request, inputs, executor))
