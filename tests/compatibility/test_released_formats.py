"""Runs, models and stores that a released version wrote still work. `write_fixture.py` wrote them."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import zarr

import hopool

IN_PROCESS = {"workers": 0, "quiet": True}


def list_cases():
    for path in sorted(Path(__file__).parent.glob("format_*.tar.xz")):
        with tarfile.open(path) as archive:
            for name, case in json.load(archive.extractfile("./cases.json")).items():
                yield pytest.param((path, case | {"name": name}), id=f"{path.name.partition('.')[0]}-{name}")


@pytest.fixture(params=list(list_cases()))
def case(request, tmp_path, monkeypatch):
    path, case = request.param
    if case["name"] == "network":
        pytest.importorskip("transformers")
    with tarfile.open(path) as archive:
        members = [member for member in archive if member.name.split("/")[1:2] not in (["runs"], ["stores"])]
        members += [
            member for member in archive if member.name.split("/")[2:3] in ([case["name"]], [f"{case['name']}.zarr"])
        ]
        archive.extractall(tmp_path, members, filter="data")
    monkeypatch.chdir(tmp_path)
    return case | {"run": f"runs/{case['name']}", "encoded": f"stores/{case['name']}.zarr"}


def repeat_command(case):
    arguments = case["job"], f"sources/{case['source']}", case["run"]
    if "grid" in case:
        return hopool.sweep(*arguments, case["grid"], case["settings"], **IN_PROCESS)
    return hopool.run(*arguments, case["settings"], **IN_PROCESS)


def test_run_and_copied_model_give_the_released_results(case):
    run = hopool.load(case["run"])
    assert run.metrics == case["metrics"]
    assert run.predictions()["id"].to_pylist() == case["test_ids"]
    for model in (run, hopool.load(shutil.copytree(f"{case['run']}/models/{case['model']}", "copy"))):
        assert model.predict(case["queries"]) == case["predictions"]
        np.testing.assert_allclose(model.decision_function(case["queries"]), case["scores"], atol=5e-3)
        np.testing.assert_allclose(model.predict_proba(case["queries"]), case["probabilities"], atol=2e-2)
    for store in (case["run"], case["encoded"]):
        neighbours = hopool.search(store, case["queries"][0], 3, run=run, **IN_PROCESS)
        np.testing.assert_allclose(neighbours["similarity"], case["neighbours"]["similarity"], atol=5e-3)
        assert neighbours["id"][0].as_py() == case["neighbours"]["id"][0]


def test_run_and_store_resume_and_encode_only_new_images(case):
    source, stored = f"sources/{case['source']}", zarr.open_group(case["encoded"], mode="r")["signature"][:]
    assert hopool.encode(case["run"], source, case["encoded"], **IN_PROCESS)["n_encoded"] == 0
    run = repeat_command(case)
    assert (run.metrics["n_encoded"], run.store.name) == (0, case["store"])
    assert run.predictions()["id"].to_pylist() == case["test_ids"]
    assert run.metrics["map"] == pytest.approx(case["metrics"]["map"])

    shutil.copytree(f"new/{case['source']}", source, dirs_exist_ok=True)
    assert hopool.encode(run, source, case["encoded"], **IN_PROCESS)["n_encoded"] == 3
    np.testing.assert_array_equal(zarr.open_group(case["encoded"], mode="r")["signature"][:12], stored)
    run = repeat_command(case)
    assert (run.store.name, "learn vocabulary" in run.metrics["seconds"]) == (case["store"], False)
    assert len(run.signatures()[1]) == 15


@pytest.mark.parametrize("name", ["run.json", "model.json"])
def test_later_format_is_refused(tmp_path, name):
    (tmp_path / name).write_text('{"hopool_format": 99}')
    with pytest.raises(hopool.RequestError, match=r"has format 99.*upgrade"):
        hopool.load(tmp_path)
