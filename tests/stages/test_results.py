"""Evaluation protocols, and the metrics, tables and report that they produce."""

import re

import numpy as np
import pytest

import hopool
from hopool.methods.classifiers.metrics import compute_metrics, index_by_class
from hopool.reports.pages import render_run_report
from hopool.stages.illustrate import score_windows
from samples import crop_texture, get_test_ids, run_tiny_job, write_textures

T_QUANTILE = 2.7764  # of Student's t distribution at 0.975, with 4 degrees of freedom


def test_folds_test_each_image_once_and_the_saved_model_trains_on_all(textures, tmp_path):
    run = run_tiny_job(textures, tmp_path, {"split.folds": 3})
    assert len(run.predictions()) == len(get_test_ids(run)) == len(run.trained_on) == 36
    assert len(run.metrics["splits"]) == 3


def test_repeats_give_the_mean_and_the_corrected_t_interval(tmp_path, rng):
    labels = np.arange(200) % 2
    np.savez(tmp_path / "in.npz", X=rng.normal(size=(200, 8)) + 0.5 * labels[:, None], y=labels)
    settings = {"split": {"repeats": 5, "train_per_class": 40}}
    metrics = hopool.run("embeddings", tmp_path / "in.npz", tmp_path / "run", settings, workers=0, quiet=True).metrics
    values = [split["map"] for split in metrics["splits"]]
    assert len(set(values)) == 5
    assert metrics["map"] == pytest.approx(np.mean(values))
    # Nadeau and Bengio's correction adds n_test / n_train to 1 / repeats.
    half_width = T_QUANTILE * np.std(values, ddof=1) * np.sqrt(1 / 5 + 120 / 80)
    expected = metrics["map"] - half_width, metrics["map"] + half_width
    assert 0 < expected[0] < expected[1] < 1
    assert metrics["intervals"]["map"] == pytest.approx(expected, abs=1e-5)


def test_given_split_excludes_copies_of_training_images_from_the_test_set(tmp_path):
    write_textures(tmp_path / "in/train", 6)
    write_textures(tmp_path / "in/test", 3, first=5)
    metrics = run_tiny_job(tmp_path / "in", tmp_path / "run").metrics
    assert (metrics["n_train"], metrics["n_test"], metrics["n_overlapping"]) == (18, 6, 3)


@pytest.mark.usefixtures("skip_report")
def test_corrected_label_retrains_without_encoding(textures, tmp_path):
    labels_file = tmp_path / "labels.csv"
    lines = [f"{path.name},{path.parent.name}" for path in sorted(textures.glob("*/*"))[2:]]
    labels_file.write_text("\n".join(["file,label", *lines]))
    first_run = run_tiny_job(textures, tmp_path / "run", {"data.labels": labels_file})
    assert first_run.metrics["n_encoded"] == 36
    training_line = next(line for line in lines if f"brick/{line.split(',')[0]}" not in get_test_ids(first_run))
    labels_file.write_text(labels_file.read_text().replace(training_line, training_line.replace(",brick", ",moon")))
    second_run = run_tiny_job(textures, tmp_path / "run", {"data.labels": labels_file})
    assert second_run.metrics["n_encoded"] == 0
    assert second_run.location != first_run.location


def test_evaluate_excludes_the_training_images_of_the_model(trained_run_copy, textures_copy):
    metrics = hopool.evaluate(trained_run_copy, write_textures(textures_copy, 5, first=40), workers=0, quiet=True)
    assert (metrics["n_test"], metrics["n_overlapping"]) == (15, 36)
    assert metrics["accuracy"] > 0.8


def test_class_names_are_escaped_in_html_and_csv(tmp_path):
    source = write_textures(tmp_path / "in", 4)
    (source / "moon").rename(source / "<script>x")
    (source / "grass").rename(source / "=1+1")
    run_tiny_job(source, tmp_path / "run")
    assert "<script>" not in (tmp_path / "run/report.html").read_text("utf-8")
    predictions = (tmp_path / "run/predictions.csv").read_text()
    assert '"=1+1' not in predictions
    assert "'=1+1" in predictions


def test_heat_map_is_highest_on_the_texture_of_the_class(trained_run):
    pixels = np.hstack([crop_texture("brick", 70, 128), crop_texture("grass", 70, 128)]) / np.float32(255)
    heat_map = score_windows(trained_run, pixels, trained_run.job)[..., trained_run.classes.index("grass")]
    assert heat_map[:, 4:].min() > heat_map[:, :2].max()


def test_report_of_a_large_run_is_small_and_self_contained(trained_run, rng):
    targets = np.where(rng.integers(100, size=(50_000, 1)) == np.arange(100), 1, -1).astype(np.int8)
    scores = 2 * targets + 2 * rng.normal(size=targets.shape)
    metrics = trained_run.metrics | compute_metrics(scores, targets, False, "step") | {"n_classes": 100}
    metrics["per_class"] = index_by_class(metrics["per_class"], [f"class {index}" for index in range(100)])
    template_values = {"name": "run", "notes": [], "seconds": {}, "mistakes": [], "evidence": []}
    template_values |= {"label_issues": [], "precision_curve": rng.random((1000, 3))}
    problems = [("a.jpg", "empty")] * 50_000
    page = render_run_report(trained_run.job, metrics, scores, targets, problems=problems, **template_values)
    assert len(page) < 1e6
    assert not re.search(rb"(src|href)=\"(?!data:)|<script", page)
