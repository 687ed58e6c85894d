"""The commands that learn from a source, or prepare to."""

__lazy_modules__ = [
    "hopool.commands.index",
    "hopool.commands.inspect",
    "hopool.commands.plan",
    "hopool.commands.run",
    "hopool.commands.sweep",
    "hopool.job.stored_presets",
    "hopool.job.sweeps",
    "hopool.models.inputs",
    "hopool.models.runs",
    "hopool.stages.request",
]

from dataclasses import replace
from typing import Any, Unpack

from hopool.api.pages import locate_page
from hopool.commands.index import IndexCommand
from hopool.commands.inspect import InspectCommand
from hopool.commands.plan import PlanCommand
from hopool.commands.run import RunCommand
from hopool.commands.sweep import SweepCommand
from hopool.execution.dispatch import IN_PROCESS, ExecutionOptions, MaybeNone, dispatch_command
from hopool.execution.runner import Command
from hopool.job.loading import JobLike, load_job
from hopool.job.overrides import Overrides
from hopool.job.stored_presets import apply_stored_presets
from hopool.job.sweeps import expand_grid
from hopool.models.inputs import Url
from hopool.models.results import EncodeCounts, Plan
from hopool.models.runs import Run
from hopool.stages.request import RunRequest, build_request


def run(
    job: JobLike = "default",
    data: Url = "",
    out: Url = "",
    settings: Overrides = None,
    *,
    relearn: bool = False,
    **options: Unpack[ExecutionOptions],
) -> Run | MaybeNone:
    """Train and test a classifier, reusing whatever `out` already holds.

    Parameters
    ----------
    job : str, path, mapping or Job
        A preset's name, a TOML file, or the tables of one.
    data : str or path
        The path or URL of the labelled images.
    out : str or path
        The path or URL of the run directory: new, empty or an earlier run.
    settings : mapping or list of str, optional
        Overrides of the job, such as `{"coder.alpha": 0.2}` or `["coder.alpha=0.2"]`.
    relearn : bool
        Draw the split and learn the vocabulary again.
    **options
        The keywords of `ExecutionOptions`, such as `workers`, `scheduler`, `detach` and `quiet`.

    Returns
    -------
    Run
        The saved model with its results.

    Raises
    ------
    RequestError
        If a path, key or value is invalid.
    RunError
        If the run stopped before it finished. The same call resumes it.

    Examples
    --------
    >>> import hopool.demo
    >>> photos = hopool.demo.write_patches("photos", per_class=3)
    >>> run = hopool.run("fast", photos, "runs/a", workers=0, quiet=True)
    >>> run.metrics["n_train"], run.metrics["n_test"]
    (24, 24)
    """
    request = _build_request(job, data, out, settings, relearn)
    return _train_model(RunCommand(request), request, options)


def sweep(
    job: JobLike = "default",
    data: Url = "",
    out: Url = "",
    grid: Overrides = None,
    settings: Overrides = None,
    *,
    relearn: bool = False,
    **options: Unpack[ExecutionOptions],
) -> Run | MaybeNone:
    """Compare a grid of settings on training images, then `run` the best.

    Parameters
    ----------
    grid : mapping or list of str, optional
        The values of each key, such as `{"pooling.top": [3, 7]}`. It extends a job file's `sweep` table.
    job, data, out, settings, relearn
        As for `run`.
    **options
        The keywords of `ExecutionOptions`.

    Returns
    -------
    Run
        Its `sweep` has a row for each setting.

    Examples
    --------
    >>> import hopool.demo
    >>> photos = hopool.demo.write_patches("photos", per_class=3)
    >>> run = hopool.sweep("fast", photos, "runs/a", {"classifier.kind": ["kda", "ridge"]}, workers=0, quiet=True)
    >>> [row["classifier.kind"] for row in run.sweep]
    ['kda', 'ridge']
    """
    candidates = expand_grid(job, grid, settings)
    request = _build_request(candidates[0].job, data, out, None, relearn)
    candidates = [replace(item, job=apply_stored_presets(item.job, request.stored_presets)) for item in candidates]
    return _train_model(SweepCommand(request, candidates), request, options)


def index(
    job: JobLike = "default",
    data: Url = "",
    out: Url = "",
    settings: Overrides = None,
    *,
    relearn: bool = False,
    **options: Unpack[ExecutionOptions],
) -> EncodeCounts | MaybeNone:
    """Fit an encoder and store the signature of every image, without labels.

    `search`, `duplicates` and `suggest` then work on `out`, and a `run` of the same job there encodes nothing again.
    The parameters are those of `run`.

    Returns
    -------
    EncodeCounts

    Examples
    --------
    >>> import hopool.demo
    >>> photos = hopool.demo.write_patches("photos", per_class=3)
    >>> hopool.index("fast", photos, "runs/b", workers=0, quiet=True)["n_images"]
    48
    """
    return dispatch_command(IndexCommand(_build_request(job, data, out, settings, relearn)), options)


def submit(
    job: JobLike = "default",
    data: Url = "",
    out: Url = "",
    settings: Overrides = None,
    *,
    relearn: bool = False,
    **options: Unpack[ExecutionOptions],
) -> None:
    """Call `run` with `detach=True`. `status` and `cancel` then need only `out`.

    The parameters are those of `run`. Either `scheduler` or `client` is required.

    Examples
    --------
    >>> import hopool
    >>> hopool.submit("fast", "s3://bucket/photos", "s3://bucket/run", scheduler="tcp://host:8786")  # doctest: +SKIP
    """
    options["detach"] = True
    run(job, data, out, settings, relearn=relearn, **options)


def inspect(
    source: Url,
    job: JobLike = "default",
    settings: Overrides = None,
    *,
    sheet: Url | None = None,
    **options: Unpack[ExecutionOptions],
) -> list[str] | MaybeNone:
    """Describe a source's files, labels, duplicates and pixels.

    Parameters
    ----------
    source : str or path
        The path or URL of the images.
    sheet : str or path, optional
        An HTML file to write a contact sheet to.
    job, settings
        As for `run`.
    **options
        The keywords of `ExecutionOptions`.

    Returns
    -------
    list of str
        The lines that the command prints.

    Examples
    --------
    >>> import hopool.demo
    >>> photos = hopool.demo.write_patches("photos", per_class=3)
    >>> "depths: 8-bit colour (48)" in hopool.inspect(photos, quiet=True)
    True
    """
    loaded = load_job(job, settings)
    page = locate_page(sheet, loaded.storage, "contact sheet")
    return dispatch_command(InspectCommand(loaded, loaded.storage.locate_source(source), page), options, page)


def plan(job: JobLike = "default", data: Url = "", settings: Overrides = None) -> Plan:
    """Estimate a job's signature length, disk, peak memory and core-hours from a small timed sample.

    Parameters
    ----------
    job, data, settings
        As for `run`.

    Returns
    -------
    Plan

    Examples
    --------
    >>> import hopool.demo
    >>> photos = hopool.demo.write_patches("photos", per_class=3)
    >>> hopool.plan("fast", photos)["solver"]
    'exact'
    """
    loaded = load_job(job, settings)
    return dispatch_command(PlanCommand(loaded, loaded.storage.locate_source(data)), IN_PROCESS)


def _build_request(job: JobLike, data: Url, out: Url, settings: Overrides, relearn: bool) -> RunRequest:
    loaded = load_job(job, settings)
    return build_request(loaded, loaded.storage.locate_source(data), loaded.storage.locate_output(out), relearn)


def _train_model(command: Command[Any, Any], request: RunRequest, options: ExecutionOptions) -> Run | MaybeNone:
    dispatch_command(command, options)
    if options.get("detach"):
        return None
    result = Run(request.directory, request.job.storage)
    result.trusts_function = True  # The request named it.
    return result
