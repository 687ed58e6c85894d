"""The loop of suggesting, labelling and training, on stored vectors, which take no time to encode."""

import json

import numpy as np
import pytest

import hopool
from samples import invoke_cli, read_csv

IN_PROCESS = {"workers": 0, "quiet": True}
CLASS_COUNT, CLASS_SIZE = 6, 50


def draw_vectors(rng, classes, noise=1.0):
    centres = np.random.default_rng(1).normal(size=(20, 64))
    return (centres[classes] + noise * rng.normal(size=(len(classes), 64))).astype(np.float32)


def write_vectors(path, vectors):
    np.savez(path, X=vectors, ids=[f"={index:03}" for index in range(len(vectors))])
    return path


def get_index(row):
    return int(row["id"].lstrip("'="))


@pytest.fixture
def classes():
    return np.arange(CLASS_COUNT * CLASS_SIZE) % CLASS_COUNT


@pytest.fixture
def collection(tmp_path, monkeypatch, rng, classes):
    """An index in `run` of `vectors.npz`, in the working directory. Row i + 6 copies row i for i below 6."""
    monkeypatch.chdir(tmp_path)
    vectors = draw_vectors(rng, classes, noise=2.0)
    vectors[CLASS_COUNT : 2 * CLASS_COUNT] = vectors[:CLASS_COUNT]
    hopool.index("embeddings", write_vectors(tmp_path / "vectors.npz", vectors), "run", **IN_PROCESS)
    return tmp_path


def label_suggestions(path, classes, count, **options):
    hopool.suggest("run", count, path, **options, **IN_PROCESS)
    rows = read_csv(path)
    assert [(list(row), row["label"]) for row in rows] == [(["id", "label"], "")] * count
    path.write_text("id,label\n" + "".join(f"{row['id']},c{classes[get_index(row)]}\n" for row in rows))
    return set(map(get_index, rows))


def train(*tables):
    return hopool.run("embeddings", "vectors.npz", "run", {"data.labels": ",".join(tables)}, **IN_PROCESS)


def test_loop_trains_on_chosen_images_and_tests_on_the_random_sample(collection, classes):
    first = label_suggestions(collection / "first.csv", classes, 24)
    assert set(classes[list(first)]) == set(range(CLASS_COUNT))
    run = train("first.csv")
    assert (run.metrics["n_train"], run.metrics["n_test"], run.metrics["n_chosen"]) == (24, 0, 24)
    assert "accuracy on chosen images" in invoke_cli("report", "run")

    second = label_suggestions(collection / "second.csv", classes, 12)
    margins = np.diff(np.sort(run.decision_function(np.load("vectors.npz")["X"]))[:, -2:])[:, 0]
    assert margins[list(second)].max() < np.median(margins)
    sample = label_suggestions(collection / "test.csv", classes, 60, random=True)
    assert len(first | second | sample) == 96
    assert '"guess": ["c' in (collection / "second.html").read_text()
    assert '"guess": ["c' not in (collection / "test.html").read_text()

    run = train("first.csv", "second.csv", "test.csv")
    assert {int(name[1:]) for name in run.predictions()["id"].to_pylist()} == sample
    assert "n_chosen" not in run.metrics
    assert run.metrics["protocol"].startswith("the random sample")
    assert (run.metrics["n_encoded"], run.metrics["accuracy"] > 0.85) == (0, True)


def test_folds_over_chosen_images_are_marked(collection, classes):
    label_suggestions(collection / "first.csv", classes, 36)
    settings = {"data.labels": "first.csv", "split.folds": 2}
    assert hopool.run("embeddings", "vectors.npz", "run", settings, **IN_PROCESS).metrics["n_chosen"] == 36


@pytest.mark.parametrize("random", [False, True])
def test_no_labelled_image_and_no_two_copies_are_offered(collection, classes, random):
    labelled = [0, 1, *range(20, 40)]
    (collection / "own.csv").write_text("id,label\n" + "".join(f"={i:03},c{classes[i]}\n" for i in labelled))
    train("own.csv")
    (collection / "own.csv").unlink()
    offered = {int(name[1:]) for name in hopool.suggest("run", 2000, random=random, **IN_PROCESS)["ids"]}
    assert not offered & {*labelled, 6, 7}
    assert all((index in offered) != (index + CLASS_COUNT in offered) for index in range(2, CLASS_COUNT))
    assert len(offered) == len(classes) - len(labelled) - CLASS_COUNT
    with pytest.raises(hopool.RequestError, match="has a label, or has been offered"):
        hopool.suggest("run", 1, "more.csv", **IN_PROCESS)


def test_repeating_gives_the_same_table_and_never_replaces_labels(collection, classes):
    assert hopool.suggest("run", 8, **IN_PROCESS) == hopool.suggest("run", 8, **IN_PROCESS)
    label_suggestions(collection / "labels.csv", classes, 8)
    with pytest.raises(hopool.RequestError, match="--overwrite"):
        hopool.suggest("run", 8, **IN_PROCESS)
    assert all(row["label"] for row in read_csv(collection / "labels.csv"))
    with pytest.raises(hopool.RequestError, match="from 1 to 2,000"):
        hopool.suggest("run", 2001, "more.csv")


@pytest.mark.parametrize("solver", ["exact", "iterative"])
def test_label_issues_rank_flipped_labels_first(tmp_path, rng, classes, solver, monkeypatch):
    monkeypatch.setattr("hopool.stages.models.SAMPLE_ROWS", 200)
    flipped = rng.permutation(len(classes))[:30]
    labels = classes.copy()
    labels[flipped] = (labels[flipped] + 1) % CLASS_COUNT
    np.savez(tmp_path / "in.npz", X=draw_vectors(rng, classes), y=labels, ids=np.arange(len(labels)).astype(str))
    hopool.run("embeddings", tmp_path / "in.npz", tmp_path / "run", {"classifier.solver": solver}, **IN_PROCESS)
    rows = read_csv(tmp_path / "run/label_issues.csv")
    assert (list(rows[0]), len(rows)) == (["id", "label", "prediction", "score"], len(classes))
    assert len({int(row["id"]) for row in rows[:30]} & set(flipped)) >= 28
    assert all((float(row["score"]) > 0) == (row["label"] != row["prediction"]) for row in rows)
    assert rows[0]["prediction"] == str(classes[int(rows[0]["id"])])


def test_predict_counts_novel_images_and_leaves_uncertain_ones_undecided(tmp_path, rng, classes):
    np.savez(tmp_path / "in.npz", X=draw_vectors(rng, classes, noise=1), y=classes)
    run = hopool.run("embeddings", tmp_path / "in.npz", tmp_path / "run", **IN_PROCESS)
    new = write_vectors(tmp_path / "new.npz", draw_vectors(rng, np.append(classes, np.arange(10, 20)), noise=1))
    assert "unlike anything" in invoke_cli("predict", tmp_path / "run", new, "--out", tmp_path / "plain.csv")
    assert "novelty" not in read_csv(tmp_path / "plain.csv")[0]
    counts = hopool.predict(run, new, tmp_path / "out.csv", novelty=True, precision=0.9, **IN_PROCESS)
    rows = read_csv(tmp_path / "out.csv")
    is_novel = np.array([float(row["novelty"]) > 1 for row in rows])
    assert list(rows[0])[-1] == "novelty"
    assert is_novel[-10:].all()
    assert counts["n_novel"] == is_novel.sum() < 20
    assert counts["n_undecided"] == sum(not row["prediction"] for row in rows) >= counts["n_novel"]
    for precision, message in (95, "between 0 and 1"), (0.9999, "at most 0.99"):
        with pytest.raises(hopool.RequestError, match=message):
            hopool.predict(run, new, tmp_path / "out.csv", precision=precision)


def test_requested_precision_is_reached_on_new_images(tmp_path, rng):
    classes = np.arange(1500) % CLASS_COUNT
    np.savez(tmp_path / "in.npz", X=draw_vectors(rng, classes, noise=4), y=classes)
    run = hopool.run("embeddings", tmp_path / "in.npz", tmp_path / "run", **IN_PROCESS)
    new = write_vectors(tmp_path / "new.npz", draw_vectors(rng, classes, noise=4))
    hopool.predict(run, new, tmp_path / "out.csv", precision=0.9, **IN_PROCESS)
    hits = [
        row["prediction"] == str(classes[get_index(row)]) for row in read_csv(tmp_path / "out.csv") if row["prediction"]
    ]
    assert json.loads((tmp_path / "run/metrics.json").read_text())["accuracy"] < 0.8
    assert (0.87 < np.mean(hits) < 0.93, len(hits) > 300) == (True, True)
    assert "Precision against coverage" in (tmp_path / "run/report.html").read_text()
