"""The keywords that every command takes, and the choice between running it and detaching it."""

__lazy_modules__ = ["hopool.execution.detach"]

from typing import Any, TypedDict

from hopool.execution.cluster import ClusterOptions
from hopool.execution.detach import detach_command
from hopool.execution.runner import Command, run_command
from hopool.files import Location

# None with `detach=True`. As in typeshed, `T | MaybeNone` is checked as T, and does not force callers to test for None.
type MaybeNone = Any


class ExecutionOptions(TypedDict, total=False):
    """The keywords that say where a command runs. Every function that uses workers takes them.

    Attributes
    ----------
    workers : int
        The size of the local cluster, by default one worker per core. 0 works in this process.
    memory : str
        Each local worker's memory limit, such as `"2GB"`.
    scheduler : str
        The address of a Dask scheduler to use instead of a local cluster.
    client : distributed.Client
        A connected client to use instead of a local cluster.
    tls_ca, tls_cert, tls_key : str
        The files for a `tls://` scheduler.
    detach : bool
        Hand the command to `scheduler` or `client`, and return None at once. `status` then has its progress and result.
    quiet : bool
        Print nothing. Messages then go only to the logger `hopool`, at level INFO.
    """

    workers: int | None
    memory: str | None
    scheduler: str | None
    client: Any
    tls_ca: str | None
    tls_cert: str | None
    tls_key: str | None
    detach: bool
    quiet: bool


IN_PROCESS = ExecutionOptions(workers=0, quiet=True)


def dispatch_command[Result](
    command: Command[Any, Result], options: ExecutionOptions, *output_files: Location | None
) -> Result | MaybeNone:
    """Run or detach `command`. `output_files` are those that its driver writes outside its output directory."""
    keywords: dict[str, Any] = dict(options)
    detach, quiet = keywords.pop("detach", False), keywords.pop("quiet", False)
    cluster = ClusterOptions(**keywords)
    if not detach:
        return run_command(command, cluster, quiet)
    detach_command(command, cluster, quiet, list(filter(None, output_files)))
    return None
