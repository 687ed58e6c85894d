"""Fingerprints: cache keys that hash all inputs, settings and method versions of a result."""

import hashlib
import json
from collections.abc import Collection
from typing import Any

import numpy as np

from hopool.job.format_1 import get_format_1_keys
from hopool.job.recipe import Channel, Recipe
from hopool.job.section import Section
from hopool.job.settings import Job, SplitSettings
from hopool.methods.numerics.arrays import Array

# Increment a version when its code starts to return other values, which invalidates the cached results.
VERSIONS = {
    "index": 1,
    "sketches": 3,
    "links": 1,
    "split": 1,
    "adaptation": 1,
    "descriptors": 1,
    "vocabulary": 1,
    "projection": 1,
    "encoder": 1,
    "kernel": 1,
    "model": 1,
    "self_training": 1,
}


def dump_for_fingerprint(section: Section, exclude: Collection[str] = (), keep_none: bool = False) -> dict[str, Any]:
    """Return the keys and values of `section` to hash, without the top-level keys in `exclude`.

    A key of format 1 is included unless it is None and `keep_none` is false. A key or table added since is included
    only where it differs from its default, so adding one changes no stored fingerprint. Its default must never change.

    >>> dump_for_fingerprint(SplitSettings(folds=5), exclude={"repeats"})
    {'test_fraction': 0.25, 'folds': 5, 'train': (), 'test': ()}
    """
    format_1_keys = get_format_1_keys(type(section))
    if isinstance(section, SplitSettings):
        exclude = {*exclude, "group_near_duplicates"}  # Another fingerprint would discard the stored split.
    values = {}
    for key, field in type(section).model_fields.items():
        value = getattr(section, key)
        if key in format_1_keys:
            is_hashed = keep_none or value is not None
        else:
            is_hashed = value != field.get_default(call_default_factory=True, validated_data=dict(section))
        if is_hashed and key not in exclude:
            values[key] = _dump_value(value, keep_none)
    return values


def _dump_value(value: Any, keep_none: bool) -> Any:
    if isinstance(value, Section):
        return dump_for_fingerprint(value, keep_none=keep_none)
    if isinstance(value, dict):
        return {name: _dump_value(item, keep_none) for name, item in value.items()}
    return value


def _convert_to_json(value: Any) -> Any:
    if isinstance(value, Section):
        return dump_for_fingerprint(value)
    array = np.ascontiguousarray(value)
    return [array.dtype.str, array.shape, hashlib.sha256(array.reshape(-1).view(np.uint8).data).hexdigest()]


def compute_fingerprint(kind: str, *inputs: Any) -> str:
    """Return `KIND-HASH` for `inputs`, which are sections, arrays and JSON values. `kind` is a key of `VERSIONS`."""
    text = json.dumps([VERSIONS[kind], *inputs], default=_convert_to_json, sort_keys=True)
    return f"{kind}-{hashlib.sha256(text.encode()).hexdigest()[:20]}"


def compute_digest(content: bytes | memoryview) -> int:
    """Return a 64-bit hash of `content`. It is never 0, which marks a file that has not been read."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little") or 1


def combine_hashes(values: Array, *others: Any) -> Array:
    """Return uint64 hashes of `values` and `others`, broadcast together, using the SplitMix64 finalizer."""
    for other in others:
        values = (values ^ np.asarray(other).astype(np.uint64)) + np.uint64(0x9E3779B97F4A7C15)
        values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        values = values ^ (values >> np.uint64(31))
    return values


def get_pixel_settings(job: Job) -> list[Any]:
    """Return the settings that descriptors depend on. A network is identified by its weights' hash, not its path."""
    network = job.uses_network and dump_for_fingerprint(job.network, exclude={"name", "batch"}, keep_none=True)
    bands = "channels" if job.image.channels and job.reads_channels else job.uses_colour
    return [VERSIONS["descriptors"], job.image, job.grid, bands, job.reads_arrays, network, job.function]


def get_channel_settings(channel: Channel) -> list[Any]:
    """Return the settings that the vocabulary of `channel` depends on. Only a dictionary depends on coder values."""
    coder = channel.coder if channel.vocabulary.kind == "dictionary" else channel.coder.kind == "vlag"
    return [channel.descriptor, channel.vocabulary, coder]


def compute_encoder_fingerprint(job: Job, parameters: dict[str, Array]) -> str:
    """Return the fingerprint of the signatures that `job` computes with the fitted `parameters`."""
    recipes = {
        name: dump_for_fingerprint(part, type(part).model_fields.keys() - Recipe.model_fields.keys(), keep_none=True)
        for name, part in job.parts.items()
    }
    return compute_fingerprint(
        "encoder", get_pixel_settings(job), recipes, parameters, job.signatures.precision, job.signatures.mirror
    )
