"""A repeated command recomputes what is missing, changed or corrupt, and nothing else."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import xarray
import zarr

import hopool
from samples import (
    TINY_JOB,
    assert_same_result,
    cut_texture_tile,
    get_stage_names,
    get_test_ids,
    read_csv,
    read_stored_signatures,
    run_tiny_job,
    save_image,
    write_textures,
)

pytestmark = pytest.mark.usefixtures("skip_report")
CORRUPTIONS = {
    "deleted": Path.unlink,
    "emptied": lambda path: path.write_bytes(b""),
    "bit flipped": lambda path: path.write_bytes(bytes([path.read_bytes()[0] ^ 1]) + path.read_bytes()[1:]),
}


def test_first_run_writes_metrics_predictions_and_model(trained_run):
    metrics = trained_run.metrics
    assert (metrics["n_train"], metrics["n_test"], metrics["n_failed"], metrics["n_encoded"]) == (27, 9, 0, 36)
    assert metrics["accuracy"] == metrics["mean_class_accuracy"] == metrics["map"] == 1
    rows = read_csv(Path(trained_run.folder.path, "predictions.csv"))
    assert list(rows[0]) == ["id", "label", "prediction", "brick", "grass", "moon"]
    assert all(row["id"].startswith(row["prediction"]) for row in rows)
    expected_names = {"model.json", "arrays.npz", "basis", "prototypes", "held_out.npz", "training_images.parquet"}
    assert set(trained_run.location.list_children()) == expected_names
    assert trained_run.description["hopool_format"] == 1


def test_plain_zarr_and_xarray_read_the_store(trained_run, textures):
    signatures = read_stored_signatures(trained_run.store)
    np.testing.assert_array_equal(signatures["moon/moon03.png"], trained_run.encode(textures / "moon/moon03.png")[0])
    dataset = xarray.open_zarr(str(trained_run.store))
    assert dataset.signature.dims == ("image", "feature")
    np.testing.assert_allclose((dataset.signature**2).sum("feature").compute(scheduler="synchronous"), 1, rtol=1e-5)


def test_result_is_independent_of_the_worker_count(trained_run, textures, cluster, tmp_path):
    assert_same_result(run_tiny_job(textures, tmp_path, client=cluster.client), trained_run)


@pytest.mark.parametrize(
    ("change", "encoded_count", "learns_vocabulary"),
    [
        ({}, 0, False),
        ({"classifier.kind": "ridge"}, 0, False),
        ({"pooling.top": 3}, 36, False),
        ({"fusion.residual": 0.5}, 36, False),
        ({"signatures.precision": "float16"}, 36, False),
        ({"coder.alpha": 0.2}, 36, True),
        ({"descriptor.root": False}, 36, True),
        ({"image.max_side": 48}, 36, True),
        ({"seed": 1}, 36, True),
    ],
    ids=str,
)
def test_changed_setting_repeats_dependent_stages_and_matches_a_fresh_run(
    trained_run_copy, textures, tmp_path, change, encoded_count, learns_vocabulary
):
    rerun = run_tiny_job(textures, trained_run_copy, change)
    assert rerun.metrics["n_encoded"] == encoded_count
    assert ("learn vocabulary" in get_stage_names(rerun)) == learns_vocabulary
    assert_same_result(rerun, run_tiny_job(textures, tmp_path / "fresh", change))


def test_new_images_are_appended_and_keep_the_split_until_relearn(textures_copy, tmp_path):
    first_run = run_tiny_job(textures_copy, tmp_path / "run")
    first_ids = list(read_stored_signatures(first_run.store))
    first_test_ids = get_test_ids(first_run)
    write_textures(textures_copy, count=4, first=50)
    second_run = run_tiny_job(textures_copy, tmp_path / "run")
    assert (second_run.metrics["n_encoded"], second_run.store) == (12, first_run.store)
    assert "learn vocabulary" not in get_stage_names(second_run)
    assert list(read_stored_signatures(second_run.store))[:36] == first_ids
    assert get_test_ids(second_run) & set(first_ids) == first_test_ids
    relearnt_run = hopool.run(TINY_JOB, textures_copy, tmp_path / "run", relearn=True, workers=0, quiet=True)
    assert_same_result(relearnt_run, run_tiny_job(textures_copy, tmp_path / "fresh"))


def test_replaced_row_is_rewritten_and_deleted_row_reads_as_nan(trained_run, textures_copy, tmp_path):
    store = tmp_path / "store.zarr"
    assert hopool.encode(trained_run, textures_copy, store, workers=0, quiet=True)["n_encoded"] == 36
    replacement = cut_texture_tile("grass", 60)
    save_image(textures_copy / "moon/moon00.png", replacement)
    (textures_copy / "moon/moon01.png").unlink()
    (textures_copy / "moon/moon02.png").touch()
    counts = hopool.encode(trained_run, textures_copy, store, workers=0, quiet=True)
    assert (counts["n_encoded"], counts["n_deleted"]) == (1, 1)
    signatures = read_stored_signatures(store)
    np.testing.assert_array_equal(signatures["moon/moon00.png"], trained_run.encode(replacement)[0])
    assert np.isnan(signatures["moon/moon01.png"]).all()
    group = zarr.open_group(store, mode="r")
    assert list(group["id"][:][group["status"][:] != "ok"]) == ["moon/moon01.png"]


@pytest.mark.parametrize("pattern", ["signatures/*/signature/c/1/0", "signatures/*/records/shards/1.json"])
@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_only_the_corrupt_shard_is_encoded_again(trained_run, trained_run_copy, textures, pattern, corruption):
    (path,) = trained_run_copy.glob(pattern)
    CORRUPTIONS[corruption](path)
    rerun = run_tiny_job(textures, trained_run_copy)
    assert rerun.metrics["n_encoded"] == 8
    assert_same_result(rerun, trained_run)


@pytest.mark.parametrize("pattern", ["cache/*.npz", "cache/*/*.npz", "models/*/arrays.npz", "models/*/basis/c/*/*"])
def test_truncated_cache_and_model_files_are_recomputed(trained_run, trained_run_copy, textures, pattern):
    paths = list(trained_run_copy.glob(pattern))
    assert paths
    for path in paths:
        path.write_bytes(path.read_bytes()[:-30])
    assert_same_result(run_tiny_job(textures, trained_run_copy), trained_run)


def test_unreadable_images_are_listed_and_fail_the_run_above_failed_share(textures_copy, tmp_path):
    (textures_copy / "moon/text.png").write_text("not pixels")
    (textures_copy / "moon/truncated.png").write_bytes((textures_copy / "moon/moon00.png").read_bytes()[:200])
    save_image(textures_copy / "moon/blank.png", np.zeros((64, 64), np.uint8))
    metrics = run_tiny_job(textures_copy, tmp_path / "run").metrics
    assert (metrics["n_failed"], metrics["n_blank"], metrics["n_train"] + metrics["n_test"]) == (2, 1, 36)
    reasons = {row["id"]: row["reason"] for row in read_csv(tmp_path / "run/problems.csv")}
    assert "not an image" in reasons["moon/text.png"]
    assert "truncated" in reasons["moon/truncated.png"]
    for index in range(10):
        (textures_copy / f"grass/{index}.png").write_text(str(index))
    with pytest.raises(hopool.RunError, match="of 49 images failed"):
        run_tiny_job(textures_copy, tmp_path / "run")
    assert run_tiny_job(textures_copy, tmp_path / "run", {"limits.failed_share": 0.5}).metrics["n_failed"] == 12


def test_commands_refuse_to_overwrite_user_files(trained_run, textures, tmp_path):
    (tmp_path / "scores.csv").write_text("user content")
    with pytest.raises(hopool.RequestError, match="not a hopool run"):
        run_tiny_job(textures, tmp_path)
    with pytest.raises(hopool.RequestError, match="not a hopool store"):
        hopool.encode(trained_run, textures, tmp_path)
    with pytest.raises(hopool.RequestError, match="not a hopool run"):
        hopool.clean(tmp_path)
    with pytest.raises(hopool.RequestError, match="--overwrite"):
        hopool.predict(trained_run, textures, tmp_path / "scores.csv")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("scores.csv", "user content")]


def test_model_directory_loads_without_its_run(trained_run, tmp_path):
    model = hopool.load(shutil.copytree(trained_run.location.path, tmp_path / "model"))
    assert model.predict([cut_texture_tile("grass", 60), cut_texture_tile("moon", 60)]) == ["grass", "moon"]


def test_vocabulary_and_classifier_are_independent_of_test_images(textures_copy, tmp_path):
    settings = {"split.train_per_class": 9}  # With this protocol, the saved model is the one that was tested.
    first_run = run_tiny_job(textures_copy, tmp_path / "first", settings)
    shutil.copytree(tmp_path / "first", tmp_path / "second", ignore=shutil.ignore_patterns("*.npz"))
    for index, image_id in enumerate(sorted(get_test_ids(first_run))):
        save_image(textures_copy / image_id, cut_texture_tile("gravel", index))
    second_run = run_tiny_job(textures_copy, tmp_path / "second", settings)
    assert {"learn vocabulary", "cross-validate"} <= get_stage_names(second_run)
    assert second_run.location.name == first_run.location.name
    np.testing.assert_array_equal(
        second_run.predictor.basis.read_columns(slice(None)), first_run.predictor.basis.read_columns(slice(None))
    )


def test_keep_test_false_scores_test_images_without_storing_them(trained_run, textures, tmp_path):
    run = run_tiny_job(textures, tmp_path, {"signatures.keep_test": False})
    stored_ids = set(read_stored_signatures(run.store))
    assert len(stored_ids) == 27
    assert not get_test_ids(run) & stored_ids
    assert run.predictions()["id"] == trained_run.predictions()["id"]
    np.testing.assert_allclose(run.predictions()["moon"], trained_run.predictions()["moon"], atol=1e-5)
    assert run_tiny_job(textures, tmp_path, {"signatures.keep_test": False}).metrics["n_encoded"] == 0


def test_clean_keeps_the_model_the_vocabulary_and_the_results(trained_run, trained_run_copy, textures):
    store_bytes = sum(path.stat().st_size for path in trained_run_copy.glob("signatures/**/*") if path.is_file())
    assert hopool.clean(trained_run_copy) > store_bytes > 0
    assert not list(trained_run_copy.glob("signatures/*"))
    cleaned_run = hopool.load(trained_run_copy)
    assert cleaned_run.metrics == trained_run.metrics
    assert hopool.status(trained_run_copy)["state"] == "done"
    assert cleaned_run.predict(cut_texture_tile("brick", 60)) == ["brick"]
    with pytest.raises(hopool.RequestError, match="removed"):
        cleaned_run.signatures()
    rerun = run_tiny_job(textures, trained_run_copy)
    assert "learn vocabulary" not in get_stage_names(rerun)
    assert_same_result(rerun, trained_run)
