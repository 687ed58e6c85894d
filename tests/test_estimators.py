from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline
from sklearn.utils.estimator_checks import check_estimator

from hopool import KernelClassifier, RequestError, SignatureEncoder, estimators, load_job
from samples import TINY_JOB, cut_texture_tile


@pytest.mark.filterwarnings("ignore")
def test_classifier_passes_the_scikit_learn_checks():
    results = check_estimator(KernelClassifier(), on_fail=None)
    assert [(r["check_name"], str(r["exception"])[:300]) for r in results if r["status"] == "failed"] == []


def test_grid_search_over_paths_selects_settings(textures):
    paths = sorted(textures.glob("*/*"))
    pipeline = Pipeline([("encode", SignatureEncoder(TINY_JOB)), ("classify", KernelClassifier())])
    grid = {"encode__size": [8, 16], "encode__pooling__top": [3], "classify__kind": ["kda", "svm"]}
    search = GridSearchCV(pipeline, grid, cv=2, error_score="raise").fit(paths, [path.parent.name for path in paths])
    job = search.best_estimator_["encode"].encoder_.job
    assert (search.best_score_ > 0.9, job.pooling.top, job.vocabulary.size) == (
        True,
        3,
        search.best_params_["encode__size"],
    )


@pytest.mark.parametrize(
    "settings", [{"vocabulary": {"size": 24}, "pooling.top": None}, ["vocabulary.size=24", "pooling.top="]]
)
def test_last_assignment_of_a_setting_wins(settings):
    images = list(np.random.default_rng(0).random((2, 32, 32)))

    def fit_settings(encoder):
        job = clone(encoder).fit(images).encoder_.job
        return job.vocabulary.size, job.pooling.top

    encoder = SignatureEncoder(TINY_JOB | {"pooling.top": 3, "coder.kind": "hard"}, settings, size=8)
    assert fit_settings(encoder) == (8, 15)
    assert fit_settings(encoder.set_params(vocabulary__size=4, pooling__top=5)) == (4, 5)
    assert fit_settings(encoder.set_params(size=6, pooling__top=None)) == (6, 15)


def test_paths_arrays_and_pillow_images_agree(textures):
    paths = sorted(textures.glob("*/*"))
    arrays, encoder = np.stack([Image.open(path) for path in paths]), SignatureEncoder(TINY_JOB, coder="fisher", size=4)
    expected = clone(encoder).fit_transform(list(map(str, paths)))
    np.testing.assert_array_equal(encoder.fit_transform(arrays), expected)
    np.testing.assert_allclose(encoder.transform([Image.open(paths[0]), arrays[1] / 255]), expected[:2], atol=1e-4)
    with pytest.raises(RequestError, match="no file absent"):
        encoder.transform(["absent.png"])


def test_classifier_scores_equal_those_of_a_run(trained_run):
    values, ids = trained_run.signatures()
    table, x = trained_run.predictions(), values.compute()
    is_test = np.isin(ids, table["id"].to_pylist())
    classifier = KernelClassifier(penalty=trained_run.metrics["training"]["penalty"]).fit(
        x[~is_test], [i.split("/")[0] for i in ids[~is_test]]
    )
    scores = classifier.decision_function(x[is_test][np.argsort(ids[is_test])])
    np.testing.assert_allclose(scores.T, [table[name] for name in trained_run.classes], atol=1e-4)


def test_unknown_concepts_are_ignored(rng):
    x = rng.normal(size=(300, 5))
    expected = x[:, :2] > 0
    label_matrix = np.where(expected & (rng.random(expected.shape) < 0.7), np.nan, expected)
    assert (KernelClassifier().fit(x, label_matrix).predict(x) == expected).mean() > 0.9


@pytest.mark.parametrize("kernel", ["linear", "chi2"])
def test_copies_with_arbitrary_labels_give_no_confident_probabilities(rng, kernel):
    objects = np.arange(120) // 2
    X, y = rng.random((60, 300))[objects] + 0.3 * rng.random((120, 300)), objects % 4
    new_rows = rng.random((50, 300)) + 0.3 * rng.random((50, 300))
    actual, grouped, leaked = (
        KernelClassifier(kernel=kernel).fit(X, y, groups).predict_proba(new_rows).max(axis=1).mean()
        for groups in (None, objects, np.arange(120))
    )
    assert actual == pytest.approx(grouped)
    assert actual < leaked - 0.1


def test_encoder_keeps_near_duplicates_in_one_fold_of_the_layout_selection(monkeypatch):
    resolve = Mock(return_value=load_job(TINY_JOB, {"adapt": None}))
    monkeypatch.setattr(estimators, "resolve_adaptive_settings", resolve)
    images = [cut_texture_tile("grass", index) // divisor for index in range(4) for divisor in (1, 2)]
    SignatureEncoder(TINY_JOB, {"adapt.layout": True}).fit(images, [0, 0, 1, 1] * 2)
    assert resolve.call_args.args[1].targets.groups.tolist() == [0, 0, 1, 1, 2, 2, 3, 3]
