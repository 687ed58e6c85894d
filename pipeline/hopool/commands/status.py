"""`hopool status` and `hopool cancel`. They read and write only status files, so they need no runner."""

from hopool.errors import raise_as_request_error
from hopool.files import Location
from hopool.store.directories import OutputDirectory
from hopool.store.locks import Status, read_status, request_cancellation


def _find_records_directory(location: Location) -> Location:
    with raise_as_request_error():
        run = OutputDirectory(location, "run")
        for directory in (run, OutputDirectory(location, "store"), OutputDirectory(location, "command")):
            if directory.read_marker():
                return directory.records_directory
        run.require_marker()
    return run.records_directory


def get_status(location: Location) -> Status:
    directory = _find_records_directory(location)
    status = read_status(directory) or Status(state="stalled")
    if status["state"] == "done" and (metrics := (directory / "metrics.json").read_json()):
        status["metrics"] = metrics
    return status


def cancel_command(location: Location) -> bool:
    directory = _find_records_directory(location)
    status = read_status(directory)
    if status is None or status["state"] not in ("queued", "running", "stalled"):
        return False
    request_cancellation(directory, status)
    return True
