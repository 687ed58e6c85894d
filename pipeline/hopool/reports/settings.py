"""The report's settings section: what the user set, and what the run chose."""

import json
from collections.abc import Iterable
from typing import Any

from hopool.job.origin import JobOrigin
from hopool.job.overrides import flatten_tables
from hopool.job.resolution import ADAPTED_KEYS, resolve_job
from hopool.job.settings import Job


def _format_toml_value(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _format_toml_key(key: str, all_keys: Iterable[str]) -> str:
    """Quote `key` unless it is a valid dotted key that does not conflict with an assignment to its table."""
    is_bare = key.isascii() and not any(key.startswith(f"{other}.") for other in all_keys)
    return key if is_bare else _format_toml_value(key)


def _get_requested_job(job: Job) -> Job:
    """Return `job` as it was before adaptation."""
    return resolve_job(job.origin) if job.origin else job


def _collect_overrides(origin: JobOrigin, job: Job) -> dict[str, Any]:
    """Return the overrides in effect, with their validated values. A reset is the empty string."""
    values = flatten_tables(job.model_dump(mode="json"))
    overrides: dict[str, Any] = {}
    for key, value in origin.assignments:
        if value is not None:
            overrides[key] = values.get(key, {})
        else:
            overrides = {other: old for other, old in overrides.items() if not other.startswith(f"{key}.")}
            overrides[key] = ""
    return overrides


def format_user_settings(job: Job) -> str:
    """Return the preset and overrides of `job` as a job file; for a saved job, its non-default values.

    >>> from hopool import load_job
    >>> print(format_user_settings(load_job("fast", ["pooling.top=3", "coder.alpha="])))
    preset = "fast"
    pooling.top = 3
    coder.alpha = ""
    """
    origin, requested_job = job.origin or JobOrigin(), _get_requested_job(job)
    if origin.preset is None:
        settings = flatten_tables(requested_job.model_dump(mode="json", exclude_defaults=True))
    else:
        overrides = _collect_overrides(origin, requested_job)
        settings = {"preset": origin.preset} | {
            key: overrides[key] for key in overrides if key not in origin.swept_keys
        }
    return "\n".join(
        f"{_format_toml_key(key, settings)} = {_format_toml_value(value)}" for key, value in settings.items()
    )


def list_chosen_settings(job: Job, training: dict[str, Any]) -> list[tuple[str, str, str]]:
    """Return (key, value, how it was chosen) for each setting that was left to the run.

    `job` is the adapted job, and `training` is that entry of metrics.json.
    """
    requested_job = _get_requested_job(job)
    rows = [
        (key, _format_toml_value(job.get_value(key)), f"training images (adapt.{name})")
        for name, keys in ADAPTED_KEYS.items()
        for key in keys
        if getattr(requested_job.adapt, name) and job.get_value(key) is not None
    ]
    if job.origin is not None:
        overrides = _collect_overrides(job.origin, requested_job)
        rows += [
            (key, _format_toml_value(overrides[key]), "sweep") for key in overrides if key in job.origin.swept_keys
        ]
    if requested_job.classifier.penalty is None:
        rows.append(("classifier.penalty", f"{training['penalty']:g}", "cross-validation"))
    if requested_job.classifier.solver == "auto":
        rows.append(("classifier.solver", training["solver"], "problem size"))
    return rows


def list_signature_parts(job: Job, training: dict[str, Any]) -> list[dict[str, Any]]:
    """Return each part's name, method, length and weight. The weight is None where a projection merged the parts."""
    weights = training.get("late_weights", {"main": 1.0} if len(job.parts) == 1 else {})
    return [
        {
            "name": name,
            "descriptors": " + ".join(
                kind for channel in part.channels.values() for kind in channel.descriptor.weights
            ),
            "coder": part.coder.kind,
            "pooling": f"order {part.pooling.order}, {part.pooling.operator}",
            "length": part.signature_length,
            "weight": weights.get(name),
        }
        for name, part in job.parts.items()
    ]
