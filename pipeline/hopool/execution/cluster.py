"""Start a local Dask cluster, or connect to an existing one."""

__lazy_modules__ = [
    "dask",
    "dask.system",
    "dask.utils",
    "distributed",
    "distributed.system",
    "hopool.execution.dask_executor",
    "hopool.execution.tls",
]

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import dask
from dask.system import CPU_COUNT
from dask.utils import parse_bytes
from distributed import Client, LocalCluster, Security
from distributed.system import MEMORY_LIMIT

from hopool.errors import RequestError, RunError
from hopool.execution.dask_executor import DaskExecutor
from hopool.execution.devices import start_device_workers
from hopool.execution.executors import Executor, InProcessExecutor
from hopool.execution.tls import isolate_tls_errors
from hopool.job.settings import NetworkSettings

LOOPBACK = "127.0.0.1"
MAX_WORKERS = 1024
CLOSE_TIMEOUT_SECONDS = 2
MIN_MEMORY_LIMIT = 500_000_000
DEFAULT_WORKER_BYTES = 1_500_000_000  # By default, only as many workers start as fit in memory at this size.
# A terminal also sends SIGINT to the workers, but the driver is what stops them.
IGNORE_SIGINT = "import signal\nsignal.signal(signal.SIGINT, signal.SIG_IGN)"
LOCAL_CLUSTER_CONFIG = {
    # Dask's monitors share the workers' cores.
    "distributed.worker.profile.interval": "500ms",
    "distributed.worker.memory.monitor-interval": "250ms",
    "distributed.admin.tick.interval": "500ms",
    "distributed.admin.system-monitor.interval": "2s",
    # Workers hold no results to spill, so a paused worker would never resume.
    "distributed.worker.memory.pause": False,
    "distributed.worker.memory.spill": False,
}
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ClusterOptions:
    """Where tasks run: on a local cluster by default, and in this process with `workers=0`."""

    workers: int | None = None
    memory: str | None = None
    scheduler: str | None = None
    client: Any = None  # a Client, but dataclasses would resolve that name and import distributed in every command
    tls_ca: str | None = None
    tls_cert: str | None = None
    tls_key: str | None = None

    def __post_init__(self) -> None:
        is_local = self.workers is not None or self.memory is not None
        if is_local + (self.scheduler is not None) + (self.client is not None) > 1:
            names = [name for name in ("workers", "memory", "scheduler", "client") if getattr(self, name) is not None]
            values = " and ".join(f"{name}={getattr(self, name)!r}" for name in names)
            raise RequestError(f"workers/memory, scheduler and client are mutually exclusive; got {values}")
        if self.workers is not None and not 0 <= self.workers <= MAX_WORKERS:
            raise RequestError(f"workers must be from 0 to {MAX_WORKERS:,}; got {self.workers}")
        if self._tls_files and not self._uses_tls:
            raise RequestError("TLS files need a scheduler address that starts with tls://")
        for file in self._tls_files.values():
            if not Path(file).is_file():
                raise RequestError(f"the TLS file {file} does not exist")
        if self.memory is not None and _parse_memory(self.memory) < MIN_MEMORY_LIMIT:
            raise RequestError(f"memory must be a size of 500MB or more, such as 2GB; got {self.memory!r}")

    @property
    def is_remote(self) -> bool:
        return self.scheduler is not None or self.client is not None

    @property
    def _uses_tls(self) -> bool:
        return (self.scheduler or "").startswith("tls://")

    @property
    def _tls_files(self) -> dict[str, str]:
        files = {"tls_ca_file": self.tls_ca, "tls_client_cert": self.tls_cert, "tls_client_key": self.tls_key}
        return {name: file for name, file in files.items() if file}

    def create_executor(self, is_small: bool = False) -> Executor:
        """By default, work that `is_small` runs in this process, where it ends before a cluster could start."""
        if self.workers == 0 or (is_small and self == ClusterOptions()):
            return InProcessExecutor()
        return DaskExecutor(self.connect_client, self.is_remote)

    @contextmanager
    def connect_client(self, network: NetworkSettings | None = None) -> Iterator["Client"]:
        """With a `network`, a local cluster also gets a device worker for each GPU."""
        isolate_tls_errors()
        connection: Any = nullcontext(self.client)
        if self.client is None:
            connection = self._connect_scheduler() if self.scheduler else self._start_local_cluster(network)
        with connection as client:
            logger.info("dashboard: %s", client.dashboard_link)
            yield client

    @contextmanager
    def _connect_scheduler(self) -> Iterator["Client"]:
        security: Any = Security(**self._tls_files)
        if self._uses_tls and not (security.tls_ca_file and security.tls_client_cert):
            raise RequestError("a tls:// scheduler needs --tls-ca, --tls-cert and --tls-key, or Dask's own settings")
        timeout = os.environ.get("DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT", "10s")
        with _silence_dask_log(), dask.config.set({"distributed.comm.timeouts.connect": timeout}):
            try:
                client = Client(self.scheduler, security=security, set_as_default=False)
            except (OSError, ValueError) as error:
                error_class = RunError if isinstance(error, OSError) else RequestError
                cause = error.__cause__ or error
                raise error_class(f"cannot reach the scheduler at {self.scheduler}: {cause}") from None
            try:
                yield client
            finally:
                with suppress(TimeoutError):  # The scheduler is frozen.
                    client.close(timeout=CLOSE_TIMEOUT_SECONDS)

    @contextmanager
    def _start_local_cluster(self, network: NetworkSettings | None) -> Iterator["Client"]:
        worker_count = self.workers or max(1, min(CPU_COUNT, MEMORY_LIMIT // DEFAULT_WORKER_BYTES))
        with (
            start_device_workers(network) as device_variables,
            _silence_dask_log(),
            _isolate_caller(),
            dask.config.set(LOCAL_CLUSTER_CONFIG),
        ):
            cluster = LocalCluster(
                n_workers=worker_count,
                threads_per_worker=1,
                memory_limit=self.memory or MEMORY_LIMIT // worker_count,
                protocol="tcp",
                host=LOOPBACK,
                dashboard_address=f"{LOOPBACK}:0",
                worker_dashboard_address=f"{LOOPBACK}:0",
                scheduler_sync_interval=60,
                env=device_variables,
                preload=[IGNORE_SIGINT],
                silence_logs=logging.CRITICAL,
            )
            with cluster, Client(cluster, set_as_default=False) as client:
                yield client


def _parse_memory(text: str) -> int:
    try:
        return parse_bytes(text)
    except ValueError:
        return 0


@contextmanager
def _silence_dask_log() -> Iterator[None]:
    _ = Client  # Importing distributed sets its loggers' levels, so the import comes first.
    with ExitStack() as stack:
        for dask_logger in map(logging.getLogger, ("distributed", "distributed.client")):
            stack.callback(dask_logger.setLevel, dask_logger.level)
            dask_logger.setLevel(logging.CRITICAL + 1)
        yield


@contextmanager
def _isolate_caller() -> Iterator[None]:
    """Keep spawned workers from running the caller's script again, and undo Dask's changes to the environment."""
    main_module, environment = sys.modules["__main__"], dict(os.environ)
    substitute = sys.modules["__main__"] = ModuleType("__main__")
    vars(substitute).update(vars(main_module), __file__=None, __spec__=None)
    try:
        yield
    finally:
        sys.modules["__main__"] = main_module
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)
