import numpy as np
import pytest

import hopool
from hopool import load_job
from hopool.files import Location
from hopool.job import loading
from hopool.job.overrides import merge_overrides
from hopool.job.stored_presets import StoredPresets, apply_stored_presets, read_stored_presets, store_preset


@pytest.fixture
def run_directory(tmp_path):
    return Location.parse(tmp_path)


@pytest.fixture
def change_presets(monkeypatch):
    read_preset = loading.read_preset
    return lambda overrides: monkeypatch.setattr(
        loading, "read_preset", lambda name: merge_overrides(read_preset(name), overrides)
    )


def start_run(run_directory, job, overrides=None, relearn=False):
    stored = StoredPresets(presets={}) if relearn else read_stored_presets(run_directory)
    job = apply_stored_presets(load_job(job, overrides), stored)
    store_preset(job, stored, run_directory)
    return job


def write_format_1_result(run_directory, name, late_parts, state="done"):
    job = {"adapt": {"companions": False}, "late": {part: {} for part in late_parts}}
    (run_directory / f"models/{name}/model.json").write_json({"job": job})
    (run_directory / "status.json").write_json({"state": state})


def test_run_keeps_its_preset_until_relearn(run_directory, change_presets):
    original = start_run(run_directory, "fast", {"pooling.top": 3})
    assert original.notes == ()
    change_presets({"vocabulary.size": 99})
    resumed = start_run(run_directory, "fast", {"pooling.top": 3})
    assert resumed == original == start_run(run_directory, load_job({"preset": "fast", "pooling.top": 3}))
    assert "--relearn" in resumed.notes[0]
    assert start_run(run_directory, "fast", relearn=True).vocabulary.size == 99
    assert start_run(run_directory, "fast").vocabulary.size == 99


def test_commands_use_the_stored_preset_and_log_its_note(tmp_path, change_presets, caplog):
    for index, descriptors in enumerate(np.random.default_rng(0).random((16, 5, 4), np.float32)):
        (tmp_path / f"source/{index % 2}").mkdir(parents=True, exist_ok=True)
        np.save(tmp_path / f"source/{index % 2}/{index}.npy", descriptors)
    arguments = "embeddings", tmp_path / "source", tmp_path / "run"
    hopool.run(*arguments, workers=0, quiet=True)
    change_presets({"pooling.order": 2})
    with caplog.at_level("INFO", "hopool"):
        result = hopool.sweep(*arguments, {"classifier.penalty": [0.1, 1]}, workers=0, quiet=True)
    assert (result.job.pooling.order, result.metrics["n_encoded"]) == (1, 0)
    assert "keeps the preset embeddings" in caplog.text
    assert hopool.run(*arguments, relearn=True, workers=0, quiet=True).job.pooling.order == 2
    assert hopool.run(*arguments, workers=0, quiet=True).metrics["n_encoded"] == 0


def test_other_settings_and_presets_take_effect(run_directory, change_presets):
    original = start_run(run_directory, "fast")
    change_presets({"vocabulary.size": 99})
    job = start_run(run_directory, "fast", {"pooling.top": 3})
    assert (job.vocabulary.size, job.pooling.top) == (160, 3)
    assert start_run(run_directory, "default") == load_job("default")
    assert start_run(run_directory, "fast") == original


@pytest.mark.parametrize("content", [b"", b"[]", b"{}", b'{"presets": {"fast": {"seed": "x"}}}'])
def test_corrupt_file_is_rebuilt(run_directory, content):
    job = start_run(run_directory, "fast")
    (run_directory / "models/a/model.json").write_json({"job": job.model_dump(mode="json")})
    expected = (run_directory / "presets.json").read_bytes()
    (run_directory / "presets.json").write_bytes(content)
    assert start_run(run_directory, "fast") == job
    assert (run_directory / "presets.json").read_bytes() == expected


def test_tuned_format_1_run_gains_no_part_and_no_adaptation(run_directory, change_presets):
    write_format_1_result(run_directory, "a", [])
    change_presets({"vocabulary.size": 99})
    for _ in range(2):  # The second start reads presets.json.
        job = start_run(run_directory, "fast", {"pooling.top": 7})
        assert (job.vocabulary.size, job.adapt.companions, job.adapt.intensity) == (160, False, False)
        assert "adapt.companions=true" in job.notes[-1]
    assert start_run(run_directory, "fast").adapt.companions
    assert start_run(run_directory, "fast", {"pooling.top": 7, "adapt.companions": True}).adapt.companions
    assert start_run(run_directory, "fast", {"pooling.top": 7}, relearn=True) == load_job("fast", {"pooling.top": 7})
    assert start_run(run_directory, "fast", {"pooling.top": 7}).adapt.companions


@pytest.mark.parametrize(
    ("results", "state", "keeps_companions"),
    [([["fisher"]], "done", True), ([["fisher"], []], "done", False), ([["fisher"]], "failed", False)],
)
def test_tuning_a_format_1_run_keeps_the_parts_that_all_its_results_have(
    run_directory, results, state, keeps_companions
):
    for index, parts in enumerate(results):
        write_format_1_result(run_directory, index, parts, state)
    job = start_run(run_directory, "fast", {"pooling.top": 3})
    assert (job.adapt.companions, job.adapt.intensity) == (keeps_companions, False)


def test_interrupted_format_1_run_keeps_the_old_rules(run_directory):
    (run_directory / "signatures/a.zarr/zarr.json").write_json({})
    assert not start_run(run_directory, "fast", {"pooling.top": 7}).adapt.companions
    job = start_run(run_directory, load_job("default"), {"pooling.top": 3})
    assert (job.pooling.trials, job.adapt.companions) == (50, False)  # Format 1 overrode a loaded job key by key.
