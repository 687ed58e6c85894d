"""Expand a grid of settings into one job for each combination."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import product
from math import prod
from typing import Any

from hopool.errors import RequestError
from hopool.job.loading import JobLike, add_overrides, read_origin, read_sweep_table
from hopool.job.overrides import Overrides, flatten_tables, parse_overrides, parse_value
from hopool.job.resolution import resolve_job
from hopool.job.settings import Job

MAX_CANDIDATES = 1000
# These keys decide which images are tested and how, so a sweep reports each of their values and never selects one.
PROTOCOL_KEYS = {"data", "split", "seed", "metrics"}


@dataclass(frozen=True)
class Candidate:
    values: dict[str, Any]  # of the keys that the grid varies
    job: Job

    @property
    def protocol(self) -> str:
        return self.job.model_dump_json(include=PROTOCOL_KEYS)


def _parse_grid_values(key: str, values: Any) -> list[Any]:
    if isinstance(values, str):
        parsed = parse_value(f"[{values}]")
        values = parsed if isinstance(parsed, list) else [value.strip() for value in values.split(",")]
    elif hasattr(values, "tolist"):
        values = values.tolist()
    if not isinstance(values, list | tuple | range) or not values or "" in values:
        raise RequestError(f"the sweep's {key} needs a list of values, such as 3,7,15; got {values!r}")
    return list(values)


def _read_axes(job: JobLike, grid: Overrides, fixed_keys: set[str]) -> dict[str, list[Any]]:
    if not isinstance(grid, Mapping):
        grid = {key: values for key, _, values in (text.partition("=") for text in grid or ())}
    table = read_sweep_table(job)
    if not isinstance(table, Mapping):
        raise RequestError(f"sweep must be a table of keys, each with a list of values; got {table!r}")
    table = {key: values for key, values in flatten_tables(table).items() if key not in fixed_keys}
    axes = {key: _parse_grid_values(key, values) for key, values in (table | flatten_tables(grid)).items()}
    if not axes:
        raise RequestError("there is nothing to sweep: pass --grid KEY=A,B or add a [sweep] table to the job file")
    if storage_keys := [key for key in axes if key.startswith("storage.")]:
        raise RequestError(f"{storage_keys[0]} changes no result, so it cannot be swept")
    if (count := prod(map(len, axes.values()))) > MAX_CANDIDATES:
        raise RequestError(f"the grid has {count:,} combinations, and the limit is {MAX_CANDIDATES:,}")
    return axes


def expand_grid(job: JobLike, grid: Overrides, settings: Overrides) -> list[Candidate]:
    """Return a candidate for each combination of `grid` and the job file's `sweep` table; the last key varies fastest.

    A key in `grid` replaces that key of the table, and a key in `settings` removes it from the table.
    """
    fixed = parse_overrides(settings)
    axes = _read_axes(job, grid, {key for key, _ in fixed})
    origin = replace(read_origin(job), swept_keys=frozenset(axes))
    candidates = []
    for combination in product(*axes.values()):
        values = dict(zip(axes, combination, strict=True))
        try:
            candidates.append(Candidate(values, resolve_job(add_overrides(origin, fixed + parse_overrides(values)))))
        except RequestError as error:
            raise RequestError(f"with {format_values(values)}: {error}") from None
    return candidates


def format_values(values: dict[str, Any]) -> str:
    return ", ".join(f"{key} = {value}" for key, value in values.items())
