"""The scheduler's side of a command: it shows the driver's progress on the dashboard, and describes the workers."""

import asyncio
from typing import Any, TypedDict

from distributed.scheduler import TaskPrefix

from hopool.execution.tls import isolate_tls_errors

PROGRESS_TTL_SECONDS = 10  # The bar of a driver that has died is removed after this.


class WorkerSummary(TypedDict):
    worker_count: int
    thread_count: int
    blocked_count: int  # of workers that are paused for lack of memory, and have no task running that could free it
    blocked_keys: list[Any]  # of the tasks that wait on those workers


class DriverHandler:
    """Answers the polls of drivers."""

    def __init__(self, scheduler: Any) -> None:
        self.scheduler = scheduler
        self._timers: dict[str, asyncio.TimerHandle] = {}

    def answer_poll(self, label: str, done: int, total: int) -> WorkerSummary:
        if total:
            self._show_progress(label, done, total)
        workers = self.scheduler.workers.values()
        blocked = [w for w in workers if w.status.name == "paused" and w.executing.keys() <= w.long_running]
        return WorkerSummary(
            worker_count=len(workers),
            thread_count=sum(worker.nthreads for worker in workers),
            blocked_count=len(blocked),
            blocked_keys=[task.key for worker in blocked for task in worker.processing - worker.long_running],
        )

    def _show_progress(self, label: str, done: int, total: int) -> None:
        """The dashboard draws a bar for each task prefix, but the scheduler holds only a window of a stage's tasks.

        So the stage gets a prefix without tasks, whose counts are the stage's own.
        """
        prefixes = self.scheduler.task_prefixes
        prefixes.setdefault(label, TaskPrefix(label)).states.update(released=done, queued=max(total - done, 0))
        if timer := self._timers.get(label):
            timer.cancel()
        self._timers[label] = asyncio.get_running_loop().call_later(PROGRESS_TTL_SECONDS, prefixes.pop, label, None)


def prepare_scheduler(dask_scheduler: Any) -> None:
    isolate_tls_errors()
    dask_scheduler.handlers.setdefault("poll_hopool", DriverHandler(dask_scheduler).answer_poll)


def is_task_retained(key: str, dask_scheduler: Any) -> bool:
    """Return whether the scheduler keeps the task once the client has disconnected."""
    task = dask_scheduler.tasks.get(key)
    return task is not None and any(client.client_key == "fire-and-forget" for client in task.who_wants or ())
