"""The preset and overrides that a job was resolved from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from hopool.job.overrides import Assignments


@dataclass(frozen=True, eq=False)
class JobOrigin:
    """All that is needed to resolve a job again, with more overrides or with a run's stored preset."""

    preset: str | None = None  # None for a saved job, which states every value
    tables: Mapping[str, Any] = field(default_factory=dict)  # of the preset or the saved job
    layers: tuple[Assignments, ...] = ()  # the job file's overrides, then those of each call of `load_job`
    swept_keys: frozenset[str] = frozenset()
    uses_format_1_rules: bool = False
    notes: tuple[str, ...] = ()  # about the stored preset

    @property
    def assignments(self) -> Assignments:
        return tuple(assignment for layer in self.layers for assignment in layer)


@dataclass(frozen=True)
class Provenance:
    """A job's origin and notes. Neither takes part in comparing jobs, which are equal if their settings are."""

    origin: JobOrigin | None = field(default=None, compare=False)
    notes: tuple[str, ...] = field(default=(), compare=False)
