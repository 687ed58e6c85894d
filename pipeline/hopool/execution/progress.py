"""The counters of a command's current stage. The display and the lock's heartbeat poll them."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from hopool.store.locks import StageStatus

logger = logging.getLogger(__name__)


class Progress:
    def __init__(self) -> None:
        self.stage, self.unit = "starting", ""
        self.done = self.total = self.failed = 0
        self.is_active = False
        self.start_time = time.monotonic()
        self.stage_seconds: dict[str, float] = {}

    @contextmanager
    def track_stage(self, name: str, total: int = 0, unit: str = "") -> Iterator[None]:
        """Time a stage of `total` items, and log its duration if it succeeds."""
        self.stage, self.unit, self.done, self.total = name, unit, 0, total
        self.start_time, self.is_active = time.monotonic(), True
        try:
            yield
        finally:
            self.is_active = False
            seconds = time.monotonic() - self.start_time
            self.stage_seconds[name] = self.stage_seconds.get(name, 0) + seconds
        logger.info("%s: %s%.1f s", name, f"{total:,} {unit} in " if total else "", seconds)

    def get_status(self) -> StageStatus:
        rate = self.done / max(time.monotonic() - self.start_time, 1e-3)
        return StageStatus(
            stage=self.stage,
            done=self.done,
            total=self.total,
            unit=self.unit,
            failed=self.failed,
            per_second=rate,
            seconds_left=max(self.total - self.done, 0) / rate if rate and self.total else None,
        )
