"""The errors that end a command, and the status of an image that gives no signature."""

from collections.abc import Iterator
from contextlib import contextmanager

# Shard records store this text and compare it by equality, so it must not change.
BLANK_REASON = "it has no usable descriptor: it is constant, or narrower than the smallest patch"


class RequestError(ValueError):
    """A path, key or value is invalid, so repeating the command cannot succeed. The exit status is 2."""


class RunError(RuntimeError):
    """The command stopped before it finished, and repeating it resumes the work. The exit status is 1."""


@contextmanager
def raise_as_request_error() -> Iterator[None]:
    """Convert `RunError` to `RequestError`: storage that is unreachable before any work means an invalid request."""
    try:
        yield
    except RunError as error:
        raise RequestError(str(error)) from error


def get_problem_status(reason: str) -> str:
    return "blank" if reason == BLANK_REASON else "failed"
