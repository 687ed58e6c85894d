"""Watch a cluster from the driver, so that no wait for it is endless and every wait can be cancelled."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any

import dask
from dask.utils import parse_timedelta
from distributed import Client

from hopool.errors import RunError
from hopool.execution.cancellation import Cancellation
from hopool.execution.progress import Progress
from hopool.execution.scheduler import WorkerSummary, prepare_scheduler

POLL_SECONDS = 1.0
WAKE_SECONDS = 0.1
SCHEDULER_TIMEOUT_SECONDS = 120.0
PAUSE_TIMEOUT_SECONDS = 10.0
BLOCKED_TASK_SECONDS = 8.0
DEFAULT_NO_WORKERS_TIMEOUT = "1h"
logger = logging.getLogger(__name__)


class Stopwatch:
    """Measures how long a condition has held. A gap between updates counts little, as the driver was not waiting."""

    def __init__(self) -> None:
        self.seconds, self._last_time = 0.0, time.monotonic()

    def update_seconds(self, holds: bool) -> float:
        previous_time, self._last_time = self._last_time, time.monotonic()
        self.seconds = self.seconds + min(self._last_time - previous_time, 1.0) if holds else 0.0
        return self.seconds


class ClusterMonitor:
    """Polls the scheduler on the client's event loop. The driver's thread calls the methods."""

    def __init__(self, client: Client, cancellation: Cancellation, progress: Progress) -> None:
        self.client, self.cancellation, self.progress = client, cancellation, progress
        self.workers: WorkerSummary | None = None
        self._has_reply = False
        self._since_reply, self._without_workers, self._all_blocked = Stopwatch(), Stopwatch(), Stopwatch()
        self._any_blocked = Stopwatch()
        self._polling: Future[None] | None = None

    def start_polling(self) -> None:
        self.call_client(self.client.run_on_scheduler, prepare_scheduler)
        self.call_client(self._poll_scheduler)
        self._polling = self._start_call(self._poll_forever)

    def stop_polling(self) -> None:
        if self._polling:
            self._polling.cancel()

    def call_client(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Call a blocking method of the client, and `check_cluster` until it returns."""
        call = self._start_call(method, *arguments, **options)
        try:
            while not wait([call], WAKE_SECONDS).done:
                self.check_cluster()
            return call.result()
        finally:
            call.cancel()

    def check_cluster(self) -> None:
        """Raise `RunError` if the command is cancelled, or if the cluster has been unusable for too long."""
        self.cancellation.raise_if_requested()
        if self._polling and self._polling.done():
            self._polling.result()
        has_reply, self._has_reply = self._has_reply, False
        if self._since_reply.update_seconds(not has_reply) > SCHEDULER_TIMEOUT_SECONDS:
            raise RunError(f"the scheduler has not answered for {SCHEDULER_TIMEOUT_SECONDS:g} s")
        if self.workers:
            self._check_workers(self.workers["worker_count"], self.workers["blocked_count"])

    def list_blocked_keys(self) -> list[Any]:
        """Return the tasks that wait on paused workers. The delay lets a heartbeat report any that are running."""
        keys = self.workers["blocked_keys"] if self.workers else []
        return keys if self._any_blocked.update_seconds(bool(keys)) > BLOCKED_TASK_SECONDS else []

    def _check_workers(self, worker_count: int, blocked_count: int) -> None:
        if not worker_count and not self._without_workers.seconds:
            logger.info("waiting for a worker to join %s", self.client.scheduler.address)
        timeout = dask.config.get("distributed.scheduler.no-workers-timeout") or DEFAULT_NO_WORKERS_TIMEOUT
        if self._without_workers.update_seconds(not worker_count) > parse_timedelta(timeout):
            raise RunError(f"the cluster has had no worker for {timeout}")
        if self._all_blocked.update_seconds(0 < worker_count == blocked_count) > PAUSE_TIMEOUT_SECONDS:
            raise RunError(
                f"every worker has been paused for {PAUSE_TIMEOUT_SECONDS:g} s, with its memory near its limit: "
                "restart the workers, or give them more memory"
            )

    def _start_call(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> Future[Any]:
        async def call_method() -> Any:
            return await method(*arguments, **options)  # On its own event loop, the client returns coroutines.

        loop: Any = self.client.loop
        return asyncio.run_coroutine_threadsafe(call_method(), loop.asyncio_loop)

    async def _poll_scheduler(self) -> None:
        progress = self.progress
        total = progress.total if progress.is_active else 0
        label = f"{progress.unit}: {progress.stage}"
        self.workers = await self.client.scheduler.poll_hopool(label=label, done=progress.done, total=total)
        self._has_reply = True

    async def _poll_forever(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            with suppress(OSError):  # One connection may fail while the scheduler lives.
                await self._poll_scheduler()
