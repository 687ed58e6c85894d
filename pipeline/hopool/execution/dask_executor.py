"""Run a stage's tasks on a Dask cluster."""

import pickle
import queue
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from functools import cached_property, partial
from itertools import chain, count, islice
from typing import Any, NamedTuple

from distributed import Client, Future, KilledWorker
from distributed.client import FutureCancelledError
from distributed.comm import CommClosedError
from distributed.protocol.pickle import dumps

from hopool.errors import RunError
from hopool.execution.checks import WorkerRequirements, check_versions
from hopool.execution.executors import Executor, Task
from hopool.execution.monitor import WAKE_SECONDS, ClusterMonitor
from hopool.execution.tasks import TaskFailure, run_task
from hopool.job.settings import NetworkSettings
from hopool.methods.numerics.arrays import split_range

TASKS_PER_THREAD = 3
# An adaptive cluster grows with the tasks that the scheduler holds. Image tasks are long and have small results.
MIN_IMAGE_TASKS = 512
MAX_SUBMITTED_AT_ONCE = 64
MAX_SUBMITTED_BYTES = 4 * 2**20  # Dask warns about a graph of 10 MB.
MAX_GATHERED_AT_ONCE = 16
MAX_RETRIES = 3


class DaskExecutor(Executor):
    """Submits tasks through a bounded window and releases each result. `connect` is called when there is a task."""

    def __init__(
        self, connect: Callable[[NetworkSettings | None], AbstractContextManager[Client]], is_remote: bool = True
    ) -> None:
        super().__init__()
        self.is_remote = is_remote
        self._connect = connect
        self._exit_stack = ExitStack()

    @cached_property
    def requirements(self) -> WorkerRequirements:
        return WorkerRequirements(tuple(self.required_files), self.min_worker_bytes)

    @cached_property
    def monitor(self) -> ClusterMonitor:
        client = self._exit_stack.enter_context(self._connect(self.network))
        monitor = ClusterMonitor(client, self.cancellation, self.progress)
        self._exit_stack.callback(monitor.stop_polling)
        with translate_lost_connection(client):
            check_versions(monitor.call_client(client.get_versions, packages=["hopool"]))
            monitor.start_polling()
        return monitor

    def start_workers(self) -> None:
        _ = self.monitor, self.requirements

    def check_workers(self) -> None:
        """Check the workers that are connected now, without waiting for a free thread."""
        monitor, empty_task = self.monitor, pickle.dumps(tuple)
        results = monitor.call_client(monitor.client.run, run_task, empty_task, self.requirements, on_error="ignore")
        for result in results.values():
            _unwrap_result(result)

    def close(self) -> None:
        self._exit_stack.close()

    def map_tasks(
        self, name: str, tasks: Iterable[Task], reads_images: bool = False, ordered: bool = True
    ) -> Iterator[Any]:
        tasks = iter(tasks)
        if (first_task := next(tasks, None)) is None:
            return
        pending = (Attempt(index, task) for index, task in enumerate(chain([first_task], tasks)))
        results: dict[int, Any] = {}
        next_index, monitor = 0, self.monitor
        with translate_lost_connection(monitor.client), closing(TaskWindow(self, name, reads_images)) as window:
            while True:
                thread_count = monitor.workers["thread_count"] if monitor.workers else 0
                size = max(TASKS_PER_THREAD * max(thread_count, 1), MIN_IMAGE_TASKS * reads_images)
                free_count = min(max(size - len(window.running) - len(results), 0), MAX_SUBMITTED_AT_ONCE)
                window.submit_attempts(attempts := list(islice(pending, free_count)))
                if not window.running:
                    return
                for index, result in window.collect_results(0 if attempts else WAKE_SECONDS):
                    results[index if ordered else next_index + len(results)] = result
                while next_index in results:
                    yield _unwrap_result(results.pop(next_index))
                    next_index += 1


class Attempt(NamedTuple):
    task_index: int
    task: Task
    retries: int = 0


class TaskWindow:
    """The tasks of one stage that the scheduler holds. It takes and returns them in batches, which cost it less."""

    def __init__(self, executor: DaskExecutor, name: str, reads_images: bool) -> None:
        self.executor, self.monitor, self.name, self.reads_images = executor, executor.monitor, name, reads_images
        self.running: dict[Future, Attempt] = {}
        self._finished = queue.SimpleQueue[Future]()
        prefix = f"{name.replace(' ', '_')}-{secrets.token_hex(16)}"  # The dashboard shows the part before "-".
        self._keys = ((prefix, number) for number in count())

    def submit_attempts(self, attempts: list[Attempt]) -> None:
        tasks = list(map(self._pickle_task, attempts))
        batch_size = max(1, MAX_SUBMITTED_BYTES // max(map(len, tasks), default=1))
        for span in split_range(0, len(tasks), batch_size):
            keys = list(islice(self._keys, span.stop - span.start))
            futures = self.monitor.client.map(run_task, tasks[span], key=keys, requirements=self.executor.requirements)
            for future, attempt in zip(futures, attempts[span], strict=True):
                self.running[future] = attempt
                future.add_done_callback(self._finished.put)

    def _pickle_task(self, attempt: Attempt) -> bytes:
        isolate = self.reads_images and (attempt.retries or self.executor.isolate_images)
        return dumps(partial(attempt.task, isolate=True) if isolate else attempt.task)

    def collect_results(self, timeout: float) -> list[tuple[int, Any]]:
        """Return the index and result of some finished tasks, or none after `timeout` seconds."""
        self.monitor.check_cluster()
        self._move_blocked_tasks()
        futures: list[Future] = []
        with suppress(queue.Empty):
            while len(futures) < MAX_GATHERED_AT_ONCE:
                if (future := self._finished.get(timeout=0 if futures else timeout)) in self.running:
                    futures.append(future)
        try:
            results = self.monitor.call_client(self.monitor.client.gather, futures) if futures else []
        except KilledWorker:
            self._retry_killed_tasks(futures)
            return []
        return [(self._release(future).task_index, result) for future, result in zip(futures, results, strict=True)]

    def _retry_killed_tasks(self, futures: list[Future]) -> None:
        for future in futures:
            if future.status != "error":
                self._finished.put(future)
            elif (attempt := self._release(future)).retries < MAX_RETRIES:
                self.submit_attempts([attempt._replace(retries=attempt.retries + 1)])
            else:
                raise RunError(
                    f"a task of the stage {self.name!r} killed its worker on {MAX_RETRIES + 1} attempts; "
                    "the workers may need more memory"
                ) from None

    def _move_blocked_tasks(self) -> None:
        """Dask leaves the last tasks of a paused worker there, but assigns it no new ones."""
        if keys := set(self.monitor.list_blocked_keys()):
            self.submit_attempts([self._release(future) for future in list(self.running) if future.key in keys])

    def _release(self, future: Future) -> Attempt:
        future.release()
        return self.running.pop(future)

    def close(self) -> None:
        for future in list(self.running):
            self._release(future)


def _unwrap_result(result: Any) -> Any:
    if isinstance(result, TaskFailure):
        raise result.error
    return result


@contextmanager
def translate_lost_connection(client: Client) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if client.status != "running" or isinstance(error, FutureCancelledError | CommClosedError):
            raise RunError("the connection to the scheduler was lost") from error
        raise
