"""No command replaces another source's results unasked, and corrupt bookkeeping is rebuilt or named."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import zarr

import hopool
from hopool.errors import RunError
from hopool.files import Location

IN_PROCESS = {"workers": 0, "quiet": True}
CORRUPTIONS = {
    "deleted": Path.unlink,
    "truncated": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    "emptied": lambda path: path.write_text("{}"),
}


def write_vectors(directory, seed=0):
    """Write two classes of 18 files. The names do not depend on `seed`."""
    for index, vector in enumerate(np.random.default_rng(seed).normal(size=(36, 8))):
        (directory / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        np.save(directory / f"{'ab'[index % 2]}/{index}.npy", vector + 3 * np.eye(8)[index % 2])
    return directory


def train_model(source="source", settings=None, **options):
    return hopool.run("embeddings", source, "run", settings, **options, **IN_PROCESS)


def encode_source(source="source", **options):
    return hopool.encode("run", source, "store.zarr", **options, **IN_PROCESS)


def read_store():
    return {name: array[:].tolist() for name, array in zarr.open_group("store.zarr", mode="r").arrays()}


@pytest.fixture(autouse=True)
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = train_model(write_vectors(Path("source")))
    encode_source()
    return run


@pytest.mark.parametrize("other", ["same names", "partial copy"])
def test_another_source_replaces_results_only_on_request(run, other):
    if other == "same names":
        write_vectors(Path("other"), seed=1)
    else:
        shutil.copytree("source", "other", ignore=shutil.ignore_patterns("1?.npy"))
    stored = read_store()
    with pytest.raises(hopool.RequestError, match="--overwrite"):
        encode_source("other")
    with pytest.raises(hopool.RequestError, match="--relearn"):
        train_model("other")
    assert (read_store(), hopool.load("run").location) == (stored, run.location)
    encode_source("other", overwrite=True)
    assert read_store() != stored
    assert train_model("other", relearn=True).location != run.location


def test_moved_source_is_recognized():
    Path("source").rename("moved")
    assert (encode_source("moved")["n_encoded"], train_model("moved").metrics["n_encoded"]) == (0, 0)


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize("pattern", ["run.json", "metrics.json", "predictions.parquet", "models/{model}/model.json"])
def test_corrupt_run_file_is_named_and_rebuilt(run, pattern, corruption):
    path, expected = Path("run", pattern.format(model=run.location.name)), run.predictions()
    CORRUPTIONS[corruption](path)
    with pytest.raises(hopool.RequestError, match=f"{path.name}.*(repeat|run the job again)"):
        _ = hopool.load("run").metrics, hopool.load("run").predictions()
    repaired = train_model()
    assert (repaired.predictions(), repaired.metrics["n_encoded"], repaired.location) == (expected, 0, run.location)


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize(
    "name",
    [
        "id/c/0",
        "status/c/0",
        "id/zarr.json",
        "zarr.json",
        "records/store.json",
        "records/rows.parquet",
        "records/status.json",
    ],
)
def test_corrupt_store_file_is_never_data_and_is_rebuilt(name, corruption):
    stored = read_store()
    CORRUPTIONS[corruption](Path("store.zarr", name))
    try:
        assert hopool.search("store.zarr", "source/a/0.npy", 1, **IN_PROCESS)["id"].to_pylist() == ["a/0.npy"]
    except (hopool.RequestError, hopool.RunError) as error:
        assert "store.zarr" in str(error)  # noqa: PT017
    encode_source()
    assert read_store() == stored


def test_failed_share_can_be_raised_as_the_error_advises():
    for index in range(12):
        Path(f"source/a/corrupt{index}.npy").write_text(str(index))
    with pytest.raises(hopool.RunError, match=r"raise limits\.failed_share"):
        hopool.predict("run", "source", "scores.csv", **IN_PROCESS)
    assert hopool.predict("run", "source", "scores.csv", ["limits.failed_share=0.5"], **IN_PROCESS)["n_failed"] == 12


def test_read_only_run_predicts(monkeypatch):
    def open_outside_run(location):
        if "/run/" in location.path:
            raise RunError(f"cannot write {location}: Permission denied")
        return open_atomic(location)

    hopool.predict("run", "source", "first.csv", **IN_PROCESS)
    open_atomic = Location.open_atomic
    monkeypatch.setattr(Location, "open_atomic", open_outside_run)
    hopool.predict("run", "source", "second.csv", **IN_PROCESS)
    assert Path("second.csv").read_text() == Path("first.csv").read_text()


def test_clean_frees_every_cache():
    for penalty in (0.01, 1):
        train_model(settings={"classifier.penalty": penalty})
        hopool.predict("run", "source", f"{penalty}.csv", **IN_PROCESS)
    assert len(list(Path("run").rglob("*.zarr"))) == 3
    hopool.clean("run")
    assert not list(Path("run").rglob("*.zarr"))
    assert not [*Path("run").glob("cache/scores-*"), *Path("run").glob("cache/kernel-*")]


def test_queued_status_expires():
    status = json.loads(Path("run/status.json").read_text()) | {"state": "queued", "machine": "another"}
    Path("run/status.json").write_text(json.dumps(status))
    assert hopool.status("run")["state"] == "queued"
    Path("run/status.json").write_text(json.dumps(status | {"updated": status["updated"] - 86_400}))
    assert hopool.status("run")["state"] == "stalled"
