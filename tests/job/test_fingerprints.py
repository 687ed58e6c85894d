import numpy as np
import pytest
from pydantic import Field

from hopool import load_job
from hopool.job.fingerprints import (
    compute_encoder_fingerprint,
    compute_fingerprint,
    dump_for_fingerprint,
    get_channel_settings,
    get_pixel_settings,
)
from hopool.job.format_1 import SAVED_JOB_KEYS
from hopool.job.recipe import DescriptorSettings, Recipe
from hopool.job.section import Section

LATE_NETWORK = {
    "coder.kind": "fisher",
    "image.bands": [2, 1, 0],
    "split.folds": 3,
    "classifier.penalty": 0.1,
    "late.net": {"descriptor.kind": "network", "coder.kind": "none"},
}
TWO_MODALITIES = {
    "modalities.c": {"descriptor": {"kind": "opponent", "fuse.colour": 0.2}, "vocabulary.size": 8},
    "layout.spatial": "1x1,2x2",
    "vocabulary.size": 16,
}


def compute_all_fingerprints(job):
    descriptor = dump_for_fingerprint(job.descriptor, exclude={"pca", "whiten", "coordinates", "centred"})
    return [
        compute_encoder_fingerprint(job, {"main.main.words": np.arange(6, dtype=np.float32)}),
        compute_fingerprint("vocabulary", get_pixel_settings(job), get_channel_settings(job)),
        compute_fingerprint("split", dump_for_fingerprint(job.split, exclude={"repeats"}), 0, 0),
        compute_fingerprint("descriptors", descriptor),
        compute_fingerprint("model", job.classifier, job.metrics),
    ]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (
            {"vocabulary.size": 32},
            "512f0e5e5796d3ea828e bf4134976f5148afb88d 57d8acff2d80f03c2752 30036cba5e06bd90aa42 5b8bd3a9cbb7cb61d683",
        ),
        (
            LATE_NETWORK,
            "a5420e0f561d53ca6a7f 3aff46530d90e2baee7a 4f58b0a52f37d8c53d54 30036cba5e06bd90aa42 b92186219eb48741eb7e",
        ),
        (
            TWO_MODALITIES,
            "c65b5bc27e665c21c2ed e89dcb43ea77cf5a6537 57d8acff2d80f03c2752 30036cba5e06bd90aa42 5b8bd3a9cbb7cb61d683",
        ),
    ],
)
def test_fingerprints_equal_those_of_format_1(overrides, expected):
    fingerprints = compute_all_fingerprints(load_job("dense", overrides))
    assert [fingerprint.partition("-")[2] for fingerprint in fingerprints] == expected.split()


class NewTable(Section):
    size: int = 3
    name: str | None = "a"


class ExtendedDescriptor(DescriptorSettings):
    stride: int = 2


class ExtendedRecipe(Recipe):
    descriptor: ExtendedDescriptor
    table: NewTable = Field(default_factory=NewTable)
    flag: bool | None = None


@pytest.mark.parametrize("keep_none", [False, True])
def test_new_keys_and_tables_are_hashed_only_at_non_default_values(keep_none):
    def dump_extended(**tables):
        return dump_for_fingerprint(ExtendedRecipe.model_validate(tables), keep_none=keep_none)

    original = Recipe.model_validate({}).model_dump(exclude_none=not keep_none)
    assert dump_extended() == dump_extended(table={"size": 3}, descriptor={"stride": 2}) == original
    assert dump_extended(flag=False) == original | {"flag": False}
    assert dump_extended(table={"name": None}) == original | {"table": {"name": None}}
    assert dump_extended(descriptor={"stride": 1})["descriptor"] == original["descriptor"] | {"stride": 1}


def test_value_range_changes_the_encoder_and_near_duplicate_grouping_keeps_the_split():
    original = compute_all_fingerprints(load_job())
    assert compute_all_fingerprints(load_job("default", {"split.group_near_duplicates": False})) == original
    assert compute_all_fingerprints(load_job("default", {"image.value_range": [0, 4095]}))[0] != original[0]


def test_a_saved_job_of_format_1_gains_nothing_from_the_default_preset():
    saved = load_job("embeddings").model_dump(mode="json", include=SAVED_JOB_KEYS, exclude={"adapt": {"intensity"}})
    assert load_job(saved) == load_job("embeddings")
