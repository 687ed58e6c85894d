"""Signatures at reduced precision, and projected signatures."""

import shutil

import numpy as np
import pytest
import zarr
from hypothesis import given, strategies

import hopool
from hopool.methods.classifiers import selection
from hopool.methods.numerics.precision import dequantize, quantize
from hopool.stages import train
from samples import cut_texture_tile, get_run_signatures, run_tiny_job

pytestmark = pytest.mark.usefixtures("skip_report")


def stack_signatures(run):
    """Return the run's signatures, sorted by id."""
    return np.array([row for _, row in sorted(get_run_signatures(run).items())])


@given(strategies.integers(0, 99), strategies.sampled_from([100, 3000, 300_000]))
def test_int8_quantization_preserves_unit_vectors_of_any_length(seed, length):
    values = np.random.default_rng(seed).laplace(size=(1, length)).astype(np.float32)
    values /= np.linalg.norm(values)
    codes = quantize(values, "int8")
    np.testing.assert_allclose(dequantize(codes), np.sign(codes) * (codes / 127) ** 4, rtol=1e-5)
    assert np.linalg.norm(dequantize(codes) - values) < 0.05
    np.testing.assert_array_equal(quantize(dequantize(codes), "int8"), codes)


@pytest.mark.parametrize(("precision", "tolerance"), [("float16", 1e-4), ("int8", 5e-3)])
def test_reduced_precision_preserves_signatures_and_predictions(trained_run, textures, tmp_path, precision, tolerance):
    run = run_tiny_job(textures, tmp_path, {"signatures.precision": precision})
    assert zarr.open_group(str(run.store), mode="r")["signature"].dtype == precision
    np.testing.assert_allclose(stack_signatures(run), stack_signatures(trained_run), atol=tolerance)
    np.testing.assert_array_equal(run.encode(textures / "brick/brick00.png")[0], stack_signatures(run)[0])
    assert run.predictions()["prediction"] == trained_run.predictions()["prediction"]


def test_full_rank_projection_preserves_inner_products_with_training_rows(trained_run, textures, tmp_path):
    run = run_tiny_job(textures, tmp_path / "run", {"signatures.projection": 32})
    projected = stack_signatures(run)
    full = stack_signatures(trained_run)
    is_train = ~np.isin(sorted(get_run_signatures(trained_run)), trained_run.predictions()["id"])
    assert projected.shape == (36, 32)
    np.testing.assert_allclose(projected @ projected[is_train].T, full @ full[is_train].T, atol=0.02)
    model = hopool.load(shutil.copytree(run.location.path, tmp_path / "model"))
    np.testing.assert_allclose(model.encode(textures / "brick/brick00.png")[0], projected[0], atol=1e-5)
    assert run_tiny_job(textures, tmp_path / "run", {"signatures.projection": 32}).metrics["n_encoded"] == 0


def test_projection_of_several_parts_is_learnt_from_a_sample(textures, tmp_path):
    settings = {
        "late.words": {"vocabulary": {"size": 8, "sample": 2000}, "coder.kind": "vlad"},
        "signatures": {"projection": 16, "sample": 9, "precision": "int8"},
    }
    run = run_tiny_job(textures, tmp_path, settings)
    assert stack_signatures(run).shape == (36, 16)
    assert run.metrics["accuracy"] > 0.8


@pytest.mark.parametrize(("sample_size", "validation_count"), [(9, 18), (25, 27)])
def test_penalty_is_validated_outside_the_projection_sample_if_enough_rows_remain(
    textures, tmp_path, monkeypatch, sample_size, validation_count
):
    row_counts = set()
    compute_score = selection.compute_validation_score

    def record_row_count(scores, *arguments):
        row_counts.add(len(scores))
        return compute_score(scores, *arguments)

    monkeypatch.setattr(train, "MIN_VALIDATION_ROWS", 5)
    monkeypatch.setattr(selection, "compute_validation_score", record_row_count)
    settings = {"signatures": {"projection": 16, "sample": sample_size}, "split.train_per_class": 9}
    run = run_tiny_job(textures, tmp_path, settings)
    assert run.metrics["n_train"] == 27
    assert row_counts == {validation_count}
    assert sum(run.description["training"]["cross_validation"]["per_class"]["n"]) == validation_count


def test_corrupt_projection_is_learnt_again(textures, tmp_path):
    expected = stack_signatures(run_tiny_job(textures, tmp_path, {"signatures.projection": 8}))
    hopool.clean(tmp_path)
    paths = list(tmp_path.glob("*/*/projection/c/0/0"))
    assert paths
    for path in paths:
        path.write_bytes(b"")
    rerun = run_tiny_job(textures, tmp_path, {"signatures.projection": 8})
    np.testing.assert_allclose(stack_signatures(rerun), expected, atol=1e-5)
    assert rerun.predict(cut_texture_tile("grass", 60)) == ["grass"]
