"""The interface that runs a stage's tasks, and its implementation in this process."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from hopool.execution.cancellation import Cancellation
from hopool.execution.progress import Progress
from hopool.files import Location
from hopool.job.settings import Job, NetworkSettings

type Task = Callable[..., Any]


class Executor(ABC):
    is_remote = False  # If true, the workers may not see the driver's disk.

    def __init__(self) -> None:
        self.cancellation = Cancellation()
        self.progress = Progress()
        self.required_files: list[Location] = []  # Every worker must be able to read these.
        self.min_worker_bytes = 0
        self.isolate_images = False  # If true, workers decode every image in a subprocess.
        self.network: NetworkSettings | None = None

    def declare_network(self, job: Job) -> None:
        """Call this before the first task, so that a local cluster starts with a worker for each GPU."""
        if job.uses_network:
            self.network = job.network

    @abstractmethod
    def start_workers(self) -> None:
        """Connect now, so that the start-up time is counted in no stage."""

    @abstractmethod
    def map_tasks(
        self, name: str, tasks: Iterable[Task], reads_images: bool = False, ordered: bool = True
    ) -> Iterator[Any]:
        """Yield each task's result. A task that `reads_images` is retried with `isolate=True` if its worker dies."""

    def close(self) -> None:  # noqa: B027  (Only a cluster needs closing.)
        """Release the workers."""


class InProcessExecutor(Executor):
    def start_workers(self) -> None:
        pass

    def map_tasks(
        self, name: str, tasks: Iterable[Task], reads_images: bool = False, ordered: bool = True
    ) -> Iterator[Any]:
        for task in tasks:
            self.cancellation.raise_if_requested()
            yield task()
