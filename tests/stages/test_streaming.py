"""The streaming solvers, compared with the exact ones."""

import numpy as np
import pytest

import hopool
from hopool.stages import streaming_ridge
from samples import CLASSES, run_tiny_job

pytestmark = pytest.mark.usefixtures("skip_report")
# With `train_per_class`, a run trains one model.
CONVERGED = {"classifier": {"penalty": 0.1, "tolerance": 1e-9, "passes": 100}, "split.train_per_class": 9}
ITERATIVE = {"classifier.solver": "iterative"}


def get_test_scores(run):
    return np.array([run.predictions()[name] for name in run.classes])


@pytest.mark.parametrize(
    ("settings", "solver"),
    [
        ({}, "iterative"),
        ({"classifier.kind": "ridge"}, "iterative"),
        ({"late.words": {"vocabulary": {"size": 8, "sample": 2000}, "coder.kind": "vlad", "weight": 0.3}}, "iterative"),
        ({"classifier.kernel": "chi2", "fusion.residual": 0}, "landmarks"),
        ({"classifier.kernel": "intersection", "fusion.residual": 0}, "landmarks"),
    ],
)
def test_streaming_matches_the_exact_solver(textures, tmp_path, settings, solver):
    expected = get_test_scores(run_tiny_job(textures, tmp_path, CONVERGED | settings))
    run = run_tiny_job(textures, tmp_path, CONVERGED | settings | ITERATIVE)
    assert (run.metrics["training"]["solver"], run.metrics["n_encoded"]) == (solver, 0)
    np.testing.assert_allclose(get_test_scores(run), expected, atol=2e-3)


def test_streaming_matches_the_exact_solver_with_unknown_labels(textures, tmp_path):
    lines = [",".join(["file", *CLASSES])]
    for row, path in enumerate(sorted(textures.glob("*/*"))):
        cells = [
            "" if (row + column) % 7 == 0 else str(int(name == path.parent.name)) for column, name in enumerate(CLASSES)
        ]
        lines.append(",".join([path.name, *cells]))
    (tmp_path / "labels.csv").write_text("\n".join(lines))
    settings = {"classifier": CONVERGED["classifier"], "data": {"labels": tmp_path / "labels.csv", "multi_label": True}}
    expected = get_test_scores(run_tiny_job(textures, tmp_path / "run", settings))
    run = run_tiny_job(textures, tmp_path / "run", settings | ITERATIVE)
    np.testing.assert_allclose(get_test_scores(run), expected, atol=2e-3)


def test_class_batches_match_the_exact_solver(textures, tmp_path, monkeypatch):
    expected = get_test_scores(run_tiny_job(textures, tmp_path / "exact", CONVERGED))
    monkeypatch.setattr(streaming_ridge, "MAX_BATCH_WEIGHTS", 1)
    monkeypatch.setattr("hopool.models.predictor.BASIS_BLOCK_VALUES", 1)
    run = run_tiny_job(textures, tmp_path / "batched", CONVERGED | ITERATIVE)
    np.testing.assert_allclose(get_test_scores(run), expected, atol=2e-3)


def test_interrupted_solver_resumes_from_its_last_pass(textures, tmp_path, monkeypatch):
    pass_count = 0
    run_pass = streaming_ridge.StreamingRidge._run_pass

    def fail_third_pass(*arguments):
        nonlocal pass_count
        pass_count += 1
        if pass_count == 3:
            raise hopool.RunError("injected error")
        return run_pass(*arguments)

    settings = CONVERGED | ITERATIVE | {"classifier.kind": "ridge"}
    monkeypatch.setattr(streaming_ridge, "MAX_SKETCH_RANK", 16)
    expected_run = run_tiny_job(textures, tmp_path / "expected", settings)
    monkeypatch.setattr(streaming_ridge.StreamingRidge, "_run_pass", fail_third_pass)
    with pytest.raises(hopool.RunError, match="injected error"):
        run_tiny_job(textures, tmp_path / "run", settings)
    resumed_run = run_tiny_job(textures, tmp_path / "run", settings)
    np.testing.assert_allclose(get_test_scores(resumed_run), get_test_scores(expected_run), atol=1e-5)
    assert pass_count == expected_run.metrics["training"]["passes"] + 1
