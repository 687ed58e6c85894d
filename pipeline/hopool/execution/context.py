"""What every stage of one command shares: the executor, progress counters, cancellation and notes."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from hopool.execution.executors import Executor, InProcessExecutor, Task
from hopool.execution.progress import Progress

logger = logging.getLogger(__name__)


@dataclass
class ExecutionContext:
    executor: Executor = field(default_factory=InProcessExecutor)
    notes: list[str] = field(default_factory=list)
    attempt: int = 1  # A cluster restarts a detached command when its worker dies.

    @property
    def progress(self) -> Progress:
        return self.executor.progress

    def add_note(self, text: str) -> None:
        """Log a message once, and keep it for the report."""
        if text not in self.notes:
            self.notes.append(text)
            logger.info("%s", text)

    def track_stage(self, name: str, total: int = 0, unit: str = "") -> AbstractContextManager[None]:
        self.executor.cancellation.raise_if_requested()
        return self.progress.track_stage(name, total, unit)

    def run_stage(
        self, name: str, tasks: Iterable[Task], sizes: Sequence[int], unit: str, reads_images: bool = False
    ) -> Iterator[Any]:
        """Run one stage and yield its tasks' results in order. Task i counts as `sizes[i]` of `unit`."""
        self.executor.start_workers()
        with self.track_stage(name, sum(sizes), unit):
            for size, result in zip(sizes, self.executor.map_tasks(name, tasks, reads_images), strict=True):
                self.progress.done += size
                yield result

    def complete_stage(self, name: str, tasks: Iterable[Task], sizes: Sequence[int], unit: str) -> None:
        """Run one stage whose tasks write their results to storage."""
        for _ in self.run_stage(name, tasks, sizes, unit):
            pass
