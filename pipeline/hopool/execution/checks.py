"""What a command requires of the processes of a cluster."""

import secrets
import sys
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from hopool.errors import RequestError, RunError
from hopool.files import Location
from hopool.job.settings import format_size
from hopool.version import __version__


def describe_versions() -> str:
    return f"Python {sys.version_info.major}.{sys.version_info.minor} and hopool {__version__}"


@dataclass(frozen=True)
class WorkerRequirements:
    """Every task carries these, so a worker that joins later is checked too."""

    files: tuple[Location, ...]
    min_bytes: int
    versions: str = field(default_factory=describe_versions)
    token: str = field(default_factory=secrets.token_hex)  # Each command checks anew.


def check_versions(versions: Any) -> None:
    """Check the result of `Client.get_versions`. Dask only warns, and a worker then fails to unpickle a task."""
    for name, process in {"the scheduler": versions["scheduler"], **versions["workers"]}.items():
        python_version = ".".join(process["host"]["python"].split(".")[:2])
        actual = f"Python {python_version} and hopool {process['packages'].get('hopool') or '(not installed)'}"
        _compare_versions(name, actual, describe_versions())


def _compare_versions(name: str, actual: str, expected: str) -> None:
    if actual != expected:
        raise RequestError(f"{name} has {actual}, but the client has {expected}: install the same versions on both")


@lru_cache(16)
def check_worker(requirements: WorkerRequirements, address: str, memory_limit: int | None) -> None:
    """Raise `RequestError` unless this process meets `requirements`."""
    name = f"the worker {address}"
    _compare_versions(name, describe_versions(), requirements.versions)
    if memory_limit and memory_limit < requirements.min_bytes:
        needed = format_size(requirements.min_bytes)
        raise RequestError(f"{name} has a memory limit of {format_size(memory_limit)}, and this job needs {needed}")
    try:
        error = next((f"cannot see {file}" for file in requirements.files if file.get_version() is None), None)
    except RunError as storage_error:
        error = str(storage_error)
    if error:
        raise RequestError(f"{name} {error}; workers need shared storage, such as S3, and their own credentials")
