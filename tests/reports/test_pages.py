import html
import re
import tomllib

import numpy as np
import pytest

from hopool import load_job
from hopool.job.loading import override_job
from hopool.job.sweeps import expand_grid
from hopool.reports.pages import PAGE_MARKERS, render_run_report
from hopool.reports.settings import format_user_settings, list_chosen_settings, list_signature_parts
from hopool.reports.sweeps import format_sweep_table

TRAINING = {"solver": "exact", "penalty": 0.03, "late_weights": {"main": 0.7, "fisher": 0.3}}


def adapt_job(job):
    adapted = {"adapt": None, "late.fisher.coder.kind": "fisher", "descriptor.coordinates": 0.5}
    return override_job(job, adapted)


@pytest.mark.parametrize(
    "overrides",
    [
        ["pooling.top=3", "grid.steps=4,6", "grid.radii=8,12", "layout.spatial=1x1,2x2"],
        ["coder.alpha=0.3", "coder.alpha=", r'data.path_pattern=(?P<label>\w+)"é'],
        ["vocabulary.size=9", "vocabulary=", "pooling=", "pooling.trials=4"],
        ["late.größe.coder.kind=vlad", "modalities.extra={}", "fusion.drop=extra*extra"],
    ],
)
def test_user_settings_are_a_job_file_that_reproduces_the_job(overrides):
    job = load_job("fast", overrides)
    assert load_job(tomllib.loads(format_user_settings(adapt_job(job)))) == job


def test_user_settings_omit_defaults_and_adapted_values():
    assert format_user_settings(adapt_job(load_job("fast", ["seed=3"]))) == 'preset = "fast"\nseed = 3'
    lines = format_user_settings(load_job(load_job("embeddings").model_dump())).splitlines()
    assert 'descriptor.kind = "stored"' in lines
    assert "seed = 0" not in lines


def test_chosen_settings_are_those_left_to_the_run():
    job = adapt_job(load_job("fast", {"grid.steps": 4, "grid.radii": 8, "classifier.solver": "exact"}))
    assert {key: value for key, value, _ in list_chosen_settings(job, TRAINING)} == {
        "descriptor.coordinates": "0.5",
        "descriptor.centred": "false",
        "classifier.penalty": "0.03",
    }
    parts = list_signature_parts(job, TRAINING)
    assert [(part["name"], part["weight"]) for part in parts] == [("main", 0.7), ("fisher", 0.3)]
    assert sum(part["length"] for part in parts) == job.n_features


def test_swept_value_is_listed_as_chosen():
    job = expand_grid("embeddings", ["classifier.penalty=0.5"], ["seed=3"])[0].job
    assert format_user_settings(job) == 'preset = "embeddings"\nseed = 3'
    assert list_chosen_settings(job, TRAINING)[0] == ("classifier.penalty", "0.5", "sweep")


def test_report_escapes_user_text_and_counts_confusions():
    markup = "<script>$\\x$"
    metrics = {
        "protocol": "holdout",
        "ap": "step",
        "accuracy": 1 / 3,
        "mean_class_accuracy": 0.5,
        "map": 0.5,
        "training": TRAINING,
    }
    metrics |= {"n_train": 9, "n_test": 3, "n_classes": 2, "n_classes_scored": 2, "n_failed": 1, "n_blank": 0}
    metrics["per_class"] = {markup: {"n": 2, "accuracy": 0.0, "ap": 0.5}, "b": {"n": 1, "accuracy": 1.0, "ap": None}}
    page = render_run_report(
        adapt_job(load_job("fast", {"data.label_column": markup})),
        metrics,
        scores=np.array([[0.0, 1.0]] * 3),
        targets=np.array([[1, -1], [1, -1], [-1, 1]]),
        precision_curve=np.array([[0.9, 1.0, 0.25]]),
        label_issues=[{"id": markup, "label": markup, "caption": markup, "picture": "data:,"}],
        name=markup,
        notes=[markup],
        problems=[(markup, markup)],
        seconds={},
        mistakes=[],
        evidence=[],
    )
    assert PAGE_MARKERS["report"] in page
    assert b"<script>" not in page
    text = html.unescape(re.sub(r"<[^>]+>", " ", page.decode()))
    assert f"{markup} b 2" in " ".join(text.split())


def test_sweep_table_formats_metrics_and_hides_a_single_split():
    rows = [
        {"pooling.top": 3, "split": 0, "chosen": False, "merit": 1.0, "map": 0.5, "test_map": None},
        {"pooling.top": 7, "split": 0, "chosen": True, "merit": 2.0, "map": 0.75, "test_map": 0.625},
    ]
    assert format_sweep_table(rows) == [
        ["pooling.top", "chosen", "map", "test_map"],
        ["3", "", "50.0%", ""],
        ["7", "*", "75.0%", "62.5%"],
    ]
