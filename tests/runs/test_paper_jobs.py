"""The papers' jobs load, have the published signature lengths, and run on synthetic data in each set's layout."""

from pathlib import Path

import numpy as np
import pytest

import hopool
from hopool.job.loading import read_sweep_table
from hopool.job.sweeps import expand_grid
from samples import CLASSES, crop_texture, save_image

JOB_DIRECTORY = Path(__file__).parents[2] / "jobs"
SMALL_VOCABULARY = {"vocabulary": {"size": 12, "sample": 3000, "steps": 5}}
PUBLISHED_SIGNATURE_LENGTHS = {
    "voc2007-test-second-order": 500_500,
    "voc2007-test-first-order": 40_000,
    "voc2007-test-third-order": 1_353_400,
    "voc2007-test-first-order-pyramid": 352_000,
    "voc2007-test-first-order-angles": 744_000,
    "voc2007-test-fisher": 327_680,
    "voc2007-test-vlat": 829_440,
    "voc2007-test-residual": 265_356,
    "voc2007-test-pyramid-fused": 510_500,
    "voc2007-test-pyramid": 714_780,
    "voc2007-test-bi-modal": 960_400,
    "voc2007-test-colour-late": 640_800,
    "voc2007-test-colour-early": 500_500,
    "voc2007-test-raw": 310_124,
    "voc2007-test-raw-pyramid": 713_064,
    "voc2007-test-raw-pyramid-fused": 302_621,
    "voc2007-test-raw-pyramids-fused": 721_764,
    "voc2007-test-raw-log": 90_816,
    "voc2007-test-coders": 180_300,
    "voc2007-test-operators": 180_300,
    "flowers102-colour-late": 640_800,
    "flowers102-colour-early": 500_500,
    "flowers102-first-order-angles": 24_000,
    "imageclef2011-second-order": 500_500,
    "imageclef2011-fisher": 655_360,
    "imageclef2011-colour-fisher": 983_040,
    "imageclef2011-colour-late": 580_700,
    "imageclef2011-bi-modal": 900_500,
    "imageclef2011-multi-modal": 1_028_500,
    "caltech101-first-order-coordinates": 4_000,
    "caltech101-raw-pyramid": 907_536,
    "voc2010-actions-raw-pyramid-fused": 302_621,
}


@pytest.mark.parametrize(("name", "expected_length"), PUBLISHED_SIGNATURE_LENGTHS.items())
def test_job_has_published_signature_length(name, expected_length):
    assert hopool.load_job(JOB_DIRECTORY / f"occurrence-pooling/{name}.toml").full_length == expected_length


@pytest.mark.parametrize("path", sorted(JOB_DIRECTORY.glob("*/*.toml")), ids=lambda path: path.stem)
def test_job_marks_setting_origins_and_loads_with_all_sweep_candidates(path):
    text = path.read_text("utf-8")
    assert text.index("\n# Paper (") < text.index("\n# Ours\n")
    jobs = [hopool.load_job(path)]
    if read_sweep_table(path):
        candidates = [candidate.job for candidate in expand_grid(path, None, None)]
        assert len({job.model_dump_json() for job in candidates}) == len(candidates) > 1
        jobs += candidates
    assert not any(job.adapt.companions or job.adapt.colour or job.split.group_near_duplicates for job in jobs)


def run_job(job, source, output_directory, settings=None):
    return hopool.run(
        JOB_DIRECTORY / job, source, output_directory, SMALL_VOCABULARY | (settings or {}), workers=0, quiet=True
    ).metrics


def make_two_class_image(index):
    names = CLASSES[index % 3], CLASSES[(index + 1) % 3]
    return np.hstack([crop_texture(name, index) for name in names]), names


def test_voc_actions_job_classifies_boxes(tmp_path):
    list_directory = tmp_path / "in/ImageSets/Action"
    list_directory.mkdir(parents=True)
    (tmp_path / "in/Annotations").mkdir()
    for index in range(12):
        pixels, names = make_two_class_image(index)
        save_image(tmp_path / f"in/JPEGImages/2010_{index:06}.jpg", pixels)
        box = "<object><bndbox><xmin>{}</xmin><ymin>1</ymin><xmax>{}</xmax><ymax>64</ymax></bndbox></object>"
        text = f"<annotation>{box.format(1, 64)}{box.format(65, 128)}</annotation>"
        (tmp_path / f"in/Annotations/2010_{index:06}.xml").write_text(text)
        for action in CLASSES:
            with (list_directory / f"{action}_{('train', 'val', 'test')[index // 4]}.txt").open("a") as file:
                file.writelines(f"2010_{index:06} {i + 1} {2 * (n == action) - 1}\n" for i, n in enumerate(names))
    metrics = run_job("occurrence-pooling/voc2010-actions.toml", tmp_path / "in", tmp_path / "run")
    assert (metrics["n_train"], metrics["n_test"], metrics["n_encoded"], metrics["ap"]) == (16, 8, 40, "area")
    assert metrics["map"] > 0.9


def test_imageclef_job_ranks_concepts(tmp_path):
    lines = ["file,split," + ",".join(CLASSES)]
    for index in range(24):
        pixels, names = make_two_class_image(index)
        save_image(tmp_path / f"in/images/{index:x}-a.jpg", pixels)
        flags = ",".join(str(int(name in names)) for name in CLASSES)
        lines.append(f"{index:x}-a.jpg,{'train' if index < 15 else 'test'},{flags}")
    (tmp_path / "in/concepts.csv").write_text("\n".join(lines))
    metrics = run_job("occurrence-pooling/imageclef2011.toml", tmp_path / "in", tmp_path / "run")
    assert (metrics["n_train"], metrics["n_test"], "accuracy" in metrics, metrics["map"] > 0.9) == (15, 9, False, True)


@pytest.mark.parametrize("method", ["vlad", "fisher", "vlat", "vlag"])
def test_caltech_256_job_trains_on_30_images_per_class(tmp_path, method):
    for class_number, name in enumerate(CLASSES, 1):
        for index in range(33):
            save_image(
                tmp_path / f"in/{class_number:03}.{name}/{class_number:03}_{index:04}.jpg", crop_texture(name, index)
            )
    job = f"local-gaussian-metrics/caltech256-{method}.toml"
    metrics = run_job(job, tmp_path / "in", tmp_path / "run", {"split.repeats": 1, "descriptor.pca": 12})
    assert (metrics["n_train"], metrics["n_test"], metrics["accuracy"] > 0.8) == (90, 9, True)
