"""What a saved model is trained on, and what its probabilities and decisions mean."""

import pickle
import shutil

import numpy as np
import pytest
from pyarrow import csv
from sklearn.preprocessing import normalize

import hopool
from hopool.data.sources.catalogue import list_source
from hopool.execution.context import ExecutionContext
from hopool.files import Location
from hopool.models.model import save_model
from hopool.stages.context import RunContext
from hopool.stages.prepare import prepare_encoder
from hopool.stages.scan import Source
from hopool.stages.training_set import TrainingSet
from hopool.stages.views import Views
from samples import TINY_JOB

IN_PROCESS = {"workers": 0, "quiet": True}
SOLVERS = pytest.mark.parametrize("solver", ["exact", "iterative"])


def train_on_vectors(directory, vectors, labels, settings=None):
    np.savez(directory / "vectors.npz", embeddings=vectors.astype(np.float32), label=labels)
    return hopool.run("embeddings", directory / "vectors.npz", directory / "run", settings, **IN_PROCESS)


def sample_classes(rng, count, frequencies):
    labels = rng.choice(len(frequencies), count, p=frequencies)
    return rng.normal(size=(count, 12)) + 1 + 1.3 * np.eye(12)[labels], labels


@SOLVERS
@pytest.mark.parametrize("kind", ["kda", "ridge"])
def test_probabilities_match_observed_frequencies(tmp_path, rng, solver, kind):
    frequencies, settings = [0.8, 0.15, 0.05], {"classifier": {"solver": solver, "kind": kind, "penalty": 0.1}}
    run = train_on_vectors(tmp_path, *sample_classes(rng, 1500, frequencies), settings | {"split.test_fraction": 0})
    vectors, labels = sample_classes(rng, 4000, frequencies)
    probabilities = run.predictor.head.compute_probabilities(run.predictor.score_signatures(normalize(vectors)))
    np.testing.assert_allclose(probabilities.mean(axis=0), frequencies, atol=0.04)
    for is_selected in (probabilities[:, 0] < 0.7, probabilities[:, 0] > 0.9):
        assert probabilities[is_selected, 0].mean() == pytest.approx((labels[is_selected] == 0).mean(), abs=0.1)


@pytest.mark.parametrize("n_features", [24, 1500])
def test_iterative_solver_predicts_rare_concepts(tmp_path, rng, monkeypatch, n_features):
    def sample_vectors(count):
        return rng.normal(size=(count, n_features)) + 0.5 * n_features**0.5 * np.eye(n_features)[np.arange(count) % 2]

    monkeypatch.setattr("hopool.stages.stream.SAMPLE_ROWS", 100)
    vectors, offsets = sample_vectors(1200), 2 * n_features**0.5 * np.eye(n_features)[2:6]
    tags = [("even", "odd")[row % 2] for row in range(1200)]
    for row in range(20):
        vectors[row * 59] += offsets[row % 4]
        tags[row * 59] += f";rare{row % 4}"
    settings = {"classifier.solver": "iterative", "split.test_fraction": 0, "data.multi_label": True}
    run = train_on_vectors(tmp_path, vectors, tags, settings)
    predictions = run.predict(sample_vectors(4) + offsets)
    assert [[tag for tag in row if "rare" in tag] for row in predictions] == [[f"rare{index}"] for index in range(4)]
    assert run.predict(sample_vectors(4)) == [["even"], ["odd"]] * 2


@pytest.mark.parametrize(("settings", "n_trained_on"), [({}, 80), ({"split.train_per_class": 10}, 20)])
def test_only_a_default_split_is_followed_by_training_on_all_rows(tmp_path, rng, settings, n_trained_on):
    vectors, labels = sample_classes(rng, 80, [0.5, 0.5])
    run = train_on_vectors(tmp_path, vectors, labels, settings)
    assert len(run.trained_on) == n_trained_on
    table = run.predictions()
    test_rows = np.array(table["id"]).astype(int)
    train_rows = np.setdiff1d(np.arange(80), test_rows)
    signatures, classifier = run.encode(vectors), hopool.KernelClassifier(penalty=run.metrics["training"]["penalty"])
    held_out_margins = classifier.fit(signatures[train_rows], labels[train_rows]).decision_function(
        signatures[test_rows]
    )
    np.testing.assert_allclose(np.subtract(table["1"], table["0"]), held_out_margins, atol=1e-4)
    rows = np.arange(80) if n_trained_on == 80 else train_rows
    expected_margins = classifier.fit(signatures[rows], labels[rows]).decision_function(signatures)
    np.testing.assert_allclose(np.diff(run.decision_function(vectors))[:, 0], expected_margins, atol=1e-4)


def test_small_test_set_gets_a_wide_interval(tmp_path, rng):
    run = train_on_vectors(tmp_path, *sample_classes(rng, 40, [0.5, 0.5]))
    low, high = run.metrics["intervals"]["accuracy"]
    assert low < run.metrics["accuracy"] <= high
    assert high - low > 0.25
    assert f"95%: {low:.1%} to {high:.1%}" in (tmp_path / "run/report.html").read_text("utf-8")


def test_blank_image_gets_no_class(tmp_path, rng):
    vectors, labels = sample_classes(rng, 40, [0.5, 0.5])
    vectors[:3] = 0
    run = train_on_vectors(tmp_path, vectors, labels)
    assert (run.metrics["n_blank"], run.metrics["n_train"] + run.metrics["n_test"]) == (3, 37)
    assert [name is None for name in run.predict(vectors[2:4])] == [True, False]
    assert np.isnan(run.predict_proba(vectors[2:4])).all(axis=1).tolist() == [True, False]
    hopool.predict(run, tmp_path / "vectors.npz", tmp_path / "scores.csv", **IN_PROCESS)
    blank_row = csv.read_csv(tmp_path / "scores.csv").slice(0, 1).to_pylist()[0]
    assert blank_row == {"id": 0, "prediction": None, "0": None, "1": None}


def test_pickled_model_predicts_without_its_directory(tmp_path, rng):
    vectors, labels = sample_classes(rng, 40, [0.5, 0.5])
    run = train_on_vectors(tmp_path, vectors, labels, {"signatures.projection": 8})
    unused, expected = pickle.dumps(run), run.decision_function(vectors)
    used = pickle.dumps(run)
    shutil.rmtree(tmp_path / "run")
    for content in (unused, used):
        np.testing.assert_array_equal(pickle.loads(content).decision_function(vectors), expected)


def test_model_without_labels_encodes_and_refuses_to_predict(textures, tmp_path):
    late = {"late.words": {"vocabulary": {"size": 8, "sample": 2000}, "coder.kind": "vlad"}}
    job = hopool.load_job(TINY_JOB, late | {"adapt.layout": True, "signatures.projection": 8})
    directory, context = Location.parse(tmp_path), ExecutionContext()
    source = Source(list_source(Location.parse(textures / "moon")), job.data, None, context)
    views = Views.from_images(np.arange(len(source.ids)))
    source.ensure_digests(views.images)
    run = RunContext(job, directory, source, relearn=False)
    prepared = prepare_encoder(run, job, TrainingSet(source, views, None, run.cache, context))
    prepared.copy_projection(directory / "model")
    save_model(directory / "model", prepared.encoder, prepared.seen_digests)

    paths = sorted(textures.glob("moon/*"))
    model = hopool.load(tmp_path / "model")
    assert (model.classes, model.encode(paths).shape) == ([], (len(paths), 8))
    hopool.encode(model, textures / "moon", tmp_path / "store.zarr", **IN_PROCESS)
    assert hopool.search(tmp_path / "store.zarr", paths[3], 1, **IN_PROCESS)["id"].to_pylist() == [paths[3].name]
    with pytest.raises(hopool.RequestError, match="no classifier yet"):
        model.predict(paths)
