import json
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hopool import RequestError, load_job
from hopool.job.loading import override_job, split_storage_settings
from hopool.job.sweeps import expand_grid

DEFAULT_ADAPTATIONS = {"colour", "scales", "layout", "companions", "intensity", "tiles"}
KEY_VALUES = {
    "coder.kind": ["sparse", "llc", "fisher", "vlad"],
    "coder.alpha": [0.2],
    "pooling.top": [3, 7],
    "pooling.order": [1],
    "vocabulary.size": [32],
    "descriptor.pca": [16],
    "descriptor.coordinates": [0.1],
    "adapt.companions": [True, False],
    "adapt.colour": [True],
    "late.extra.vocabulary.size": [8],
}


def get_adaptations(job):
    return {name for name, is_enabled in job.adapt if is_enabled}


@pytest.mark.parametrize(
    ("overrides", "disabled"),
    [
        ("pooling.top=7 pooling.operator=max coder.alpha=0.2 vocabulary.size=50 fusion.residual=0", ""),
        ("descriptor.pca=32 descriptor.smoothing=0.1 companions.fisher.vocabulary.size=8", ""),
        ("coder.kind=Sparse descriptor.kind=sift pooling.order=2 classifier.kernel=linear", ""),
        ("coder.kind=fisher coder.kind=", ""),
        ("grid.steps=4 grid.radii=8", "scales"),
        ("descriptor.coordinates=0.25", "layout"),
        ("layout.spatial=1x1,2x2", "layout"),
        ("image.value_range=0,4095", "intensity"),
        ("pooling.order=1", "companions"),
        ("late.extra.coder.kind=vlad", "colour companions"),
        ("classifier.kernel=chi2 fusion.residual=0", "colour companions"),
        ("coder.kind=fisher", "colour companions layout"),
        ("descriptor.fuse.tone=0.2", "colour companions layout"),
        ("adapt.colour=true coder.kind=llc", "companions layout"),
    ],
)
def test_overrides_disable_only_the_adaptations_they_overrule(overrides, disabled):
    assert get_adaptations(load_job("default", overrides.split())) == DEFAULT_ADAPTATIONS - set(disabled.split())


def test_tuning_a_late_part_keeps_colour_but_fixing_its_weight_does_not():
    assert load_job("best", {"late.fisher.vocabulary.size": 64}).adapt == load_job("best").adapt
    assert not load_job("best", {"late.fisher.weight": 0.2, "late.third.weight": 0.2}).adapt.colour


def test_companions_share_the_coordinates_that_the_user_sets():
    job = load_job("default", {"companions.tone.descriptor.coordinates": 0.5, "descriptor.coordinates": 0})
    assert [part.descriptor.coordinates for part in job.companions.values()] == [0, 0.5]


def test_note_names_the_dropped_parts_and_its_advice_restores_them():
    (note,) = load_job("default", {"coder.kind": "vlad"}).notes
    assert "(coder.kind" in note
    assert "fisher, tone, colour, palette" in note
    job = load_job("default", ["coder.kind=vlad", *(word for word in note.split() if "=" in word)])
    assert (job.possible_late_parts, job.notes) == ({"fisher", "tone", "colour", "palette"}, ())


@pytest.mark.parametrize("overrides", [{}, {"pooling.top": 3}, {"adapt.companions": False}, {"adapt": None}])
def test_no_note_unless_a_part_is_dropped_implicitly(overrides):
    assert load_job("default", overrides).notes == ()


def try_load_job(*arguments):
    try:
        return load_job(*arguments)
    except RequestError as error:
        return str(error)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    preset=st.sampled_from(["default", "fast", "best"]),
    assignments=st.lists(
        st.sampled_from([(key, value) for key, values in KEY_VALUES.items() for value in [*values, None]]), max_size=5
    ),
    split_index=st.integers(0, 5),
)
def test_override_has_one_meaning_in_every_form(tmp_path_factory, preset, assignments, split_index):
    first, second = dict(assignments[:split_index]), dict(assignments[split_index:])
    options = [f"{key}={'' if value is None else value}" for key, value in [*first.items(), *second.items()]]
    expected = try_load_job(preset, options)
    file = tmp_path_factory.getbasetemp() / "job.toml"
    lines = [f"{key} = {json.dumps('' if value is None else value)}" for key, value in first.items()]
    file.write_text("\n".join([f'preset = "{preset}"', *lines]))
    assert try_load_job(file, second) == expected
    assert try_load_job({"preset": preset} | first, second) == expected
    if not isinstance(job := try_load_job(preset, first), str):
        assert try_load_job(pickle.loads(pickle.dumps(job)), second) == expected


def test_reset_restores_the_default_and_creates_no_table():
    assert load_job("fast", {"pooling.top": None}).pooling.top == 15
    assert load_job("fast", {"late.absent.weight": None}) == load_job("fast")
    assert list(load_job("best", ["late.third="]).late) == ["fisher"]
    with pytest.raises(RequestError, match=r"unknown key pooling\.tpo; did you mean pooling\.top"):
        load_job("fast", ["pooling.tpo="])


def test_override_job_is_exact_and_load_job_keeps_its_changes():
    job = override_job(load_job("dense"), {"pooling.top": 3})
    assert job.pooling.trials == 50
    assert load_job(job, {"seed": 1}).pooling == job.pooling
    assert load_job(load_job().model_copy(update={"seed": 5}), {"coder.alpha": 0.2}).seed == 5


def test_resets_reach_a_saved_model():
    saved = load_job("fast", {"metrics.ap": "area", "split.train": "a", "split.test": "b"})
    overrides = [
        "metrics.ap=",
        "split=",
        "split.test=c",
        "storage.profile=x",
        "storage.profile=",
        "limits.failed_share=1",
    ]
    storage, tables = split_storage_settings(overrides, ("metrics", "split", "limits.failed_share"))
    job = override_job(saved, tables)
    assert (storage.profile, job.metrics.ap, job.split.train, job.split.test) == (None, None, (), ("c",))
    assert job.limits.failed_share == 1


@pytest.mark.parametrize("override", ["coder.alpha=0.2", "coder.alpha=", "limits.shard_rows=4", "limits="])
def test_fixed_keys_of_a_saved_model_are_rejected(override):
    with pytest.raises(RequestError, match="cannot be set on a saved model"):
        split_storage_settings([override], ("limits.failed_share",))


@pytest.mark.parametrize(
    ("grid", "parts"), [("pooling.top=3,7", {"fisher", "colour"}), ("coder.kind=sparse,llc", set())]
)
def test_sweep_candidates_have_the_same_parts(grid, parts):
    assert [candidate.job.possible_late_parts for candidate in expand_grid("fast", [grid], None)] == [parts, parts]


def test_aggregator_takes_its_own_vocabulary_size_instead_of_the_presets():
    sizes = [load_job("fast", {"coder.kind": kind}).vocabulary.size for kind in ("llc", "fisher", "VLAT")]
    assert sizes == [160, 256, 64]
    assert load_job("fast", {"vocabulary.size": 8, "coder.kind": "vlat"}).vocabulary.size == 8
