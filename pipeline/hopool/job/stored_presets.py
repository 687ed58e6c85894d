"""A run keeps each preset as it was on first use, so that a later version of the preset never rebuilds the run."""

from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

from pydantic import ValidationError, model_validator

from hopool.files import Location
from hopool.job.format_1 import read_format_1_presets
from hopool.job.loading import read_origin
from hopool.job.resolution import resolve_job
from hopool.job.section import Section
from hopool.job.settings import Job

PRESETS_FILE_NAME = "presets.json"


class StoredPresets(Section):
    """The content of a run's presets.json."""

    presets: dict[str, dict[str, Any]]
    # For a run created before presets were stored: the late parts that all its results had. None for any other run.
    format_1_parts: tuple[str, ...] | None = None

    @model_validator(mode="after")
    def _check_presets(self) -> Self:
        for tables in self.presets.values():
            Job.model_validate(tables)
        return self


def read_stored_presets(run_directory: Location) -> StoredPresets:
    """Read the run's presets. If the file is missing or corrupt, infer them from the run's results."""
    try:
        return StoredPresets.model_validate((run_directory / PRESETS_FILE_NAME).read_json())
    except ValidationError:
        return _infer_presets(run_directory)


def _read_model_jobs(run_directory: Location) -> list[Job]:
    jobs = []
    for name in (run_directory / "models").list_children():
        with suppress(TypeError, KeyError, ValidationError):  # The model is incomplete or corrupt.
            jobs.append(Job.model_validate((run_directory / f"models/{name}/model.json").read_json()["job"]))
    return jobs


def _infer_presets(run_directory: Location) -> StoredPresets:
    jobs = _read_model_jobs(run_directory)
    # Every version that stores presets also writes adapt.intensity.
    format_1_jobs = [job for job in jobs if "intensity" not in job.adapt.model_fields_set]
    is_format_1 = bool(format_1_jobs) if jobs else bool((run_directory / "signatures").list_children())
    if not is_format_1:
        return StoredPresets(presets={})
    common_parts: set[str] = set()
    status = (run_directory / "status.json").read_json()
    if jobs and isinstance(status, dict) and status.get("state") == "done":  # Unfinished work has unknown parts.
        common_parts = set.intersection(*(set(job.late) for job in format_1_jobs))
    return StoredPresets(presets=read_format_1_presets(), format_1_parts=tuple(sorted(common_parts)))


def apply_stored_presets(job: Job, stored: StoredPresets) -> Job:
    """Return `job` with its overrides applied to the run's version of its preset, if the run has one."""
    origin = read_origin(job)
    if origin.preset not in stored.presets:
        return job
    tables = stored.presets[origin.preset]
    if tables != origin.tables:
        note = f"this run keeps the preset {origin.preset} as it was first used; --relearn uses the current version"
        origin = replace(origin, tables=tables, notes=(note,))
    if stored.format_1_parts is not None:
        # The old rules apply unless they drop a part that all the run's results have: then this is a new command.
        format_1_job = resolve_job(replace(origin, uses_format_1_rules=True))
        if format_1_job.possible_late_parts.issuperset(stored.format_1_parts):
            return format_1_job
    return resolve_job(origin)


def store_preset(job: Job, stored: StoredPresets, run_directory: Location) -> None:
    """Write `stored`, with the preset of `job` added. The caller must hold the run's lock."""
    content = stored.model_dump(mode="json")
    if job.origin is not None and job.origin.preset is not None:
        content["presets"].setdefault(job.origin.preset, job.origin.tables)
    file = run_directory / PRESETS_FILE_NAME
    if file.read_json() != content:
        file.write_json(content)
