import shutil

import numpy as np
import pyarrow as pa
import pytest
from scipy import ndimage

import hopool
from hopool import RequestError
from hopool.data.sources.catalogue import serialize_parquet
from hopool.execution.context import ExecutionContext
from hopool.files import Location
from hopool.methods.analysis.links import iter_verification_tasks
from hopool.stages import links, sketches
from hopool.stages.request import RunRequest, open_run, validate_request
from hopool.stages.split import iter_splits
from samples import run_tiny_job, save_image

UNGROUPED = {"split.group_near_duplicates": False}


def generate_image(seed):
    texture = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(64, 64)), 1)
    return np.clip(128 + 150 * texture, 0, 255).astype(np.uint8)


def write_objects(directory, objects, exposures=(1,)):
    """Write `<class>/<object>_<exposure>.png`. An object's class is its parity."""
    for index in objects:
        for exposure in exposures:
            pixels = (exposure * generate_image(index)).astype(np.uint8)
            save_image(directory / f"class{index % 2}/{index}_{exposure}.png", pixels)
    return directory


def write_patient_table(directory, get_patient):
    rows = [
        f"{path.parent.name}/{path.name},{path.parent.name},{get_patient(int(path.name.split('_')[0]))}"
        for path in directory.glob("*/*.png")
    ]
    (directory / "labels.csv").write_text("\n".join(["file,label,patient", *rows]))
    return {"data.labels": "labels.csv", "data.group_column": "patient"}


def draw_splits(source, settings=None, relearn=False):
    """Return the opened run beside `source`, its splits, and each row's object, without training."""
    locations = Location.parse(source), Location.parse(source.parent / "run")
    request = RunRequest(hopool.load_job("fast", settings), *locations, relearn)
    request.output_directory.ensure_marker()
    run = open_run(request, validate_request(request), ExecutionContext())
    ids = run.source.ids.take(run.labels.images).to_pylist()
    objects = np.array([int(name.split("/")[-1].split("_")[0]) for name in ids])
    return run, [split for _, split in iter_splits(run) if len(split.test)], objects


def count_leaked_rows(splits, objects):
    return sum(np.isin(objects[split.test], objects[split.train]).sum() for split in splits)


@pytest.mark.parametrize("settings", [{}, {"split.folds": 3}, {"split.train_per_class": 6}])
def test_exposures_of_an_object_share_a_split_and_an_inner_fold(tmp_path, settings):
    run, splits, objects = draw_splits(write_objects(tmp_path / "source", range(16), (1, 0.7, 0.4)), settings)
    assert count_leaked_rows(splits, objects) == 0
    assert min(len(split.test) for split in splits) >= 12
    assert len(set(run.targets.groups)) == 16
    assert "48 images are linked as near-duplicates, in 16 clusters of up to 3" in run.context.notes


def test_rerun_reads_only_new_images_and_repairs_a_corrupt_cache(tmp_path):
    source = write_objects(tmp_path / "source", range(8), (1, 0.7))
    expected_groups = draw_splits(source)[0].groups
    assert not draw_splits(source)[0].context.progress.stage_seconds
    for path in [*tmp_path.glob("run/cache/sketches-*/*"), *tmp_path.glob("run/cache/links-*/*")]:
        path.write_bytes(path.read_bytes()[:100])
    np.testing.assert_array_equal(draw_splits(source)[0].groups, expected_groups)
    draw_splits(write_objects(source, [8]))
    assert sorted(len(np.load(path)["digests"]) for path in tmp_path.glob("run/cache/sketches-*/*.npz")) == [1, 16]


@pytest.mark.parametrize("max_fraction", [0, 1], ids=["complete_file", "ranges"])
def test_only_a_corrupt_sketch_is_computed_again(tmp_path, monkeypatch, max_fraction):
    monkeypatch.setattr(sketches, "MAX_RANGE_READ_FRACTION", max_fraction)
    run = draw_splits(write_objects(tmp_path / "source", range(8)))[0]
    expected = run.near_duplicates.sketches[:][run.near_duplicates.content_indices]
    (file,) = tmp_path.glob("run/cache/sketches-*/*.bin")
    file.write_bytes(b"corrupt" + file.read_bytes()[7:])
    images = np.array([5, 0, 2])
    batches = list(sketches.iter_sketches(run.source, run.job, images))
    assert [images[indices].tolist() for indices, _ in batches] == [[2, 5], [0]]
    assert all((batch == expected[images[indices]]).all() for indices, batch in batches)


def test_interrupted_verification_resumes_at_its_checkpoint(tmp_path, monkeypatch):
    source, verified_counts = write_objects(tmp_path / "source", range(8), (1, 0.7)), []

    def iter_failing_tasks(sketches, candidates):
        verified_counts.append(len(candidates))
        if len(verified_counts) == 2:
            raise KeyboardInterrupt
        return iter_verification_tasks(sketches, candidates)

    monkeypatch.setattr(links, "CANDIDATES_PER_CHECKPOINT", 5)
    monkeypatch.setattr(links, "iter_verification_tasks", iter_failing_tasks)
    with pytest.raises(KeyboardInterrupt):
        draw_splits(source)
    monkeypatch.setattr(links, "find_candidates", lambda *_: pytest.fail("the candidates are cached"))
    assert len(set(draw_splits(source)[0].groups)) == 8
    # The files are the candidates and a checkpoint for each call but the interrupted one.
    assert len(verified_counts) == len(list(tmp_path.glob("run/cache/links-*/links-*")))


@pytest.mark.parametrize("corruption", ["empty", "truncated", "flipped_bit", "other_columns"])
def test_corrupt_split_is_named_and_drawn_again(tmp_path, corruption):
    source = write_objects(tmp_path / "source", range(8))
    (expected,) = draw_splits(source)[1]
    (file,) = tmp_path.glob("run/cache/split-*.parquet")
    content = file.read_bytes()
    replacements = {"empty": b"", "truncated": content[:-9], "other_columns": serialize_parquet(pa.table({"id": [1]}))}
    file.write_bytes(replacements.get(corruption, content[:50] + bytes([content[50] ^ 1]) + content[51:]))
    run, (split,), _ = draw_splits(source)
    assert any(f"{file} is corrupt" in note for note in run.context.notes)
    assert (split.test.tolist(), file.read_bytes()) == (expected.test.tolist(), content)


def test_clean_removes_sketches_and_links_and_keeps_the_split_and_the_presets(tmp_path):
    draw_splits(write_objects(tmp_path / "source", range(8), (1, 0.7)))
    hopool.clean(tmp_path / "run")
    assert sorted(path.name.split("-")[0] for path in tmp_path.glob("run/cache/*")) == ["files.parquet", "split"]
    assert (tmp_path / "run/presets.json").exists()


def test_without_grouping_only_identical_pixels_are_linked(tmp_path):
    source = write_objects(tmp_path / "source", range(16), (1, 0.7))
    save_image(source / "class0/0_copy.bmp", generate_image(0))
    draw_splits(source)  # Its stored split must not be reused.
    run, splits, objects = draw_splits(source, UNGROUPED)
    assert len(set(run.groups)) == 32
    assert count_leaked_rows(splits, objects) > 0


def test_given_test_images_with_a_near_duplicate_in_training_are_excluded(tmp_path):
    write_objects(tmp_path / "source/train", range(8))
    write_objects(tmp_path / "source/test", range(5, 12), [0.6])
    _, (split,), objects = draw_splits(tmp_path / "source")
    assert (sorted(objects[split.test]), split.n_overlapping) == ([8, 9, 10, 11], 3)


@pytest.mark.parametrize("settings", [{}, {"split.folds": 2}])
def test_stored_split_keeps_its_training_set_and_excludes_newly_linked_test_images(tmp_path, settings):
    source = write_objects(write_objects(tmp_path / "source", range(40)), range(4), (0.8, 0.6))
    _, stored_splits, objects = draw_splits(source, settings | UNGROUPED)
    splits = draw_splits(source, settings)[1]
    assert sum(split.n_overlapping for split in splits) == count_leaked_rows(stored_splits, objects) > 0
    assert count_leaked_rows(splits, objects) == 0
    assert [split.train.tolist() for split in splits] == [split.train.tolist() for split in stored_splits]


@pytest.mark.parametrize("settings", [{}, {"split.folds": 3}])
@pytest.mark.parametrize("cause", ["links", "groups"])
def test_stored_split_that_loses_most_test_images_is_refused_until_relearn(tmp_path, cause, settings):
    source = write_objects(tmp_path / "source", range(12), (1, 0.8, 0.6, 0.4))
    draw_splits(source, settings | UNGROUPED)
    if cause == "groups":
        settings = settings | UNGROUPED | write_patient_table(source, str)
    with pytest.raises(RequestError, match="pass --relearn"):
        draw_splits(source, settings)
    draw_splits(source, settings, relearn=True)
    _, splits, objects = draw_splits(source, settings)
    assert min(len(split.test) for split in splits) >= 12
    assert count_leaked_rows(splits, objects) == 0


def test_links_do_not_chain_patients_into_one_group(tmp_path):
    source = write_objects(tmp_path / "source", range(48))
    for index in range(7):  # An image of each patient is also filed under the next patient.
        save_image(source / f"class0/{index + 1 + 48}_copy.png", generate_image(index) // 2)
    run, (split,), _ = draw_splits(source, write_patient_table(source, lambda index: index % 8))
    assert len(set(run.groups)) == 8
    assert split.n_overlapping > 0
    assert not np.isin(*(run.near_duplicates.cluster_ids[rows] for rows in (split.test, split.train))).any()


def test_shared_background_leaves_a_test_set_in_run_and_evaluate(tmp_path):
    for index in range(60):
        pixels = (0.7 * generate_image(1000) + 0.3 * generate_image(index)).astype(np.uint8)
        save_image(tmp_path / ("source" if index < 48 else "new") / f"class{index % 2}/{index}.png", pixels)
    run = run_tiny_job(tmp_path / "source", tmp_path / "run")
    assert run.metrics["n_test"] >= 8
    assert hopool.evaluate(run, tmp_path / "new", workers=0, quiet=True)["n_test"] >= 6


def test_evaluate_excludes_near_duplicates_and_groups_of_the_training_set(tmp_path):
    source = write_objects(tmp_path / "source", range(8))
    run = run_tiny_job(source, tmp_path / "run", write_patient_table(source, "P{}".format))
    model = shutil.copytree(run.location.path, tmp_path / "model")
    new_source = write_objects(tmp_path / "new", range(5, 14), [0.6])
    save_image(new_source / "class1/5_copy.bmp", (0.6 * generate_image(5)).astype(np.uint8))

    def count_images(settings=None):
        metrics = hopool.evaluate(model, new_source, settings, workers=0, quiet=True)
        return metrics["n_test"], metrics["n_overlapping"]

    assert count_images() == (6, 4)
    assert count_images(UNGROUPED) == (10, 0)
    (new_source / "class1/5_copy.bmp").unlink()
    assert count_images(write_patient_table(new_source, lambda index: f"P{0 if index == 8 else index + 20}")) == (5, 4)
    (model / "training_images.parquet").write_bytes(b"corrupt")
    with pytest.raises(RequestError, match=r"training_images\.parquet cannot be read"):
        count_images()
    (model / "training_images.parquet").unlink()  # as in a model of format 1
    assert count_images() == (9, 0)
