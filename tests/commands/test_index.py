import shutil

import numpy as np
import pytest

import hopool
from samples import CLASSES, TINY_JOB, get_stage_names, read_csv, run_tiny_job, write_textures

IN_PROCESS = {"workers": 0, "quiet": True}
pytestmark = pytest.mark.usefixtures("skip_report")


@pytest.fixture(scope="module")
def index_directory(textures, tmp_path_factory):
    directory = tmp_path_factory.mktemp("index")
    assert hopool.index(TINY_JOB, textures, directory, **IN_PROCESS)["n_encoded"] == 36
    return directory


@pytest.fixture
def index_copy(index_directory, tmp_path):
    return shutil.copytree(index_directory, tmp_path / "run")


def write_labels(path, indices, header="id,label"):
    rows = (f"{name}/{name}{index:02}.png,{name}\n" for name in CLASSES for index in indices)
    path.write_text(f"{header}\n{''.join(rows)}")
    return str(path)


def test_index_is_searched_and_has_no_classifier(index_directory, textures):
    matches = hopool.search(index_directory, textures / "moon/moon03.png", 2, **IN_PROCESS)
    assert matches["id"][0].as_py() == "moon/moon03.png"
    assert len(hopool.load(index_directory).signatures()[1]) == 36
    with pytest.raises(hopool.RequestError, match="no classifier yet"):
        hopool.predict(index_directory, textures, index_directory.parent / "scores.csv")


def test_run_and_predict_on_an_index_encode_nothing(index_copy, textures, tmp_path):
    run = run_tiny_job(textures, index_copy, {"data.labels": write_labels(tmp_path / "labels.csv", range(4))})
    assert run.metrics["n_encoded"] == 0
    assert not get_stage_names(run) & {"encode", "learn vocabulary", "sketch images", "fingerprint files"}
    assert "before any label" in run.metrics["protocol"]

    counts = hopool.predict(run, textures, tmp_path / "scores.csv", **IN_PROCESS)
    assert (counts["n_encoded"], counts["n_trained_on"]) == (0, 12)
    rows = read_csv(tmp_path / "scores.csv")
    assert [row["id"] for row in rows] == sorted(row["id"] for row in rows)
    expected = run.decision_function([textures / row["id"] for row in rows])
    np.testing.assert_allclose([[float(row[name]) for name in CLASSES] for row in rows], expected, atol=1e-4)


def test_predict_encodes_the_images_of_a_corrupt_shard(index_copy, textures, tmp_path):
    run = run_tiny_job(textures, index_copy)
    shard = run.store.path + "/signature/c/0/0"
    shutil.copyfile(__file__, shard)
    assert 0 < hopool.predict(run, textures, tmp_path / "scores.csv", **IN_PROCESS)["n_encoded"] < 36
    assert all(row["id"].startswith(row["prediction"]) for row in read_csv(tmp_path / "scores.csv"))


def test_index_adds_new_images_and_keeps_a_trained_model(index_copy, textures_copy):
    model = run_tiny_job(textures_copy, index_copy).location
    write_textures(textures_copy, count=1, first=12)
    assert hopool.index(TINY_JOB, textures_copy, index_copy, **IN_PROCESS)["n_encoded"] == 3
    assert hopool.load(index_copy).location == model


def test_index_refuses_to_replace_another_collection(index_copy, tmp_path):
    with pytest.raises(hopool.RequestError, match="holds the result for"):
        hopool.index(TINY_JOB, write_textures(tmp_path / "other", count=2, first=20), index_copy, **IN_PROCESS)


def test_several_tables_are_read_together(index_copy, textures, tmp_path):
    tables = write_labels(tmp_path / "a.csv", range(3)), write_labels(tmp_path / "b.csv", range(2, 5), "File,Class")
    for value in (",".join(tables), list(tables)):
        metrics = run_tiny_job(textures, index_copy, {"data.labels": value}).metrics
        assert metrics["n_train"] + metrics["n_test"] == 15
    other = write_labels(tmp_path / "c.csv", [6], "id,material")
    with pytest.raises(hopool.RequestError, match=r"c\.csv has 'material'"):
        run_tiny_job(textures, index_copy, {"data.labels": [tables[0], other]})
