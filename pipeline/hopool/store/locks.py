"""One writer at a time in a directory, and a status that anyone who can read the directory can see.

A command writes its lock file and then lists the others, so of two that start together at least one sees the other.
Nothing depends on conditional writes or on synchronized clocks: a lock is alive while its content keeps changing.
"""

import os
import secrets
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, Required, Self, TypedDict

import psutil

from hopool.errors import RunError
from hopool.files import Location

HEARTBEAT_SECONDS = 1.0
HEARTBEAT_TIMEOUT_SECONDS = 20.0
STALLED_SECONDS = 60.0  # A lock with a timestamp further from the reader's clock is watched for a heartbeat.
WATCHED_HEARTBEATS = 4
QUEUE_TIMEOUT_SECONDS = 3600.0  # A queued command has no process that could send heartbeats.
LOCK_DIRECTORY = "claims"
CANCELLED_REASON = "the run was cancelled"

_held_tokens: set[str] = set()


class StageStatus(TypedDict):
    stage: str
    done: int
    total: int
    unit: str
    failed: int
    per_second: float
    seconds_left: float | None


class Status(TypedDict, total=False):
    """The state of the command that is running in a directory, or else of the last one that ran there."""

    state: Required[Literal["queued", "waiting", "running", "stalled", "done", "failed", "cancelled"]]
    command: str
    stage: str
    done: int
    total: int
    unit: str
    failed: int
    per_second: float
    seconds_left: float | None
    error: str | None
    result: Any
    metrics: Any
    updated: float
    token: str
    attempt: int
    machine: str
    pid: int
    shared: bool
    detached: bool


def _identify_machine() -> str:
    """Containers can share a host name but not process ids, so the PID namespace is part of the identity."""
    namespace = Path("/proc/self/ns/pid").stat().st_ino if psutil.LINUX else 0
    return f"{socket.gethostname()} {round(psutil.boot_time() / 60)} {namespace}"


def _is_holder_dead(lock: Status) -> bool:
    """Return whether the lock's process is known to have ended, which only its own machine can tell."""
    if lock.get("machine") != _identify_machine():
        return False
    if lock["pid"] == os.getpid():  # Storage may have failed while this process was releasing the lock.
        return lock["token"] not in _held_tokens
    try:
        return bool(psutil.Process(lock["pid"]).status() == psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return True


def _is_alive(directory: Location, lock: Status) -> bool:
    """An old or future timestamp may be clock skew, so that lock is dead only if its file does not change."""
    if _is_holder_dead(lock):
        return False
    return abs(time.time() - lock["updated"]) < STALLED_SECONDS or _wait_for_heartbeat(directory, lock)


def _is_restarting(lock: Status) -> bool:
    """Return whether the cluster may still restart the command on another worker."""
    return lock.get("detached", False) and abs(time.time() - lock["updated"]) < STALLED_SECONDS


def _wait_for_heartbeat(directory: Location, lock: Status) -> bool:
    """Return whether the lock's file changes within `WATCHED_HEARTBEATS`."""
    for _ in range(4 * WATCHED_HEARTBEATS):
        time.sleep(HEARTBEAT_SECONDS / 4)
        if _read_status_file(_locate_lock(directory, lock["token"])) != lock:
            return True
    return False


def _locate_lock(directory: Location, token: str, suffix: str = "json") -> Location:
    return directory / LOCK_DIRECTORY / f"{token}.{suffix}"


def _read_status_file(file: Location) -> Status | None:
    status = file.read_json()
    is_valid = isinstance(status, dict) and {"state", "updated", "token", *StageStatus.__annotations__} <= status.keys()
    return status if is_valid else None


def read_locks(directory: Location) -> list[Status]:
    names = [name for name in (directory / LOCK_DIRECTORY).list_children() if name.endswith(".json")]
    return [lock for name in names if (lock := _read_status_file(directory / LOCK_DIRECTORY / name))]


def read_status(directory: Location) -> Status | None:
    """Return the status of the running command, the exclusive one first, or else how the last command ended."""
    locks = [lock for lock in read_locks(directory) if lock["state"] == "running"]
    stored = _read_status_file(directory / "status.json")
    live_locks = [lock for lock in locks if _is_restarting(lock) or _is_alive(directory, lock)]
    if stored and stored["state"] == "queued" and all(lock["token"] != stored["token"] for lock in locks):
        if time.time() - stored["updated"] > QUEUE_TIMEOUT_SECONDS:
            stored["state"] = "stalled"
        elif not stored.get("shared") or not live_locks:
            live_locks = [lock for lock in live_locks if not lock.get("shared")] or [stored]
    if live_locks:
        return max(live_locks, key=lambda lock: (not lock.get("shared"), lock["updated"]))
    # A command that ends removes the dead locks, so those that remain are later than the stored status.
    return locks[0] | {"state": "stalled"} if locks else stored


def check_not_running(directory: Location, shared: bool = False) -> None:
    """Raise `RunError` if a command holds an exclusive lock or, with `shared=True`, a shared one."""
    for lock in read_locks(directory):
        if lock["state"] == "running" and lock.get("shared", False) == shared and _is_alive(directory, lock):
            raise _make_busy_error(directory)


def write_queued_status(
    directory: Location, token: str, command_name: str, stage: StageStatus, is_exclusive: bool
) -> None:
    command = {"command": command_name, "shared": not is_exclusive, "token": token}
    (directory / "status.json").write_json({"state": "queued", **command, "updated": time.time(), **stage})


def request_cancellation(directory: Location, status: Status) -> None:
    """A command that has not started is cancelled at once, and stops if the cluster starts it later."""
    _locate_lock(directory, status["token"], "cancel").write_bytes(b"")
    if "pid" not in status:
        (directory / "status.json").write_json(status | {"state": "cancelled", "error": CANCELLED_REASON})


def _make_busy_error(directory: Location) -> RunError:
    return RunError(f"another command is running in {directory}: wait for it, or stop it with hopool cancel")


class DirectoryLock:
    """Locks a directory for a `with` block, and publishes `get_stage()` with every heartbeat.

    `request_stop` is called with a reason when the command is cancelled or loses the lock. A lock that is not
    `is_exclusive` blocks no other command: it only makes its own visible to `status` and `cancel`. Only a
    detached command has its `token` in advance.
    """

    def __init__(
        self,
        directory: Location,
        token: str | None,
        command_name: str,
        get_stage: Callable[[], StageStatus],
        request_stop: Callable[[str], None],
        is_exclusive: bool = True,
    ) -> None:
        self.directory, self.token, self.command_name = directory, token or secrets.token_hex(8), command_name
        self.is_detached = token is not None
        self.get_stage, self.request_stop, self.is_exclusive = get_stage, request_stop, is_exclusive
        self.file = _locate_lock(directory, self.token)
        self.attempt = 1
        self.result: Any = None
        self.stores_status = True
        self._is_cancelled = self._is_lost = False
        self._released = threading.Event()
        self._heartbeat = threading.Thread(target=self._send_heartbeats, daemon=True)

    def __enter__(self) -> Self:
        # A cluster restarts a detached command under the same token when its worker dies.
        if earlier := _read_status_file(self.file):
            self.attempt += earlier.get("attempt", 0)
        _held_tokens.add(self.token)
        try:
            if self.is_exclusive:
                self._wait_for_other_locks()
            self.file.write_json(self._build_status("running"))
            self._poll_signals()
        except BaseException:
            _held_tokens.discard(self.token)
            with suppress(RunError):
                self.file.remove_file()
            raise
        self._heartbeat.start()
        return self

    def __exit__(self, error_class: Any, error: BaseException | None, traceback: Any) -> None:
        self._released.set()
        self._heartbeat.join()
        if not self._is_lost:
            # The two steps fail independently, so that the lock is released on a full disk.
            with suppress(RunError):
                self._store_status(error)
            with suppress(RunError):
                self.file.remove_file()
                _locate_lock(self.directory, self.token, "cancel").remove_file()
                self._remove_dead_shared_locks()
        _held_tokens.discard(self.token)

    def _store_status(self, error: BaseException | None) -> None:
        file = self.directory / "status.json"
        if not self.stores_status or self._would_hide(_read_status_file(file)):
            return
        is_cancelled = self._is_cancelled or isinstance(error, KeyboardInterrupt)
        state = "done" if error is None else "cancelled" if is_cancelled else "failed"
        file.write_json(self._build_status(state) | {"error": error and str(error), "result": self.result})

    def _would_hide(self, previous: Status | None) -> bool:
        """Return whether `previous` matters more: a later detached command's, or an unfinished exclusive command's."""
        if previous is None or previous["token"] == self.token:
            return False
        if self.is_detached:
            return previous["state"] == "queued"
        return not self.is_exclusive and previous["state"] != "done" and not previous.get("shared")

    def _remove_dead_shared_locks(self) -> None:
        for lock in read_locks(self.directory):
            if lock.get("shared") and (_is_holder_dead(lock) or not _wait_for_heartbeat(self.directory, lock)):
                _locate_lock(self.directory, lock["token"]).remove_file()

    def _build_status(self, state: str) -> dict[str, Any]:
        holder = {"token": self.token, "attempt": self.attempt, "machine": _identify_machine(), "pid": os.getpid()}
        command = {"command": self.command_name, "shared": not self.is_exclusive, "detached": self.is_detached}
        return {"state": state, **command, **self.get_stage(), "updated": time.time(), **holder}

    def _wait_for_other_locks(self) -> None:
        """Return once no other exclusive lock exists. Remove dead locks, and raise `RunError` for a live one."""
        last_changes: dict[str, tuple[Status, float]] = {}
        while True:
            self.file.write_json(self._build_status("waiting"))
            others = [lock for lock in read_locks(self.directory) if lock["token"] != self.token]
            for lock in others:
                token = lock["token"]
                earlier, change_time = last_changes.setdefault(token, (lock, time.monotonic()))
                if lock == earlier:
                    if _is_holder_dead(lock) or time.monotonic() - change_time > HEARTBEAT_TIMEOUT_SECONDS:
                        _locate_lock(self.directory, token).remove_file()
                elif not lock.get("shared") and (lock["state"] == "running" or token < self.token):
                    raise _make_busy_error(self.directory)
                else:
                    last_changes[token] = lock, time.monotonic()
            if all(lock.get("shared") for lock in others):
                return
            time.sleep(0.1)

    def _poll_signals(self) -> None:
        names = self.file.parent.list_children()
        if f"{self.token}.cancel" in names:
            self._is_cancelled = True
            self.request_stop(CANCELLED_REASON)
        if self.is_exclusive and self.file.name not in names:
            self._is_lost = True
            self.request_stop(
                f"another command removed the lock file {self.file}: no heartbeat for {HEARTBEAT_TIMEOUT_SECONDS:g} s"
            )

    def _send_heartbeats(self) -> None:
        while not self._released.wait(HEARTBEAT_SECONDS) and not self._is_lost:
            with suppress(RunError):  # The command itself reports a persistent storage error.
                self._poll_signals()
                if not self._is_lost:
                    self.file.write_json(self._build_status("running"))
