"""The command line. The rest of the package is imported only when a command runs."""

__lazy_modules__ = [
    "hopool.api.runs",
    "hopool.demo",
    "hopool.execution.display",
    "hopool.job.settings",
    "hopool.reports.sweeps",
    "hopool.reports.terminal",
]

import gc
import json
import os
import signal
import sys
import time
from collections.abc import Callable
from functools import wraps
from inspect import Parameter, signature
from typing import Annotated, Any, NoReturn, TypedDict

import typer

import hopool
from hopool.api.runs import fetch_report
from hopool.demo import run_demo
from hopool.errors import RequestError, RunError
from hopool.execution.display import escape_control_characters, format_stage
from hopool.job.settings import format_size
from hopool.reports.sweeps import format_sweep_table
from hopool.reports.terminal import (
    format_counts,
    format_duplicates,
    format_evaluation,
    format_matches,
    format_metrics,
    format_plan,
    format_result,
    format_run,
    format_suggestions,
    format_table,
)

WATCH_INTERVAL_SECONDS = 2
RESUME_ADVICE = "Finished work is kept: run the same command again to resume"

app = typer.Typer(
    help="Higher-order image signatures and classifiers, on a laptop or a Dask cluster.",
    rich_markup_mode=None,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

JobArgument = Annotated[
    str,
    typer.Argument(
        metavar="[JOB]",
        help="A TOML file, or a preset: fast, default, dense, best, pretrained, descriptors or embeddings.",
    ),
]
RunArgument = Annotated[str, typer.Argument(metavar="RUN", help="A run's directory or URL.")]
SourceArgument = Annotated[
    str, typer.Argument(metavar="SOURCE", help="A directory or URL of images or archives, or one file.")
]
DataOption = Annotated[str, typer.Option(metavar="SOURCE", help="A directory or URL of images or archives.")]
OutOption = Annotated[
    str, typer.Option(metavar="RUN", help="The run's directory or URL: new, empty or an earlier run.")
]
SheetOption = Annotated[str, typer.Option(metavar="FILE", help="The contact sheet.")]
SetOption = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a setting. Repeatable.")
]
TlsOption = Annotated[str | None, typer.Option(metavar="FILE", help="For a tls:// scheduler.")]
RelearnFlag = Annotated[bool, typer.Option("--relearn", help="Draw the split and learn the vocabulary again.")]
OverwriteFlag = Annotated[bool, typer.Option("--overwrite", help="Replace what is at --out.")]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON.")]


class ClusterArguments(TypedDict):
    workers: Annotated[
        int | None, typer.Option(metavar="N", help="Local workers; 0 works in this process. [default: cores]")
    ]
    memory: Annotated[str | None, typer.Option(metavar="SIZE", help="Each local worker's memory limit, such as 2GB.")]
    scheduler: Annotated[str | None, typer.Option(metavar="ADDRESS", help="A Dask scheduler to use instead.")]
    tls_ca: TlsOption
    tls_cert: TlsOption
    tls_key: TlsOption
    detach: Annotated[bool, typer.Option("--detach", help="Leave the command on the scheduler, and return at once.")]


def register_with_cluster_options(command: Callable[..., None]) -> Callable[..., None]:
    """Register a command whose parameter `options` stands for all of `ClusterArguments`.

    With `--detach`, the function of `hopool` that it calls returns None.
    """
    annotations = ClusterArguments.__annotations__

    @wraps(command)
    def call_command(**arguments: Any) -> None:
        command(options={name: arguments.pop(name) for name in annotations}, **arguments)

    parameters = [parameter for name, parameter in signature(command).parameters.items() if name != "options"]
    parameters += [
        Parameter(name, Parameter.KEYWORD_ONLY, default=False if name == "detach" else None, annotation=annotation)
        for name, annotation in annotations.items()
    ]
    call_command.__signature__ = signature(command).replace(parameters=parameters)  # type: ignore[attr-defined]
    call_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return app.command()(call_command)


def _print_lines(*lines: str) -> None:
    print(*map(escape_control_characters, lines), sep="\n", flush=True)


@register_with_cluster_options
def demo(out: OutOption = "runs/demo", *, options: ClusterArguments) -> None:
    """Index patches of scikit-image's photographs, label those that hopool suggests, and train."""
    for line in run_demo(out, **options):
        _print_lines(line)


@register_with_cluster_options
def run(
    job: JobArgument = "default",
    *,
    data: DataOption,
    out: OutOption,
    settings: SetOption = None,
    relearn: RelearnFlag = False,
    options: ClusterArguments,
) -> None:
    """Train and test a classifier. Repeating the command resumes it."""
    if result := hopool.run(job, data, out, settings, relearn=relearn, **options):
        _print_lines(*format_run(result))


@register_with_cluster_options
def index(
    job: JobArgument = "default",
    *,
    data: DataOption,
    out: OutOption,
    settings: SetOption = None,
    relearn: RelearnFlag = False,
    options: ClusterArguments,
) -> None:
    """Encode every image, without labels. Repeating the command resumes it."""
    if counts := hopool.index(job, data, out, settings, relearn=relearn, **options):
        _print_lines(*format_counts(counts), f"next: hopool suggest {out}")


@register_with_cluster_options
def duplicates(
    run: RunArgument,
    out: Annotated[str, typer.Option(metavar="FILE", help="A .csv or .parquet file.")] = "groups.csv",
    settings: SetOption = None,
    overwrite: OverwriteFlag = False,
    *,
    options: ClusterArguments,
) -> None:
    """Find groups of near-duplicate images, and write a contact sheet of them."""
    if counts := hopool.duplicates(run, out, settings, overwrite=overwrite, **options):
        _print_lines(*format_duplicates(counts), f"written: {out} and {out.rpartition('.')[0]}.html")


@register_with_cluster_options
def suggest(
    run: RunArgument,
    count: Annotated[int, typer.Option(metavar="N", help="The number of images.")] = 100,
    out: Annotated[
        str, typer.Option(metavar="FILE", help="A .csv file; the page is written beside it.")
    ] = "labels.csv",
    random: Annotated[bool, typer.Option("--random", help="Draw a random test sample instead.")] = False,
    settings: SetOption = None,
    overwrite: OverwriteFlag = False,
    *,
    options: ClusterArguments,
) -> None:
    """Choose images to label, with a page to label them on."""
    if result := hopool.suggest(run, count, out, settings, random=random, overwrite=overwrite, **options):
        _print_lines(*format_suggestions(result), f"then add {out} to data.labels, after a comma, in hopool run")


@register_with_cluster_options
def sweep(
    job: JobArgument = "default",
    *,
    data: DataOption,
    out: OutOption,
    grid: Annotated[list[str] | None, typer.Option(metavar="KEY=A,B", help="Values to try. Repeatable.")] = None,
    settings: SetOption = None,
    relearn: RelearnFlag = False,
    options: ClusterArguments,
) -> None:
    """Compare settings on training images, and test the best."""
    if result := hopool.sweep(job, data, out, grid, settings, relearn=relearn, **options):
        table = format_table(format_sweep_table(result.sweep))
        _print_lines(*table, *format_run(result), f"sweep:  {result.folder / 'sweep.html'}")


@app.command()
def report(
    run: RunArgument,
    out: Annotated[str | None, typer.Option(metavar="FILE", help="Copy report.html to this file.")] = None,
    settings: SetOption = None,
) -> None:
    """Print a finished run's result, and fetch its report."""
    _print_lines(*format_run(fetch_report(run, out, settings), out))


@app.command()
def clean(run: RunArgument, settings: SetOption = None) -> None:
    """Delete a run's signatures and caches, and keep its models and results."""
    print(f"freed {format_size(hopool.clean(run, settings))}")


@register_with_cluster_options
def search(
    store: Annotated[str, typer.Argument(metavar="STORE", help="A store that hopool encode wrote, or a run.")],
    image: Annotated[str, typer.Argument(metavar="IMAGE", help="A file or URL.")],
    count: Annotated[int, typer.Option(metavar="N", help="The number of results.")] = 20,
    out: SheetOption = "similar.html",
    run: Annotated[str | None, typer.Option("--run", metavar="RUN", help="The store's run, if it has moved.")] = None,
    settings: SetOption = None,
    as_json: JsonFlag = False,
    *,
    options: ClusterArguments,
) -> None:
    """Find the stored images that are most similar to one image."""
    if (matches := hopool.search(store, image, count, settings, run=run, sheet=out, **options)) is None:
        return
    if as_json:
        print(json.dumps(matches.to_pylist(), indent=2))
    else:
        _print_lines(*format_matches(matches.to_pylist()), f"contact sheet: {out}")


@register_with_cluster_options
def predict(
    run: RunArgument,
    source: SourceArgument,
    out: Annotated[str, typer.Option(metavar="FILE", help="A .csv or .parquet file.")],
    settings: SetOption = None,
    probabilities: Annotated[bool, typer.Option("--probabilities", help="Write probabilities, not scores.")] = False,
    novelty: Annotated[
        bool, typer.Option("--novelty", help="Append how unlike the training set each image is.")
    ] = False,
    precision: Annotated[
        float | None, typer.Option(metavar="P", help="Leave images undecided to reach this precision, such as 0.95.")
    ] = None,
    tiles: Annotated[str | None, typer.Option(metavar="FILE", help="Also write each tile's scores.")] = None,
    heat_maps: Annotated[str | None, typer.Option(metavar="DIRECTORY", help="Also draw the tiles' scores.")] = None,
    overwrite: OverwriteFlag = False,
    *,
    options: ClusterArguments,
) -> None:
    """Score images with a trained model."""
    if counts := hopool.predict(
        run,
        source,
        out,
        settings,
        probabilities=probabilities,
        novelty=novelty,
        precision=precision,
        tiles=tiles,
        heat_maps=heat_maps,
        overwrite=overwrite,
        **options,
    ):
        _print_lines(*format_counts(counts), f"written: {out}")


@register_with_cluster_options
def encode(
    run: RunArgument,
    source: SourceArgument,
    out: Annotated[str, typer.Option(metavar="STORE", help="A Zarr group: new, empty or written by this run.")],
    settings: SetOption = None,
    overwrite: OverwriteFlag = False,
    *,
    options: ClusterArguments,
) -> None:
    """Store images' signatures in Zarr."""
    if counts := hopool.encode(run, source, out, settings, overwrite=overwrite, **options):
        _print_lines(*format_counts(counts), f"written: {out}")


@register_with_cluster_options
def evaluate(
    run: RunArgument,
    source: SourceArgument,
    settings: SetOption = None,
    as_json: JsonFlag = False,
    *,
    options: ClusterArguments,
) -> None:
    """Measure a trained model on other labelled images."""
    if metrics := hopool.evaluate(run, source, settings, **options):
        print(json.dumps(metrics, indent=2) if as_json else "\n".join(format_evaluation(metrics)))


@register_with_cluster_options
def inspect(
    source: SourceArgument,
    job: JobArgument = "default",
    out: SheetOption = "contact-sheet.html",
    settings: SetOption = None,
    *,
    options: ClusterArguments,
) -> None:
    """Describe a source and its labels, with a contact sheet."""
    if lines := hopool.inspect(source, job, settings, sheet=out, **options):
        _print_lines(*lines, f"contact sheet: {out}")


@app.command()
def plan(
    job: JobArgument = "default", *, data: DataOption, settings: SetOption = None, as_json: JsonFlag = False
) -> None:
    """Estimate a job's disk, memory and time from a small sample."""
    plan = hopool.plan(job, data, settings)
    print(json.dumps(plan, indent=2) if as_json else "\n".join(format_plan(plan)))


@register_with_cluster_options
def submit(
    job: JobArgument = "default",
    *,
    data: DataOption,
    out: OutOption,
    settings: SetOption = None,
    relearn: RelearnFlag = False,
    options: ClusterArguments,
) -> None:
    """Start a run on a cluster, and return at once: run --detach."""
    hopool.submit(job, data, out, settings, relearn=relearn, **options)


def _format_status(status: "hopool.Status") -> list[str]:
    state, command = status["state"], status.get("command", "run")
    if "metrics" in status and command in ("run", "sweep"):
        return [f"{state}: {format_metrics(status['metrics'])}"]
    if state == "done":
        return [f"{state}: {command}", *format_result(command, status.get("result"))]
    if "stage" not in status:
        return [state]
    return [f"{state}: {status.get('error') or f'{command}, {format_stage(status)}'}"]


@app.command()
def status(
    run: RunArgument,
    watch: Annotated[bool, typer.Option("--watch", help="Follow until it ends; exit 1 unless it succeeds.")] = False,
    as_json: JsonFlag = False,
    settings: SetOption = None,
) -> None:
    """Show the progress of the current command, or the result of the last one."""
    while True:
        status = hopool.status(run, settings)
        _print_lines(*([json.dumps(status)] if as_json else _format_status(status)))
        if not watch or status["state"] not in ("queued", "running"):
            raise typer.Exit(int(watch and status["state"] != "done"))
        time.sleep(WATCH_INTERVAL_SECONDS)


@app.command()
def cancel(run: RunArgument, settings: SetOption = None) -> None:
    """Stop the current command. Repeating it resumes it."""
    print("asked the command to stop" if hopool.cancel(run, settings) else "nothing is running there")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"hopool {hopool.__version__}")
        raise typer.Exit


@app.callback()
def parse_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def _exit_with_error(message: str, exit_status: int) -> NoReturn:
    print(f"error: {escape_control_characters(message)}", file=sys.stderr)
    sys.exit(exit_status)


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")  # Arrow's own pool retains what a large listing freed.
    for signal_number in (signal.SIGINT, signal.SIGTERM):  # A script's background job starts with SIGINT ignored.
        signal.signal(signal_number, signal.default_int_handler)
    try:
        app(prog_name="hopool")
    except RequestError as error:
        _exit_with_error(str(error), 2)
    except RunError as error:
        _exit_with_error(f"{error}. {RESUME_ADVICE}", 1)
    except SystemExit as error:
        if error.code != 130:  # Typer reports SIGINT with this status.
            raise
        _exit_with_error(f"interrupted. {RESUME_ADVICE}", 1)
    finally:
        gc.freeze()  # Collecting the libraries' objects would add a quarter of a second to every exit.
