"""A request to stop, which one thread makes and the command's thread acts on between tasks."""

from hopool.errors import RunError


class Cancellation:
    def __init__(self) -> None:
        self.reason: str | None = None

    def request_stop(self, reason: str) -> None:
        self.reason = reason

    def raise_if_requested(self) -> None:
        if self.reason:
            raise RunError(self.reason)
