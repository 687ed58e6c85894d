"""Descriptors that users store in arrays or compute with their own function."""

import sys

import numpy as np
import pytest
import zarr

import hopool
from samples import cut_texture_tile, get_run_signatures, read_csv, run_cli

LABELS = np.repeat(["a", "b", "c"], 10)
DESCRIPTOR_MODULE = """
def extract_blocks(pixels):
    height, width = (side // 4 for side in pixels.shape[:2])
    grey = pixels.mean(axis=2)[: 4 * height, : 4 * width]
    return grey.reshape(height, 4, width, 4).swapaxes(1, 2).reshape(height, width, 16) - {shift}
"""


def run_job(job, source, output, settings=None):
    return hopool.run(job, source, output, settings, workers=0, quiet=True)


@pytest.fixture
def embeddings(rng):
    return (rng.normal(size=(30, 12)) + 5 * np.eye(3, 12).repeat(10, axis=0)).astype(np.float32)


def write_embeddings(directory, embeddings, layout):
    """Write `embeddings` and `LABELS` in `layout`. Return (source, ids, settings)."""
    ids = [str(index) for index in range(len(embeddings))]
    (directory / "labels.csv").write_text("id,label\n" + "\n".join(map(",".join, zip(ids, LABELS, strict=True))))
    label_settings = {"data.labels": directory / "labels.csv"}
    match layout:
        case "files":
            ids = [f"{label}/{index}.npy" for index, label in enumerate(LABELS)]
            for image_id, embedding in zip(ids, embeddings, strict=True):
                (directory / "in" / image_id).parent.mkdir(parents=True, exist_ok=True)
                np.save(directory / "in" / image_id, embedding)
            return directory / "in", ids, {}
        case "npy" | "column-major npy":
            np.save(directory / "in.npy", embeddings if layout == "npy" else np.asfortranarray(embeddings, ">f8"))
            return directory / "in.npy", ids, label_settings
        case "npz":
            np.savez_compressed(directory / "in.npz", X=embeddings, y=LABELS)
            return directory / "in.npz", ids, {}
        case "zarr array":
            zarr.save_array(directory / "in.zarr", embeddings)
            return directory / "in.zarr", ids, label_settings
        case "zarr group":
            zarr.save_group(directory / "in.zarr", features=embeddings, labels=np.arange(30) // 10)
            return directory / "in.zarr", ids, {}


@pytest.mark.usefixtures("skip_report")
@pytest.mark.parametrize("layout", ["files", "npy", "column-major npy", "npz", "zarr array", "zarr group"])
def test_every_layout_of_embeddings_gives_the_same_signatures(embeddings, tmp_path, layout):
    source, ids, settings = write_embeddings(tmp_path, embeddings, layout)
    run = run_job("embeddings", source, tmp_path / "run", settings)
    signatures = get_run_signatures(run)
    expected = embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)
    np.testing.assert_allclose([signatures[image_id] for image_id in ids], expected, atol=1e-6)
    assert run.metrics["accuracy"] == 1
    assert run_job("embeddings", source, tmp_path / "run", settings).metrics["n_encoded"] == 0
    assert run.predict(embeddings[[0, 29]]) == [run.classes[0], run.classes[2]]
    assert hopool.predict(run, source, tmp_path / "scores.csv", workers=0, quiet=True)["n_images"] == 30


def test_only_changed_rows_are_encoded_again(embeddings, tmp_path):
    ids = [f"p{index}.jpg" for index in range(30)]
    np.savez(tmp_path / "in.npz", embeddings=embeddings, labels=LABELS, ids=ids)
    run_job("embeddings", tmp_path / "in.npz", tmp_path / "run")
    embeddings[3] += 1
    np.savez(tmp_path / "in.npz", embeddings=embeddings[::-1], labels=LABELS[::-1], ids=ids[::-1])
    assert run_job("embeddings", tmp_path / "in.npz", tmp_path / "run").metrics["n_encoded"] == 1


def test_stored_descriptors_are_classified_by_variance_and_invalid_files_are_listed(rng, tmp_path):
    for index, label in enumerate(LABELS):
        (tmp_path / "in" / label).mkdir(parents=True, exist_ok=True)
        rows = rng.normal(size=(40 + index, 6)) * (1 + 3 * (np.arange(6) == index // 10))
        np.savez(tmp_path / f"in/{label}/{index}.npz", descriptors=rows, xy=rng.random((len(rows), 2)))
    np.save(tmp_path / "in/a/wide.npy", np.ones((5, 7)))
    np.save(tmp_path / "in/a/nan.npy", np.full((5, 6), np.nan))
    np.save(tmp_path / "in/a/pickle.npy", np.array([{}]))
    sparse_coding_job = {"descriptor.kind": "stored", "vocabulary.size": 12, "descriptor.coordinates": 0.01}
    for job in ("descriptors", sparse_coding_job):
        assert run_job(job, tmp_path / "in", tmp_path / "run").metrics["accuracy"] > 0.8
    reasons = {row["id"]: row["reason"] for row in read_csv(tmp_path / "run/problems.csv")}
    assert set(reasons) == {"a/wide.npy", "a/nan.npy", "a/pickle.npy"}
    assert "NaN" in reasons["a/nan.npy"]
    assert "7 values" in reasons["a/wide.npy"]


@pytest.mark.parametrize(
    ("job", "arrays", "message"),
    [
        ("default", {"x": np.ones((4, 2))}, "preset descriptors or embeddings"),
        ("embeddings", {"p": np.ones((4, 2)), "q": np.ones((4, 2))}, "name the one to use"),
        ("embeddings", {"x": np.ones((4, 2)), "y": [1, 2]}, "4 rows but 2 labels"),
        ("embeddings", {"x": np.ones((2, 2)), "id": [1, 1]}, "same id"),
        ("embeddings", {"x": np.ones(4)}, "a row for each image"),
    ],
)
def test_invalid_array_is_refused_with_its_cause(tmp_path, job, arrays, message):
    np.savez(tmp_path / "in.npz", **arrays)
    with pytest.raises(hopool.RequestError, match=message):
        run_job(job, tmp_path / "in.npz", tmp_path / "run")


def test_descriptor_function_is_imported_only_when_named_and_its_changes_are_detected(textures, tmp_path, monkeypatch):
    module_file = tmp_path / "user_module.py"
    module_file.write_text(DESCRIPTOR_MODULE.format(shift=0.5))
    function_setting = "function.name=user_module:extract_blocks"
    run_arguments = ["run", "descriptors", "--data", textures, "--out", "run", "--set", function_setting]
    run_arguments += ["--set", "descriptor.kind=function", "--set", "late.mean.descriptor.kind=function"]
    process = run_cli(*run_arguments, "--workers", 1, cwd=tmp_path)
    assert process.returncode == 0, process.stderr

    monkeypatch.syspath_prepend(tmp_path)
    image = cut_texture_tile("grass", 60)
    run = hopool.load(tmp_path / "run")
    assert run.metrics["accuracy"] > 0.6
    with pytest.raises(hopool.RequestError, match=f"--set {function_setting}"):
        run.predict(image)
    with pytest.raises(hopool.RequestError, match=f"--set {function_setting}"):
        hopool.predict(tmp_path / "run", textures, tmp_path / "scores.csv")
    with pytest.raises(hopool.RequestError, match="not os:abort"):
        hopool.load(tmp_path / "run", {"function.name": "os:abort"})
    assert "user_module" not in sys.modules
    assert hopool.load(tmp_path / "run", [function_setting]).predict(image) == ["grass"]

    module_file.write_text(DESCRIPTOR_MODULE.format(shift=0.25))
    process = run_cli(
        "predict", "run", textures / "moon", "--out", "scores.csv", "--set", function_setting, cwd=tmp_path
    )
    assert process.returncode == 2
    assert "no longer gives" in process.stderr
    assert "encode: 36 images" in run_cli(*run_arguments, "--workers", 0, cwd=tmp_path).stderr
