"""The interface of a command, and the one function that runs any of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from typing import Any, ClassVar, Self

from hopool.errors import RunError, raise_as_request_error
from hopool.execution.cluster import ClusterOptions
from hopool.execution.context import ExecutionContext
from hopool.execution.display import show_progress
from hopool.execution.executors import Executor
from hopool.execution.progress import Progress
from hopool.execution.tasks import clear_process_cache
from hopool.store.directories import OutputDirectory
from hopool.store.locks import DirectoryLock


class Command[Inputs, Result](ABC):
    """A picklable request. All its state is in storage, so it can be executed again, on a client or on a worker."""

    name: ClassVar[str]
    is_exclusive: ClassVar[bool] = True  # If false, it runs beside other commands, and in a read-only directory.
    stores_status: ClassVar[bool] = True

    @property
    def output_directory(self) -> OutputDirectory | None:
        """The directory that is locked during `execute`, and that stores the command's status and result."""
        return None

    @property
    def status_directory(self) -> OutputDirectory | None:
        """The directory that stores the status and result of the command when it is detached."""
        return self.output_directory

    @abstractmethod
    def validate(self) -> Inputs:
        """Check the request and list its inputs, without workers and without writing."""

    @abstractmethod
    def execute(self, inputs: Inputs, context: ExecutionContext) -> Result:
        """Do whatever is not done yet."""

    def serialize_result(self, result: Result) -> Any:
        """Return the result as a value that JSON can hold, for the stored status."""
        return result

    def is_small(self, inputs: Inputs) -> bool:
        """Return whether the work takes less time than starting a cluster."""
        return False

    def prepare_detached(self, inputs: Inputs, executor: Executor) -> Self:
        """Return the command that a worker can run without the client, and declare what workers need."""
        return self


def run_command[Inputs, Result](command: Command[Inputs, Result], cluster: ClusterOptions, quiet: bool) -> Result:
    """Validate `command`, then execute it with the client's process as its driver."""
    progress = Progress()
    with nullcontext() if quiet else show_progress(progress):
        inputs = command.validate()
        with closing(cluster.create_executor(command.is_small(inputs))) as executor:
            executor.progress = progress
            return execute_command(command, lambda: inputs, ExecutionContext(executor), command.output_directory)


def execute_command[Inputs, Result](
    command: Command[Inputs, Result],
    get_inputs: Callable[[], Inputs],
    context: ExecutionContext,
    directory: OutputDirectory | None,
    token: str | None = None,
) -> Result:
    """Call `get_inputs` and execute `command` under the lock of `directory`, whose status then has any error.

    A detached command has a `token`, which stays the same when the cluster restarts it.
    """
    with ExitStack() as stack:
        stack.callback(clear_process_cache)
        lock = None
        if directory:
            with nullcontext() if command.is_exclusive or token else suppress(RunError):  # It may be read-only.
                lock = stack.enter_context(
                    lock_directory(directory, context, command.name, token, command.is_exclusive)
                )
        if lock:
            lock.stores_status = command.stores_status
            context.attempt = lock.attempt
            # An image that kills the driver's own worker would restart the command for ever.
            context.executor.isolate_images = lock.attempt > 2
        result = command.execute(get_inputs(), context)
        if lock:
            lock.result = command.serialize_result(result)
        return result


@contextmanager
def lock_directory(
    directory: OutputDirectory,
    context: ExecutionContext,
    command_name: str,
    token: str | None = None,
    is_exclusive: bool = True,
) -> Iterator[DirectoryLock]:
    """Create `directory` if necessary, and lock it. The lock publishes the context's progress and can cancel it."""
    with raise_as_request_error():
        directory.ensure_marker()
    context.executor.required_files.append(directory.marker)
    with DirectoryLock(
        directory.records_directory,
        token,
        command_name,
        context.progress.get_status,
        context.executor.cancellation.request_stop,
        is_exclusive,
    ) as lock:
        yield lock
