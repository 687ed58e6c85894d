"""The commands of docs/guides.md on small data, and the notebooks."""

import json
from pathlib import Path

import nbclient
import nbformat
import numpy as np
import openpyxl
import pytest
import tifffile
from sklearn.metrics import average_precision_score
from sklearn.pipeline import make_pipeline

import hopool
import servers
from samples import (
    CLASSES,
    TINY_JOB,
    crop_texture,
    cut_texture_tile,
    format_set_options,
    invoke_cli,
    read_csv,
    save_image,
)

ROOT = Path(__file__).parents[1]
TINY_OPTIONS = [*format_set_options(TINY_JOB), "--workers", "0"]


def get_concepts(index):
    return CLASSES[index % 3], CLASSES[index // 3 % 3]


def make_collage(index):
    """Return the textures of `get_concepts(index)` side by side."""
    return np.hstack([crop_texture(name, 2 * index + side) for side, name in enumerate(get_concepts(index))])


def write_voc_layout(directory):
    """Write 54 images in the PASCAL VOC layout. Return their flags: 1 present, -1 absent, 0 difficult."""
    flags = np.array([[1 if name in get_concepts(index) else -1 for name in CLASSES] for index in range(54)])
    flags[40, 0] = 0
    for index in range(54):
        save_image(directory / f"JPEGImages/{index:06}.jpg", make_collage(index))
        save_image(directory / f"SegmentationClass/{index:06}.png", make_collage(index)[:9])
    (directory / "ImageSets/Main").mkdir(parents=True)
    splits = {"train": range(18), "val": range(18, 36), "trainval": range(36), "test": range(36, 54)}
    for column, name in enumerate(CLASSES):
        for split_name, indices in splits.items():
            lines = (f"{index:06} {flags[index, column]:2}\n" for index in indices)
            (directory / f"ImageSets/Main/{name}_{split_name}.txt").write_text("".join(lines))
    return flags


def test_voc_guide_reports_average_precision_per_concept(tmp_path):
    source = tmp_path / "VOC2007"
    targets = write_voc_layout(source) > 0
    job_file = ROOT / "jobs/occurrence-pooling/voc2007-test.toml"
    assert "11-point AP" in invoke_cli("run", job_file, "--data", source, "--out", tmp_path / "run", *TINY_OPTIONS)
    metrics = hopool.load(tmp_path / "run").metrics
    assert (metrics["n_train"], metrics["n_test"]) == (36, 18)
    assert min(row["ap"] for row in metrics["per_class"].values()) > 0.8

    paths = sorted(source.glob("JPEGImages/*"))
    pipeline = make_pipeline(hopool.SignatureEncoder(TINY_JOB, coder="fisher", size=8), hopool.KernelClassifier())
    scores = pipeline.fit(paths[:36], targets[:36]).decision_function(paths[36:])
    assert average_precision_score(targets[36:], scores) > 0.9


def test_tagging_guide_trains_on_few_labels_and_scores_only_new_images(tmp_path):
    source = tmp_path / "images"
    workbook = openpyxl.Workbook()
    for row in (["Export of tagged assets"], [], ["Asset", "Tags"]):
        workbook.active.append(row)
    for index in range(45):
        workbook.active.append([index, "; ".join(sorted(set(get_concepts(index))))])
    workbook.save(tmp_path / "tags.xlsx")
    for index in range(120):
        save_image(source / f"week1/{index:06}.png", make_collage(index))
    label_option = "--set", f"data.labels={tmp_path / 'tags.xlsx'}"
    stdout = invoke_cli("inspect", source, *label_option, "--out", tmp_path / "sheet.html")
    assert "75 of 120 images have no label" in stdout
    assert "45 labelled" in invoke_cli("plan", "--data", source, *label_option, *format_set_options(TINY_JOB))
    invoke_cli("run", "fast", "--data", source, "--out", tmp_path / "run", *label_option, *TINY_OPTIONS)
    assert hopool.load(tmp_path / "run").metrics["n_encoded"] == 120

    predict_arguments = "predict", tmp_path / "run", source, "--out", tmp_path / "scores.csv", "--workers", 0
    invoke_cli(*predict_arguments)
    for index in range(120, 140):
        save_image(source / f"week2/{index:06}.png", make_collage(index))
    assert "140 images: 20 new or changed" in invoke_cli(*predict_arguments)
    predictions = [set(row["prediction"].split(";")) for row in read_csv(tmp_path / "scores.csv")]
    assert np.mean([predictions[index] == set(get_concepts(index)) for index in range(45, 140)]) > 0.85


def test_tiff_guide_keeps_each_patient_in_one_fold(tmp_path):
    source = tmp_path / "slides"
    source.mkdir()
    lines = ["File;Diagnosis;Patient ID"]
    for index in range(48):
        patient, field = divmod(index, 4)
        pixels = cut_texture_tile(CLASSES[patient % 2], index).astype(np.uint16) * 16
        tifffile.imwrite(source / f"P{patient:02} field {field}.TIF", pixels)
        lines.append(f"P{patient:02} field {field};{('healthy', 'tumour')[patient % 2]};P{patient:02}")
    (source / "samples.csv").write_text("\r\n".join(lines), "utf-8-sig")
    label_option = "--set", "data.labels=samples.csv"
    stdout = invoke_cli("inspect", source, *label_option, "--out", tmp_path / "sheet.html")
    assert "16-bit grey using 12 bits" in stdout
    assert "12 groups" in stdout
    options = *label_option, "--set", "split.folds=3", *TINY_OPTIONS
    stdout = invoke_cli("run", "--data", source, "--out", tmp_path / "run", *options)
    assert "3-fold cross-validation, groups kept together" in stdout
    assert json.loads((tmp_path / "run/metrics.json").read_text())["intervals"]["accuracy"][0] > 0.7
    assert len({(row["id"][:3], row["split"]) for row in read_csv(tmp_path / "run/predictions.csv")}) == 12


@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem)
def test_notebook_runs_without_error(path, tmp_path, monkeypatch, request):
    if "s3" in path.stem:
        endpoint = request.getfixturevalue("s3_endpoint")
        servers.open_s3_filesystem(endpoint).mkdir("notebook")
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        monkeypatch.setenv("HOPOOL_BUCKET", "notebook")
    notebook = nbformat.read(path, as_version=4)
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=240)
    assert notebook.cells[-1].outputs
