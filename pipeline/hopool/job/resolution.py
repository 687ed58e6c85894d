"""Resolve a preset and overrides to a job, turning off each adaptation that the overrides overrule."""

from collections.abc import Collection
from typing import Any

from hopool.job.coders import CODERS
from hopool.job.format_1 import merge_with_format_1_rules
from hopool.job.origin import JobOrigin
from hopool.job.overrides import apply_assignments, flatten_tables
from hopool.job.section import normalize_case
from hopool.job.settings import Job
from hopool.job.validation import validate_section

# The keys that each adaptation chooses. Setting one, even to the preset's value, turns that adaptation off.
ADAPTED_KEYS = {
    "scales": ("grid.steps", "grid.radii"),
    "layout": ("descriptor.coordinates", "descriptor.centred"),
    "mirror": ("signatures.mirror",),
    "intensity": ("image.value_range",),
    "tiles": ("image.tile_size",),
}
# The adaptations that suit only the preset's method, with the keys that select another method when they change.
_ENCODER_KEYS = ("descriptor.kind", "descriptor.fuse", "coder.kind", "modalities")
_METHOD_KEYS = {
    "layout": (*_ENCODER_KEYS, "layout.spatial", "layout.angles"),
    "colour": (*_ENCODER_KEYS, "late", "classifier.kernel"),
    "companions": (*_ENCODER_KEYS, "late", "classifier.kernel", "pooling.order", "pooling.spectral"),
}


def resolve_job(origin: JobOrigin) -> Job:
    """Return the job that `origin` describes. An override of `adapt.NAME` takes precedence over every rule."""
    preset = validate_section(Job, origin.tables)
    overrides = flatten_tables(apply_assignments({}, origin.assignments))
    if origin.uses_format_1_rules:
        job = validate_section(Job, merge_with_format_1_rules(origin))
        reason = "this run was created by hopool 0.1.0 and keeps its override rules until --relearn"
    else:
        job = validate_section(Job, _merge_tables(origin, overrides))
        changed_keys = _find_changed_method_keys(preset, job, origin.swept_keys)
        overruled = [name for name, keys in ADAPTED_KEYS.items() if not overrides.keys().isdisjoint(keys)]
        overruled += [name for name, keys in _METHOD_KEYS.items() if not set(keys).isdisjoint(changed_keys)]
        flags = {name: False for name in overruled if f"adapt.{name}" not in overrides}
        job = job.model_copy(update={"adapt": job.adapt.model_copy(update=flags)})
        if job.uses_network and origin.preset and "image.max_side" not in overrides:
            # The network must not receive an enlarged copy of a shrunk image, up to an aspect ratio of 16:9.
            max_side = max(job.image.max_side, 16 * max(job.network.sides) // 9)
            job = job.model_copy(update={"image": job.image.model_copy(update={"max_side": max_side})})
        reason = f"the job selects another method ({', '.join(changed_keys)})"
    return job.attach_origin(origin, (*origin.notes, *_describe_omitted_parts(preset, job, origin, reason)))


def _merge_tables(origin: JobOrigin, overrides: dict[str, Any]) -> dict[str, Any]:
    """Apply the overrides. Companions share the job's coordinates, whether those are adapted or set."""
    shared = tuple(
        (f"companions.{name}.{key}", overrides[key])
        for name in origin.tables.get("companions", {})
        for key in ADAPTED_KEYS["layout"]
        if key in overrides
    )
    # An aggregator has hundreds of values for each word, so a preset's number of atoms does not suit it.
    coder = CODERS.get(str(normalize_case(overrides.get("coder.kind"))))
    resets = (("vocabulary.size", None),) if origin.preset and coder and coder.aggregates else ()
    return apply_assignments(origin.tables, resets + shared + origin.assignments)


def _find_changed_method_keys(preset: Job, job: Job, swept_keys: Collection[str]) -> list[str]:
    """A swept key counts as changed for every candidate, so that the candidates differ in that key alone."""
    changed_keys = []
    for key in _METHOD_KEYS["companions"] + _METHOD_KEYS["layout"]:
        if key not in changed_keys and (key in swept_keys or _is_changed(preset, job, key)):
            changed_keys.append(key)
    return changed_keys


def _is_changed(preset: Job, job: Job, key: str) -> bool:
    preset_value, value = preset.get_value(key), job.get_value(key)
    if key == "late" and value and (preset.late_weights is None) != (job.late_weights is None):
        return True  # Parts with fixed weights cannot be combined with parts without.
    if isinstance(value, dict):  # Adding a table or descriptor changes the method; tuning or removing one does not.
        return not value.keys() <= preset_value.keys()
    return value != preset_value


def _describe_omitted_parts(preset: Job, job: Job, origin: JobOrigin, reason: str) -> list[str]:
    assigned_keys = dict(origin.assignments)
    omitted = {
        f"adapt.{name}": parts
        for name, parts in {"companions": job.companions, "colour": job.if_colour}.items()
        if parts and getattr(preset.adapt, name) and not getattr(job.adapt, name)
        if assigned_keys.keys().isdisjoint({"adapt", f"adapt.{name}"})
    }
    if not omitted:
        return []
    part_names = ", ".join(name for parts in omitted.values() for name in parts)
    note = f"{reason}, so the preset's companion parts are dropped: {part_names}"
    has_fixed_weights = any(part.weight is not None for part in job.late.values())
    if job.classifier.kernel == "linear" and not job.reads_arrays and not has_fixed_weights:
        note += f"; to keep them, set {' and '.join(f'{key}=true' for key in omitted)}"
    return [note]
