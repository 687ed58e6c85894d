"""Load a job from a preset, a TOML file, a mapping or another job, with overrides."""

import os
import tomllib
from collections.abc import Mapping
from dataclasses import replace
from importlib import resources
from pathlib import Path
from typing import Any

from hopool.errors import RequestError
from hopool.job.format_1 import SAVED_JOB_KEYS
from hopool.job.origin import JobOrigin
from hopool.job.overrides import Assignments, Overrides, apply_assignments, merge_overrides, parse_overrides
from hopool.job.resolution import resolve_job
from hopool.job.settings import Job, StorageSettings
from hopool.job.validation import check_reset_keys, iter_keys, validate_section

type JobLike = Job | str | os.PathLike[str] | Mapping[str, Any]
MAX_JOB_FILE_BYTES = 1_000_000
_PRESET_DIRECTORY = resources.files("hopool.job") / "presets"
_COLOUR_TABLES_FILE = resources.files("hopool.job") / "colour.toml"


def load_job(job: JobLike = "default", changes: Overrides = None) -> Job:
    """Resolve a preset and overrides to a validated, immutable job.

    Parameters
    ----------
    job : str, path, mapping or Job, default "default"
        A preset's name, the path of a TOML job file, a mapping with the content of such a file, or a loaded job.
        A file or mapping overrides the preset that its `preset` key names, or else the default preset.
    changes : mapping or iterable of str, optional
        Overrides, as ``{"coder.alpha": 0.2}`` or ``["coder.alpha=0.2"]``. None or an empty value resets a key to
        its default. Defaults that depend on an overridden key are derived again, also where `job` is a loaded job.

    Returns
    -------
    Job
        Every setting, as attributes. `Job.notes` names the parts of the preset that the overrides dropped.

    Raises
    ------
    RequestError
        If the file cannot be read, a key is unknown, or a value or a combination of values is invalid.

    Examples
    --------
    >>> job = load_job("fast", {"pooling.top": 3})
    >>> job.pooling.top, job.pooling.trials, job.adapt.companions
    (3, 12, True)
    >>> load_job(job, ["pooling.top="]).pooling.trials
    50
    """
    return resolve_job(add_overrides(read_origin(job), parse_overrides(changes)))


def add_overrides(origin: JobOrigin, assignments: Assignments) -> JobOrigin:
    """Return `origin` with `assignments` as its last layer."""
    check_reset_keys(assignments)
    return replace(origin, layers=(*origin.layers, assignments))


def override_job(job: Job, overrides: Overrides) -> Job:
    """Return `job` with only the keys in `overrides` changed: no default is derived again, and no rule applies."""
    if not overrides:
        return job
    return validate_section(Job, merge_overrides(job.model_dump(), overrides)).attach_origin(job.origin, job.notes)


def read_origin(job: JobLike) -> JobOrigin:
    """Return the preset and overrides of `job`. A `Job` that was modified after loading counts as a saved job."""
    if isinstance(job, Job):
        if job.origin is not None and resolve_job(job.origin) == job:
            return job.origin
        return JobOrigin(tables=job.model_dump())
    assignments = _read_assignments(job)
    overrides = tuple((key, value) for key, value in assignments if key.partition(".")[0] not in ("preset", "sweep"))
    preset = str(apply_assignments({}, assignments).get("preset", "default")).lower()
    if preset not in list_presets():
        raise RequestError(f"there is no preset {preset!r}; the presets are {', '.join(list_presets())}")
    if SAVED_JOB_KEYS.issubset(key.partition(".")[0] for key, _ in overrides):
        return JobOrigin(tables=apply_assignments({}, overrides))
    return add_overrides(JobOrigin(preset, read_preset(preset)), overrides)


def read_sweep_table(job: JobLike) -> Any:
    """Return the `sweep` table of a job file or mapping, or an empty table."""
    return {} if isinstance(job, Job) else apply_assignments({}, _read_assignments(job)).get("sweep", {})


def list_presets() -> list[str]:
    return sorted(entry.name.removesuffix(".toml") for entry in _PRESET_DIRECTORY.iterdir())


def read_preset(name: str) -> dict[str, Any]:
    """Return the tables of the preset `name`, with the shared colour tables unless it defines `if_colour`."""
    colour_tables = tomllib.loads(_COLOUR_TABLES_FILE.read_text("utf-8"))
    return colour_tables | tomllib.loads((_PRESET_DIRECTORY / f"{name}.toml").read_text("utf-8"))


def read_channel_parts() -> dict[str, Any]:
    """Return the `late` tables that `adapt.colour` adds for multi-channel images."""
    return tomllib.loads((resources.files("hopool.job") / "channels.toml").read_text("utf-8"))


def _read_assignments(job: str | os.PathLike[str] | Mapping[str, Any]) -> Assignments:
    if isinstance(job, Mapping):
        return parse_overrides(job)
    if str(job).lower() in list_presets():
        return (("preset", str(job)),)
    return parse_overrides(_read_job_file(Path(job).expanduser()))


def _read_job_file(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise RequestError(f"{path} is neither a job file nor a preset ({', '.join(list_presets())})")
    if (size := path.stat().st_size) > MAX_JOB_FILE_BYTES:
        raise RequestError(f"{path} has {size:,} bytes; the limit for a job file is {MAX_JOB_FILE_BYTES:,}")
    try:
        tables = tomllib.loads(path.read_text("utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError, OSError) as error:
        raise RequestError(f"{path} cannot be read as UTF-8 TOML: {error}") from None
    data = tables.get("data")
    if isinstance(data, dict) and "labels" in data:
        data["labels"] = _resolve_paths(data["labels"], path.parent)
    return tables


def _resolve_paths(value: Any, directory: Path) -> Any:
    """Return a path, or a list of paths, with those that exist in `directory` joined to it."""
    if isinstance(value, list):
        return [_resolve_paths(item, directory) for item in value]
    return str(directory / value) if value and isinstance(value, str) and (directory / value).exists() else value


def split_storage_settings(
    overrides: Overrides, allowed: tuple[str, ...] = ()
) -> tuple[StorageSettings, dict[str, Any]]:
    """Split the `overrides` of a command that uses a saved model into storage settings and nested tables.

    Only `storage` and the tables or keys in `allowed` may be set. A reset is kept as None, for `override_job`.
    """
    allowed = ("storage", *allowed)
    assignments = parse_overrides(overrides)
    check_reset_keys(assignments)
    expanded: list[tuple[str, Any]] = []
    for key, value in assignments:
        if key not in allowed and key.partition(".")[0] not in allowed:
            patterns = ", ".join(name if "." in name else f"{name}.*" for name in allowed)
            raise RequestError(f"{key} cannot be set on a saved model; the settable keys are {patterns}")
        # A table is reset key by key, so that a later override of one key does not undo the reset of the others.
        table_keys = [name for name in iter_keys() if name.startswith(f"{key}.")] if value is None else []
        expanded += [(name, value) for name in table_keys or [key]]
    storage = apply_assignments({}, tuple(expanded)).get("storage", {})
    tables = apply_assignments({}, tuple(expanded), keep_resets=True)
    tables.pop("storage", None)
    return validate_section(StorageSettings, storage, "storage"), tables
