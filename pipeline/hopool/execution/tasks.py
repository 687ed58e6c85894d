"""The worker's side of every task: process set-up, a per-process cache, counters and error transport."""

__lazy_modules__ = ["distributed", "hopool.execution.checks", "hopool.execution.tls", "threadpoolctl"]

import ctypes
import importlib
import pickle
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache
from typing import Any

from distributed import get_worker, secede
from threadpoolctl import threadpool_limits

from hopool.errors import RequestError, RunError
from hopool.execution.checks import WorkerRequirements, check_worker
from hopool.execution.tls import isolate_tls_errors

RATE_WINDOW_SECONDS = 30
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_ARENA_MAX = -1, -3, -8  # parameters of glibc's mallopt

_thread_state = threading.local()
_cache_lock = threading.Lock()
_cache: dict[Hashable, Any] = {}


@dataclass(frozen=True)
class TaskFailure:
    """An expected error, returned as a value so that Dask does not log a traceback and the task's arguments."""

    error: Exception


class ImageCounters:
    """The source of the dashboard's `images_per_second` and `images_failed` columns."""

    def __init__(self) -> None:
        self.timestamps: deque[float] = deque(maxlen=1000)
        self.failed_count = 0

    def count_image(self, has_failed: bool) -> None:
        self.timestamps.append(time.monotonic())
        self.failed_count += has_failed

    def compute_rate(self) -> float:
        now = time.monotonic()
        recent = [timestamp for timestamp in self.timestamps.copy() if timestamp > now - RATE_WINDOW_SECONDS]
        return round(len(recent) / max(now - recent[0], 1), 1) if recent else 0.0


image_counters = ImageCounters()


@cache
def prepare_process() -> None:
    """Limit BLAS to one thread whatever the environment says, since Dask schedules one task per core."""
    importlib.import_module("scipy.linalg")  # Only a loaded BLAS can be limited.
    threadpool_limits(1)
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        # Dask makes malloc release freed memory at once, so each image's arrays would page-fault again.
        libc.mallopt(M_ARENA_MAX, 1)
        libc.mallopt(M_TRIM_THRESHOLD, 128 * 2**20)
        libc.mallopt(M_MMAP_THRESHOLD, 32 * 2**20)


def load_once[T](key: Hashable, load: Callable[[], T]) -> T:
    """Return `load()`, cached in this process until another `key` is requested, as the next stage does."""
    with _cache_lock:
        if key not in _cache:
            _cache.clear()
            _cache[key] = load()
        return _cache[key]


def clear_process_cache() -> None:
    with _cache_lock:
        _cache.clear()


def run_task(pickled_task: bytes, requirements: WorkerRequirements, dask_worker: Any = None) -> Any:
    """The task is pickled by the driver, so that the scheduler passes it on without unpickling it."""
    worker = dask_worker or get_worker()
    prepare_process()
    isolate_tls_errors()
    worker.metrics["images_per_second"] = lambda _: image_counters.compute_rate()
    worker.metrics["images_failed"] = lambda _: image_counters.failed_count
    _thread_state.holds_slot = True
    try:
        check_worker(requirements, worker.address, worker.memory_manager.memory_limit)
        return pickle.loads(pickled_task)()
    except (RequestError, RunError) as error:
        return TaskFailure(type(error)(str(error)))
    finally:
        _thread_state.holds_slot = False


def release_worker_slot() -> None:
    """Let the worker start its next task while this one waits on storage."""
    if getattr(_thread_state, "holds_slot", False):
        _thread_state.holds_slot = False
        secede()
