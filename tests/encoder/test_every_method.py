"""Each method learns the textures, and its saved model reproduces the scores of its run."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import hopool
from samples import CLASSES, cut_texture_tile, read_stored_signatures, run_tiny_job

SMALL_VOCABULARY = {"vocabulary.size": 8, "descriptor.pca": 10}
NO_CODER = {"coder.kind": "none", "descriptor.pca": 10}
SECOND_CHANNEL = {"vocabulary": {"size": 8, "sample": 2000, "steps": 4}}
METHODS = [
    *({"descriptor.kind": kind} for kind in ("colour", "angle")),
    {"descriptor.kind": "daisy", "grid": {"steps": [12], "radii": [12]}},
    {"descriptor.fuse.opponent": 0.3, "descriptor.pca": 20, "descriptor.whiten": True, "train.flip": True},
    *({"coder.kind": kind, "coder.neighbours": 3} for kind in ("hard", "soft", "lcsa", "llc")),
    *(SMALL_VOCABULARY | {"coder.kind": kind} for kind in ("fisher", "vlad", "vlat", "vlat_moments", "vlag")),
    {"coder.kind": "lcsa", "vocabulary.kind": "dictionary"},
    {"vocabulary.kind": "kmeans", "pooling.order": 1, "pooling.operator": "max"},
    *({"pooling.order": 3, "pooling.operator": operator} for operator in ("average", "at_n")),
    {"pooling.order": 4, "vocabulary.size": 10, "pooling.operator": "maxexp"},
    *({"pooling.spectral": kind} for kind in ("power", "maxexp", "log")),
    NO_CODER | {"pooling.spectral": "log"},
    NO_CODER | {"pooling": {"order": 3, "spectral": "power"}, "layout": {"spatial": "1x1,2x2", "spatial_weight": 0.1}},
    {"pooling.order": 1, "layout": {"spatial": "1x1,2x2", "angles": "1,3"}},
    {"layout": {"spatial": "2x2", "spatial_weight": 0.1, "angles": "3", "angle_weight": 0.1}},
    {"modalities.colour": SECOND_CHANNEL | {"descriptor.kind": "colour"}, "fusion.drop": "colour*colour"},
    {"late.fisher": SECOND_CHANNEL | {"coder.kind": "fisher"}},
    {"classifier.kind": "svm"},
    *({"classifier.kernel": kernel, "fusion.residual": 0} for kernel in ("chi2", "intersection")),
    {"classifier": {"kind": "svm", "kernel": "intersection"}, "fusion.residual": 0},
]


@pytest.mark.parametrize("settings", METHODS, ids=lambda settings: " ".join(map(str, settings.values()))[:50])
def test_method_classifies_new_images_and_its_saved_model_matches_the_run(textures, tmp_path, monkeypatch, settings):
    monkeypatch.setattr("hopool.reports.pages.plot_confusion_matrix", lambda *_: None)  # It is slow.
    run = run_tiny_job(textures, tmp_path, settings | {"split.train_per_class": 9})
    model = hopool.load(run.location.path)
    assert {len(row) for row in read_stored_signatures(run.store).values()} == {model.job.n_features}
    table = run.predictions()
    paths = [textures / image_id for image_id in table["id"].to_pylist()]
    assert model.predict(paths) == table["prediction"].to_pylist()
    np.testing.assert_allclose(model.decision_function(paths).T, [table[name] for name in model.classes], atol=1e-3)

    labels = np.repeat(CLASSES, 10)
    scores = model.decision_function([cut_texture_tile(name, index) for name in CLASSES for index in range(20, 30)])
    assert np.mean(np.take(model.classes, scores.argmax(axis=1)) == labels) > 0.75
    for name, class_scores in zip(model.classes, scores.T, strict=True):
        assert roc_auc_score(labels == name, class_scores) > 0.85, name
