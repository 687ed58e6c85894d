"""Show a command's log and progress on stderr: a Rich progress bar on a terminal, plain lines elsewhere."""

__lazy_modules__ = ["rich.console", "rich.live", "rich.progress_bar", "rich.table", "rich.text"]

import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from hopool.execution.progress import Progress
from hopool.store.locks import StageStatus, Status

PLAIN_INTERVAL_SECONDS = 10
package_logger = logging.getLogger("hopool")


def escape_control_characters(text: str) -> str:
    """Keep file names from sending escape sequences to the terminal or breaking a line."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def format_duration(seconds: float) -> str:
    """
    >>> format_duration(4.2), format_duration(130), format_duration(7300)
    ('4 s', '2 min 10 s', '2 h 1 min')
    """
    minutes, seconds = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {seconds} s" if minutes else f"{seconds} s"


def format_stage(status: StageStatus | Status) -> str:
    details = []
    if status["total"]:
        details.append(f"{status['done']:,} of {status['total']:,} {status['unit']}")
    if status["seconds_left"] is not None:
        details += [f"{status['per_second']:,.1f} per second", f"{format_duration(status['seconds_left'])} left"]
    if status["failed"]:
        details.append(f"{status['failed']:,} failed")
    return f"{status['stage']}: {', '.join(details)}" if details else status["stage"]


@contextmanager
def show_progress(progress: Progress) -> Iterator[None]:
    """Print the calling thread's messages and `progress` for the duration of the block."""
    show_stage = _show_bar if sys.stderr.isatty() else _show_lines
    with show_stage(progress), _print_log():
        yield


class _EscapingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return escape_control_characters(record.getMessage())


@contextmanager
def _print_log() -> Iterator[None]:
    thread_id = threading.get_ident()
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_EscapingFormatter())
    handler.addFilter(lambda record: record.thread == thread_id)
    package_logger.addHandler(handler)
    package_logger.setLevel(logging.INFO)
    package_logger.propagate = False  # The application's own handlers would print each message a second time.
    try:
        yield
    finally:
        package_logger.removeHandler(handler)
        if not any(isinstance(other.formatter, _EscapingFormatter) for other in package_logger.handlers):
            package_logger.setLevel(logging.NOTSET)
            package_logger.propagate = True


def _render_bar(progress: Progress) -> Table:
    grid = Table.grid(padding=(0, 1))
    if progress.is_active:
        bar = ProgressBar(progress.total or None, progress.done, width=24)
        grid.add_row(bar, Text(format_stage(progress.get_status()), no_wrap=True))
    return grid


@contextmanager
def _show_bar(progress: Progress) -> Iterator[None]:
    console = Console(stderr=True, soft_wrap=True)
    with Live(console=console, get_renderable=partial(_render_bar, progress), transient=True, redirect_stdout=False):
        yield


@contextmanager
def _show_lines(progress: Progress) -> Iterator[None]:
    finished = threading.Event()

    def print_lines() -> None:
        while not finished.wait(PLAIN_INTERVAL_SECONDS):
            if progress.is_active:
                sys.stderr.write(format_stage(progress.get_status()) + "\n")

    threading.Thread(target=print_lines, daemon=True).start()
    try:
        yield
    finally:
        finished.set()
