"""Numeric targets: reading them, the solvers, the interval and the commands."""

import shutil

import numpy as np
import pytest
from sklearn.linear_model import Ridge
from sklearn.metrics import mean_absolute_error, r2_score, root_mean_squared_error
from sklearn.utils.estimator_checks import check_estimator

import hopool
from hopool.data.labels.loading import read_labels
from hopool.data.sources.catalogue import build_catalogue
from hopool.estimators import KernelRegressor
from hopool.files import Location
from hopool.job.settings import DataSettings
from samples import TINY_JOB, cut_texture_tile, read_csv, run_tiny_job, save_image

OPTIONS = {"workers": 0, "quiet": True}


def read_targets(tmp_path, cells, **settings):
    ids = [f"{index:03}.png" for index in range(len(cells))]
    (tmp_path / "t.csv").write_text("\n".join(["file\tdose", *map("\t".join, zip(ids, cells, strict=True))]))
    catalogue, files = build_catalogue(len(ids), id=ids), [Location(str(tmp_path / "t.csv"))]
    return read_labels(Location(str(tmp_path)), catalogue, DataSettings(**settings), files)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ("0,31|0|-1|2|NA||1,250", [0.31, 0, -1, 2, 1.25]),
        ("$1,200,000|$869,500|950", [1_200_000, 869_500, 950]),
        ("1.234,5 €|2.000|0,5", [1234.5, 2000, 0.5]),
        ("1 200,5|12%|\N{MINUS SIGN}3|1e-3|1.5E+2", [1200.5, 12, -3, 0.001, 150]),
        ("1.250|2.500", [1.25, 2.5]),
    ],
)
def test_numbers_are_parsed(tmp_path, cells, expected):
    labels = read_targets(tmp_path, cells.split("|"), task="regression")
    assert (labels.matrix.toarray()[:, 0].tolist(), labels.classes) == (expected, ["dose"])


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ("1,200|15", "thousands or decimals"),
        ("1.200|0,5", "thousands or decimals"),
        ("1,200,000|0,5", "line 3 .* '0,5' is not a number"),
        ("3|<0.1", "line 3 .* '<0.1' is not a number"),
        ("3|inf", "not a number"),
    ],
)
def test_ambiguous_numbers_are_refused(tmp_path, cells, message):
    with pytest.raises(hopool.RequestError, match=message):
        read_targets(tmp_path, cells.split("|"), task="regression")


def test_task_is_detected_only_without_doubt(tmp_path):
    assert read_targets(tmp_path, [f"{index},25" for index in range(12)]).task == "regression"
    assert read_targets(tmp_path, [str(index % 30) for index in range(40)]).task == "multi_class"
    with pytest.raises(hopool.RequestError, match=r"line 2 .* 'ca\. 3' is not a number"):
        read_targets(tmp_path, ["ca. 3", *(f"{index}.25" for index in range(12))])
    for cells in ["0.5", "1", "1.5"], [str(1000 * index) for index in range(30)]:
        with pytest.raises(hopool.RequestError, match=r"data\.task = regression"):
            read_targets(tmp_path, cells)


def test_regressor_matches_ridge_and_its_interval_covers(rng):
    x = rng.normal(size=(4400, 20))
    y = np.round(x @ rng.normal(size=20) + rng.standard_t(3, len(x)))  # Some targets are exactly zero.
    regressor = KernelRegressor().fit(x[:400], y[:400])
    reference = Ridge(regressor.penalty_ * (x[:400] ** 2).sum(axis=1).mean()).fit(x[:400], y[:400])
    np.testing.assert_allclose(regressor.predict(x), reference.predict(x), atol=1e-7)
    lower, upper = regressor.predict_interval(x[400:]).T
    assert np.mean((lower <= y[400:]) & (y[400:] <= upper)) == pytest.approx(0.9, abs=0.03)


def test_regressor_follows_scikit_learn_conventions():
    check_estimator(KernelRegressor(penalty=0.01), on_skip=None)


@pytest.fixture(scope="module")
def blends(tmp_path_factory):
    """Images whose top rows are brick and whose others are grass. The target grows with the brick's share."""
    directory, lines = tmp_path_factory.mktemp("blends"), ["file;share"]
    for index in range(48):
        pixels = np.vstack(
            [cut_texture_tile("brick", index)[: index + 8], cut_texture_tile("grass", index)[index + 8 :]]
        )
        save_image(directory / f"{index}.png", pixels)
        lines.append(f"{index}.png;{2000 + index / 4:.2f}".replace(".", ",").replace(",png", ".png"))
    (directory / "shares.csv").write_text("\n".join(lines))
    return directory


@pytest.fixture(scope="module")
def blend_run(blends, tmp_path_factory):
    return run_tiny_job(blends, tmp_path_factory.mktemp("run"), {"data.labels": "shares.csv"})


def test_metrics_describe_the_predictions(blend_run):
    metrics, table = blend_run.metrics, blend_run.predictions()
    values, predictions, lower, upper = (np.array(table[name]) for name in ("label", "prediction", "lower", "upper"))
    for name, function in {"mae": mean_absolute_error, "rmse": root_mean_squared_error, "r2": r2_score}.items():
        assert metrics[name] == pytest.approx(function(values, predictions), rel=1e-3)
    training_mean = np.setdiff1d(2000 + np.arange(48) / 4, values).mean()
    assert metrics["constant_mae"] == pytest.approx(np.abs(values - training_mean).mean())
    assert metrics["coverage"] == np.mean((lower <= values) & (values <= upper))
    assert metrics["r2"] > 0.7
    assert "Prediction against truth" in (blend_run.folder / "report.html").read_bytes().decode()


def test_predict_writes_numbers_and_refuses_probabilities(blends, blend_run, tmp_path):
    hopool.predict(blend_run, blends / "7.png", tmp_path / "p.csv", **OPTIONS)
    ((name, *numbers),) = (row.values() for row in read_csv(tmp_path / "p.csv"))
    expected = [*blend_run.predict(blends / "7.png"), *blend_run.predict_interval(blends / "7.png")[0]]
    assert (name, list(map(float, numbers))) == ("7.png", pytest.approx(expected, abs=1e-3))
    with pytest.raises(hopool.RequestError, match="no meaning for regression"):
        hopool.predict(blend_run, blends, tmp_path / "p.csv", probabilities=True, **OPTIONS)
    with pytest.raises(hopool.RequestError, match="no meaning for regression"):
        blend_run.predict_proba(blends / "7.png")


@pytest.mark.usefixtures("skip_report")
def test_features_for_unlabelled_images_work_or_have_no_meaning(blends, blend_run, tmp_path, caplog):
    lines = (blends / "shares.csv").read_text().splitlines()[:-4]
    (tmp_path / "t.csv").write_text("\n".join(lines).replace("2001,00", "2100"))
    directory = shutil.copytree(blend_run.folder.path, tmp_path / "run")
    caplog.set_level("INFO", "hopool")
    run = run_tiny_job(blends, directory, {"data.labels": str(tmp_path / "t.csv")})
    assert "self-training is not used: it has no meaning for regression" in caplog.text
    issue = read_csv(directory / "label_issues.csv")[0]
    assert (issue["id"], issue["label"], float(issue["score"]) > 0) == ("4.png", "2100", True)
    with pytest.raises(hopool.RequestError, match="no meaning for regression"):
        hopool.suggest(run, 2, tmp_path / "next.csv", **OPTIONS)
    suggested = hopool.suggest(run, 2, tmp_path / "next.csv", random=True, **OPTIONS)["ids"]
    assert {"44.png", "45.png", "46.png", "47.png"} > set(suggested) != set()
    rings = save_image(tmp_path / "rings.png", np.uint8(128 + 100 * np.sin(np.hypot(*np.indices((64, 64))) / 3)))
    assert hopool.predict(run, rings, tmp_path / "p.csv", novelty=True, **OPTIONS)["n_novel"] == 1


def test_evaluate_measures_new_images(blend_run, tmp_path):
    files = [save_image(tmp_path / f"{name}.png", cut_texture_tile(name, 60)) for name in ("brick", "grass")]
    (tmp_path / "t.csv").write_text("file,share\nbrick.png,2014\ngrass.png,1998")
    metrics = hopool.evaluate(blend_run, tmp_path, {"data.labels": "t.csv"}, **OPTIONS)
    assert metrics["mae"] == pytest.approx(np.abs(np.subtract(blend_run.predict(files), [2014, 1998])).mean(), abs=1e-3)


@pytest.mark.usefixtures("skip_report")
def test_sweep_and_the_streaming_solver_agree_with_the_exact_one(blends, blend_run, tmp_path):
    settings = {"data.labels": "shares.csv", "classifier.solver": "iterative", "classifier.tolerance": 1e-6}
    penalty = blend_run.metrics["training"]["penalty"]
    run = hopool.sweep(TINY_JOB, blends, tmp_path, {"classifier.penalty": [100, penalty]}, settings, **OPTIONS)
    assert [row["chosen"] for row in run.sweep] == [False, True]
    assert run.metrics["training"]["solver"] == "iterative"
    np.testing.assert_allclose(run.predictions()["prediction"], blend_run.predictions()["prediction"], atol=0.02)


@pytest.mark.parametrize("settings", [{"classifier.kind": "svm"}, {"split.train_per_class": 5}])
def test_settings_of_classes_are_refused_before_any_work(blends, tmp_path, settings):
    with pytest.raises(hopool.RequestError, match="no meaning for regression"):
        run_tiny_job(blends, tmp_path / "run", {"data.labels": "shares.csv"} | settings)
    assert not (tmp_path / "run").exists()
