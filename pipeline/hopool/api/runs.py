"""The commands that follow and maintain a run directory."""

__lazy_modules__ = ["hopool.commands.clean", "hopool.models.inputs", "hopool.models.runs"]


from hopool.api.pages import locate_page
from hopool.commands.clean import CleanCommand
from hopool.commands.status import cancel_command, get_status
from hopool.errors import RequestError
from hopool.execution.dispatch import IN_PROCESS, dispatch_command
from hopool.files import Location
from hopool.job.loading import split_storage_settings
from hopool.job.overrides import Overrides
from hopool.models.inputs import Url
from hopool.models.runs import Run, open_model
from hopool.store.locks import Status


def clean(run: Url, settings: Overrides = None) -> int:
    """Delete a run's signatures and caches. Its models, results, splits and vocabularies stay.

    Parameters
    ----------
    run : str or path
        The run directory.
    settings : mapping or list of str, optional
        `storage.*` keys.

    Returns
    -------
    int
        The number of bytes freed.

    Examples
    --------
    >>> import hopool.demo
    >>> photos = hopool.demo.write_patches("photos", per_class=3)
    >>> run = hopool.run("fast", photos, "runs/a", workers=0, quiet=True)
    >>> hopool.clean("runs/a") > 0
    True
    """
    return dispatch_command(CleanCommand(_locate_run(run, settings)), IN_PROCESS)


def status(run: Url, settings: Overrides = None) -> Status:
    """Return the progress of the command that is running in a run or a store, or else how the last one ended.

    Parameters
    ----------
    run : str or path
        The run directory or the store; or the output file of a detached command that has neither.
    settings : mapping or list of str, optional
        `storage.*` keys.

    Returns
    -------
    Status
        `state` is queued, running, stalled, done, failed or cancelled. `command` names the command, and
        `result` is what it returned. A finished run also has its `metrics`.

    Examples
    --------
    >>> import hopool.demo
    >>> photos = hopool.demo.write_patches("photos", per_class=3)
    >>> run = hopool.run("fast", photos, "runs/a", workers=0, quiet=True)
    >>> hopool.status("runs/a")["state"]
    'done'
    """
    return get_status(_locate_run(run, settings))


def cancel(run: Url, settings: Overrides = None) -> bool:
    """Ask the command that is running in a run or a store to stop. Its finished work is kept.

    Parameters
    ----------
    run, settings
        As for `status`.

    Returns
    -------
    bool
        Whether there was a command to stop.

    Examples
    --------
    >>> import hopool.demo
    >>> photos = hopool.demo.write_patches("photos", per_class=3)
    >>> run = hopool.run("fast", photos, "runs/a", workers=0, quiet=True)
    >>> hopool.cancel("runs/a")
    False
    """
    return cancel_command(_locate_run(run, settings))


def fetch_report(run: Url, out: Url | None = None, settings: Overrides = None) -> Run:
    """Open a finished run, and copy its report to `out` if that is given."""
    storage = split_storage_settings(settings)[0]
    model = open_model(run, storage, {})
    if not isinstance(model, Run):
        raise RequestError(f"{model.location} is a model directory, and only its run has a report")
    if page := locate_page(out, storage, "report"):
        if (content := (model.folder / "report.html").read_bytes()) is None:
            raise RequestError(f"{model.folder / 'report.html'} is missing: repeat the run's command")
        page.write_bytes(content)
    return model


def _locate_run(run: Url, settings: Overrides) -> Location:
    return split_storage_settings(settings)[0].locate_output(run)
