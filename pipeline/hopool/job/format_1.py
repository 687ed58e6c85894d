"""The keys, presets and override rules of hopool 0.1.0. Runs that it stored depend on them: never edit them."""

import json
from importlib import resources
from typing import Any

from hopool.job import recipe, settings
from hopool.job.origin import JobOrigin
from hopool.job.overrides import apply_assignments
from hopool.job.section import Section
from hopool.job.validation import validate_section

# The keys of each hashed section. A subclass also has those of its base classes.
_HASHED_KEYS: dict[type, str] = {
    recipe.DescriptorSettings: "kind fuse smoothing root floor pca whiten coordinates centred layers unit lengths",
    recipe.VocabularySettings: "kind size sample steps batch variance_floor",
    recipe.CoderSettings: "kind alpha neighbours sigma",
    recipe.PoolingSettings: (
        "order operator top trials gamma spectral spectral_gamma spectral_trials spectral_floor triangle"
    ),
    recipe.LayoutSettings: "spatial angles spatial_weight angle_weight",
    recipe.FusionSettings: "residual drop balance",
    recipe.Channel: "descriptor vocabulary coder",
    recipe.Modality: "weight",
    recipe.Recipe: "modalities layout fusion pooling",
    settings.SplitSettings: "train_per_class test_per_class test_fraction folds repeats train test",
    settings.ImageSettings: "max_side min_side max_area max_pixels page bands",
    settings.GridSettings: "steps radii max_patches",
    settings.NetworkSettings: "name sides precision batch weights",
    settings.FunctionSettings: "name source answer",
    settings.ClassifierSettings: "kind kernel penalty rho solver landmarks passes tolerance",
    settings.MetricSettings: "ap",
}

# The top-level keys that both job.json and the job in model.json have.
SAVED_JOB_KEYS = frozenset(
    {"descriptor", "vocabulary", "coder", "modalities", "layout", "fusion", "pooling", "seed", "split", "image", "grid"}
    | {"network", "function", "late", "if_colour", "companions", "adapt", "signatures", "train", "classifier"}
    | {"metrics", "limits"}
)

# An override of any of these keys or tables turned the adaptation off, whatever its value.
_METHOD_KEYS = "descriptor.kind descriptor.fuse coder.kind modalities"
_OVERRULING_KEYS = {
    "colour": f"{_METHOD_KEYS} late classifier.kernel",
    "scales": "grid.steps grid.radii",
    "layout": f"{_METHOD_KEYS} descriptor.coordinates descriptor.centred layout",
    "mirror": "signatures.mirror",
    "companions": "descriptor vocabulary coder modalities layout fusion pooling late classifier.kernel",
}


def get_format_1_keys(section_type: type[Section]) -> set[str]:
    """Return the keys of `section_type` that are hashed even at their default value."""
    return {key for base in section_type.__mro__ for key in _HASHED_KEYS.get(base, "").split()}


def read_format_1_presets() -> dict[str, dict[str, Any]]:
    """Return the tables of each preset, for runs that stored none."""
    return json.loads((resources.files("hopool.job") / "format_1_presets.json").read_text("utf-8"))


def merge_with_format_1_rules(origin: JobOrigin) -> dict[str, Any]:
    """Return the tables that format 1 resolved `origin` to, applying its rules to one layer at a time."""
    tables = dict(origin.tables)
    for index, layer in enumerate(origin.layers):
        if index == 0:  # In a job's own mapping, a reset only created the key's table.
            layer = tuple(
                (key.rpartition(".")[0], {}) if value is None else (key, value)
                for key, value in layer
                if value is not None or "." in key
            )
        elif index >= 2:  # Overriding a loaded job did not derive its dependent defaults again.
            tables = validate_section(settings.Job, tables).model_dump()
        keys = [f"{key}." for key, value in layer if value is not None]
        overruled = tuple(
            (f"adapt.{name}", False)
            for name, prefixes in _OVERRULING_KEYS.items()
            if any(key.startswith(f"{prefix}.") for key in keys for prefix in prefixes.split())
        )
        tables = apply_assignments(tables, overruled + layer)
    return tables
