from collections import Counter

import numpy as np
import pytest
from hypothesis import given, strategies

import hopool
from hopool.job.sweeps import expand_grid
from hopool.methods.coding import sparse_coding
from hopool.methods.descriptors import registry
from samples import (
    TINY_JOB,
    assert_same_result,
    cut_texture_tile,
    format_set_options,
    get_stage_names,
    get_test_ids,
    invoke_cli,
    read_csv,
    run_tiny_job,
    save_image,
    write_textures,
)

pytestmark = pytest.mark.usefixtures("skip_report")


def sweep_tiny_job(source, output, grid, settings=None):
    return hopool.sweep(TINY_JOB, source, output, grid, settings, workers=0, quiet=True)


def get_validation_scores(run):
    return [row["merit"] for row in run.sweep]


@pytest.fixture
def call_counts(monkeypatch):
    """Counts of the calls that compute descriptors and codes."""
    counts = Counter()

    def count_calls(owner, name):
        function = getattr(owner, name)

        def call_function(*arguments):
            counts[name] += 1
            return function(*arguments)

        monkeypatch.setattr(owner, name, call_function)

    count_calls(registry, "compute_gradient_histograms")
    count_calls(sparse_coding.SparseCoder, "__call__")
    return counts


def test_pooling_candidates_share_descriptors_and_codes(textures, tmp_path, call_counts):
    grid = {"pooling.top": [1, 2, 4, 8, 16], "pooling.trials": [5, 50]}
    run_tiny_job(textures, tmp_path / "single")
    single_run_counts = dict(call_counts)
    assert len(single_run_counts) == 2
    call_counts.clear()
    run = sweep_tiny_job(textures, tmp_path / "sweep", grid)
    assert call_counts == single_run_counts
    assert (len(run.sweep), run.metrics["n_encoded"]) == (10, 36)
    call_counts.clear()
    assert sweep_tiny_job(textures, tmp_path / "sweep", grid).sweep == run.sweep
    assert not call_counts


def test_only_the_best_candidate_is_tested_and_it_matches_a_plain_run(textures, tmp_path):
    run = sweep_tiny_job(textures, tmp_path / "sweep", ["descriptor.kind=angle,sift", "vocabulary.size=2,24"])
    (chosen,) = (row for row in run.sweep if row["chosen"])
    assert chosen["merit"] == max(get_validation_scores(run)) > min(get_validation_scores(run))
    assert [row["test_map"] for row in run.sweep if row["test_map"]] == [run.metrics["map"]]
    assert all(row["ms_per_image"] > 0 for row in run.sweep)
    settings = {key: chosen[key] for key in ("descriptor.kind", "vocabulary.size")}
    assert_same_result(run, run_tiny_job(textures, tmp_path / "plain", settings))
    assert chosen["signature_length"] == run.job.n_features
    assert len(read_csv(tmp_path / "sweep/sweep.csv")) == 4
    assert (tmp_path / "sweep/sweep.png").read_bytes().startswith(b"\x89PNG")


def test_sweep_scores_ignore_test_images(textures_copy, tmp_path):
    grid = {"descriptor.kind": ["angle", "colour"]}
    first_run = sweep_tiny_job(textures_copy, tmp_path / "first", grid)
    expected_scores = get_validation_scores(first_run)
    assert min(expected_scores) < 1  # Perfect scores could stay equal despite a leak.
    for index, image_id in enumerate(sorted(get_test_ids(first_run))):
        save_image(textures_copy / image_id, cut_texture_tile("gravel", index))
    # The second sweep gets only the stored split, so it must compute every score again.
    (split_file,) = tmp_path.glob("first/cache/split-*.parquet")
    (tmp_path / "second/cache").mkdir(parents=True)
    split_file.copy_into(tmp_path / "second/cache")
    (tmp_path / "first/run.json").copy_into(tmp_path / "second")
    second_run = sweep_tiny_job(textures_copy, tmp_path / "second", grid)
    assert {"learn vocabulary", "gram matrix", "cross-validate"} <= get_stage_names(second_run)
    assert get_validation_scores(second_run) == expected_scores
    assert second_run.metrics["map"] < first_run.metrics["map"]


def test_classifier_sweep_encodes_nothing(trained_run_copy, textures):
    grid = {"classifier.kind": ["kda", "svm"], "classifier.penalty": np.array([0.01, 1])}
    run = sweep_tiny_job(textures, trained_run_copy, grid)
    assert run.metrics["n_encoded"] == 0
    assert [row["penalty"] for row in run.sweep] == [0.01, 1, 0.01, 1]
    assert not run_tiny_job(textures, trained_run_copy).sweep


def test_given_validation_set_replaces_cross_validation(tmp_path):
    source = tmp_path / "in"
    for index, split_name in enumerate(("train", "val", "test")):
        write_textures(source / split_name, 4, first=10 * index)
    # Every validation image gets the wrong class.
    (source / "val/moon").rename(source / "val/temporary")
    for old_name, new_name in (("grass", "moon"), ("brick", "grass"), ("temporary", "brick")):
        (source / "val" / old_name).rename(source / "val" / new_name)
    run = sweep_tiny_job(source, tmp_path / "run", {"pooling.top": [3]})
    assert run.sweep[0]["judged_on"] == "validation"
    assert run.sweep[0]["accuracy"] < 0.5
    assert run.metrics["n_train"] == 24


def test_each_protocol_and_split_selects_its_own_candidate(textures, tmp_path):
    grid = {"split.train_per_class": [3, 6], "pooling.top": [1, 9]}
    run = sweep_tiny_job(textures, tmp_path, grid, {"split.repeats": 2})
    chosen = [(row["split.train_per_class"], row["split"]) for row in run.sweep if row["chosen"]]
    assert chosen == [(3, 0), (3, 1), (6, 0), (6, 1)]
    assert run.metrics["n_train"] == 9


def test_sweep_command_combines_the_grids_of_job_file_and_options(textures, tmp_path):
    (tmp_path / "job.toml").write_text("[sweep]\npooling.operator = ['max', 'gamma']")
    options = [*format_set_options(TINY_JOB), "--grid", "train.flip=false,true", "--workers", 0]
    stdout = invoke_cli("sweep", tmp_path / "job.toml", "--data", textures, "--out", tmp_path / "run", *options)
    assert [line.split()[:2] for line in stdout.splitlines()[1:3]] == [["max", "False"], ["max", "True"]]
    assert invoke_cli("clean", tmp_path / "run").startswith("freed")


@pytest.mark.parametrize(
    ("text", "expected"),
    [("4,8", [(4,), (8,)]), ("[4], [8]", [(4,), (8,)]), ("'4','8'", [(4,), (8,)]), (" 4 ", [(4,)])],
)
def test_grid_values_may_be_bare_bracketed_or_quoted(text, expected):
    candidates = expand_grid({"grid.radii": 8}, [f"grid.steps={text}"], None)
    assert [candidate.job.grid.steps for candidate in candidates] == expected


@given(strategies.lists(strategies.integers(1, 99), min_size=1, max_size=4), strategies.integers(1, 3))
def test_grid_expands_to_its_cartesian_product(tops, seed_count):
    candidates = expand_grid("fast", {"pooling.top": tops, "seed": range(seed_count)}, ["pooling.trials=9"])
    jobs = [candidate.job for candidate in candidates]
    expected = [(top, seed, 9) for top in tops for seed in range(seed_count)]
    assert [(job.pooling.top, job.seed, job.pooling.trials) for job in jobs] == expected


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ([], "nothing to sweep"),
        (["pooling.tp=1,2"], "did you mean pooling.top"),
        (["pooling.top"], "needs a list"),
        (["coder.kind=sparse,fisher", "pooling.operator=max"], "with coder.kind = fisher"),
        ({"seed": range(2000)}, "limit is 1,000"),
    ],
)
def test_invalid_grid_is_refused_before_the_run_is_created(textures, tmp_path, grid, message):
    with pytest.raises(hopool.RequestError, match=message):
        sweep_tiny_job(textures, tmp_path / "run", grid)
    assert not (tmp_path / "run").exists()
