"""Run a command's driver on the cluster, as a task that outlives the client."""

import logging
import secrets
import shlex
import time
from contextlib import ExitStack, closing, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

from distributed import fire_and_forget, worker_client

from hopool.errors import RequestError, RunError, raise_as_request_error
from hopool.execution.cluster import ClusterOptions
from hopool.execution.context import ExecutionContext
from hopool.execution.dask_executor import DaskExecutor, translate_lost_connection
from hopool.execution.display import show_progress
from hopool.execution.monitor import ClusterMonitor
from hopool.execution.progress import Progress
from hopool.execution.runner import Command, execute_command
from hopool.execution.scheduler import is_task_retained
from hopool.files import PARTIAL_SUFFIX, Location
from hopool.store.directories import OutputDirectory
from hopool.store.locks import check_not_running, write_queued_status

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Driver:
    """The task that executes a detached command."""

    command: Command[Any, Any]
    directory: OutputDirectory
    token: str
    probe_files: list[Location]  # A worker that cannot see these would write the output files to its own disk.

    def execute_on_worker(self) -> None:
        with (
            suppress(RequestError, RunError),  # The stored status has the error.
            worker_client() as client,
            closing(DaskExecutor(lambda _: nullcontext(client))) as executor,
        ):
            try:
                context = ExecutionContext(executor)
                execute_command(self.command, self._validate_command, context, self.directory, self.token)
            finally:
                self.remove_probe_files()

    def _validate_command(self) -> Any:
        for file in self.probe_files:
            if not file.get_version():
                raise RequestError(f"the driver's worker cannot see {file.parent}; it needs shared storage")
        return self.command.validate()

    def remove_probe_files(self) -> None:
        for file in self.probe_files:
            file.remove_file()


def detach_command(
    command: Command[Any, Any], cluster: ClusterOptions, quiet: bool, output_files: list[Location]
) -> None:
    """Validate `command`, hand it to the scheduler and return.

    Its status is stored in its `status_directory`, or else beside the first of `output_files`.
    """
    if not cluster.is_remote:
        raise RequestError("a detached command needs a cluster that outlives the client: give --scheduler")
    directory = command.status_directory or (OutputDirectory(output_files[0], "command") if output_files else None)
    if directory is None:
        raise RequestError(f"a detached {command.name} needs a run directory or an output file to store its status")
    progress, token = Progress(), secrets.token_hex(8)
    with nullcontext() if quiet else show_progress(progress), closing(DaskExecutor(cluster.connect_client)) as executor:
        inputs = command.validate()
        with raise_as_request_error():
            directory.ensure_marker()
        if command.is_exclusive:
            check_not_running(directory.records_directory)
        probe_files = [Location(f"{file}.{token}{PARTIAL_SUFFIX}") for file in output_files if file.is_local]
        executor.required_files += [directory.marker, *probe_files]
        driver = Driver(command.prepare_detached(inputs, executor), directory, token, probe_files)
        with ExitStack() as on_error:
            on_error.callback(driver.remove_probe_files)
            with raise_as_request_error():
                for file in probe_files:
                    file.write_bytes(b"")
            executor.check_workers()
            stage = progress.get_status()
            write_queued_status(directory.records_directory, token, command.name, stage, command.is_exclusive)
            _submit_driver(executor.monitor, driver)
            on_error.pop_all()
        logger.info("detached; follow it with: hopool status %s --watch", shlex.quote(str(directory.location)))


def _submit_driver(monitor: ClusterMonitor, driver: Driver) -> None:
    client = monitor.client
    with translate_lost_connection(client):
        future = client.submit(driver.execute_on_worker, key=f"driver-{driver.token}", priority=100)
        fire_and_forget(future)
        while not monitor.call_client(client.run_on_scheduler, is_task_retained, future.key) and not future.done():
            time.sleep(0.05)
