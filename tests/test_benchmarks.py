"""Each script in benchmarks/ runs on a tiny input, and its output is checked."""

import importlib
import os
import pkgutil
import re
import subprocess
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from distributed import Client
from PIL import Image

import hopool
import servers
from hopool.execution.cluster import ClusterOptions
from hopool.execution.executors import InProcessExecutor
from hopool.job.loading import list_presets
from samples import (
    CLASSES,
    TINY_JOB,
    crop_texture,
    format_set_options,
    get_test_ids,
    invoke_cli,
    run_tiny_job,
    save_image,
    write_textures,
)

pytestmark = pytest.mark.usefixtures("skip_report")
BENCHMARK_DIRECTORY = Path(__file__).parents[1] / "benchmarks"
SUPPORT_MODULES = {"other_methods", "real_sets", "servers", "timing", "vlfeat"}
TESTED_WITH_NETWORKS = {"class_tokens", "network"}  # by test_device_workers.py
TINY_VOCABULARY = format_set_options({"vocabulary.size": 8, "vocabulary.sample": 1000, "vocabulary.steps": 2})
TINY_GRID = format_set_options({"grid.steps": 8, "grid.radii": 12})
DURATION = r"[\d,.]+ m?s"


def import_benchmark(name):
    with mock.patch.dict(os.environ):  # `timing` sets BLAS variables, which later subprocesses would inherit.
        return importlib.import_module(name)


def parse_table_rows(stdout):
    """Return the cells of each named Markdown row, by its name."""
    rows = (
        [cell.strip() for cell in line.split("|")[1:-1]] for line in re.findall(r"^\| [^|].*", stdout, re.MULTILINE)
    )
    return {name: cells for name, *cells in rows}


def find_numbers(pattern, text):
    """Return the numbers that the groups of `pattern` match in `text`, in order."""
    matches = list(re.finditer(pattern, text))
    assert matches, text
    return [float(group.replace(",", "")) for match in matches for group in match.groups()]


@pytest.fixture
def run_benchmark(capfd):
    """A function that calls a script's `main` in this process, and returns its stdout."""

    def run_script(name, *arguments):
        capfd.readouterr()
        import_benchmark(name).main(list(map(str, arguments)))
        return capfd.readouterr().out

    return run_script


@pytest.fixture
def in_process(monkeypatch):
    """Replace subprocesses and local clusters, whose start-up would dominate the tests, with threads."""
    timing = import_benchmark("timing")
    monkeypatch.setattr(timing, "time_command", lambda *arguments: timing.time_call(invoke_cli, *arguments)[0])
    create_executor = ClusterOptions.create_executor

    def create_in_process_executor(options, *arguments):
        return create_executor(options, *arguments) if options.scheduler else InProcessExecutor()

    monkeypatch.setattr(ClusterOptions, "create_executor", create_in_process_executor)
    monkeypatch.setattr(ClusterOptions, "_start_local_cluster", lambda *_: nullcontext(mock.Mock()))


@pytest.fixture
def threaded_cluster(monkeypatch):
    """Replace local clusters with one worker thread in this process."""
    options = {"n_workers": 1, "threads_per_worker": 1, "processes": False, "set_as_default": False}
    address = f"{servers.LOOPBACK}:0"
    options |= {"protocol": "tcp", "host": servers.LOOPBACK}
    options |= {
        "dashboard_address": address,
        "worker_dashboard_address": address,
        "scheduler_kwargs": {"dashboard": False},
    }
    monkeypatch.setattr(ClusterOptions, "_start_local_cluster", lambda *_: Client(**options))


@pytest.fixture
def shared_s3_server(s3_endpoint, monkeypatch):
    monkeypatch.setattr(servers, "start_s3_server", lambda directory: nullcontext(s3_endpoint))


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Twenty grey JPEGs of 160 x 160 pixels, in two class directories."""
    directory = tmp_path_factory.mktemp("photos")
    for name in CLASSES[:2]:
        for index in range(10):
            save_image(directory / f"{name}/{index}.jpg", crop_texture(name, index, 160))
    return directory


@pytest.fixture(scope="module")
def crop_shards(photos, tmp_path_factory):
    directory = tmp_path_factory.mktemp("crops")
    import_benchmark("crops").main([str(photos), str(directory), "--count", "60"])
    return directory


def test_every_script_has_a_test():
    scripts = {path.stem for path in BENCHMARK_DIRECTORY.glob("*.py")} - SUPPORT_MODULES - TESTED_WITH_NETWORKS
    scripts -= {path.stem.removeprefix("test_") for path in Path(__file__).with_name("benchmarks").glob("test_*.py")}
    untested = {script for script in scripts if not any(name.startswith(f"test_{script}_") for name in globals())}
    assert not untested


def test_few_labels_reports_every_measurement(run_benchmark, tmp_path, rng):
    classes = np.arange(150) % 3
    for index, vector in enumerate(np.eye(3, 16)[classes] + 0.3 * rng.normal(size=(150, 16))):
        (tmp_path / f"in/{classes[index]}").mkdir(parents=True, exist_ok=True)
        np.save(tmp_path / f"in/{classes[index]}/{index}.npy", vector[None])
    part = {"descriptor.kind": "stored", "coder.kind": "none", "pooling": {"order": 1, "operator": "average"}}
    hopool.index(part | {"late.embedding": part}, tmp_path / "in", tmp_path / "run", workers=0, quiet=True)
    arguments = tmp_path / "run", "--draws", 1, "--only", "penalty", "--plot", tmp_path / "plot.png"
    commands = "tune", "self-training", "suggest", "trust"
    pytest.importorskip("cleanlab")
    rows = parse_table_rows("".join(run_benchmark("few_labels", command, *arguments) for command in commands))
    for name in ("shipped", "even pool", "5 a class"):
        assert max(map(float, rows[name][0].split(","))) < 20
    assert float(rows["Flips found"][-1]) > 70
    assert (tmp_path / "plot.png").is_file()


def test_crops_writes_labelled_train_and_test_shards(crop_shards):
    assert (len(list(crop_shards.glob("train/*.tar"))), len(list(crop_shards.glob("test/*.tar")))) == (9, 1)
    with tarfile.open(crop_shards / "test/00009.tar") as tar:
        assert len(tar.getnames()) == 12
        assert Image.open(tar.extractfile("00005.jpg")).size == (64, 64)
        assert tar.extractfile("00005.cls").read().decode() in CLASSES


@pytest.mark.usefixtures("in_process", "shared_s3_server")
def test_commands_times_every_command_and_a_search(run_benchmark, photos, monkeypatch):
    # Overlapping crops of one photograph are near-duplicates, which would leave no test image.
    options = [*TINY_VOCABULARY, "--set", "split.group_near_duplicates=false"]
    sizes = ["--counts", 20, "--search-crops", 20, "--search-rows", 1500, "--projection", 8]
    monkeypatch.setattr(import_benchmark("crops"), "ProcessPoolExecutor", ThreadPoolExecutor)
    stdout = run_benchmark("commands", photos, *sizes, *options)
    rows = parse_table_rows(stdout)
    assert len(rows) == 15
    assert all(re.fullmatch(DURATION, cell) for (cell,) in rows.values())
    assert "search of 1,500 rows of 8 bytes" in stdout


@pytest.mark.usefixtures("in_process", "shared_s3_server")
def test_interfaces_times_the_estimator_the_command_and_the_cluster(run_benchmark, photos):
    selection = ["--methods", "`vlad`", "--classifiers", "`iterative`", "--width", 64, "--signatures", 20]
    rows = parse_table_rows(run_benchmark("interfaces", photos / "grass", *selection, *TINY_VOCABULARY, *TINY_GRID))
    assert [len(cell.split(", ")) for cell in rows["`vlad`"]] == [3, 3, 3]
    assert min(find_numbers(r"([\d.]+)", rows["`vlad`"][1])) > 0
    assert [bool(re.fullmatch(DURATION, cell)) for cell in rows["`iterative`"]] == [False, True, True]


def test_width_compares_methods_with_their_bounds(run_benchmark, photos):
    sizes = ["--widths", 64, "--vocabulary-sizes", 16, "--class-counts", 2, "--signatures", 20]
    methods = ["--methods", "`fisher`", "Second order, eigenvalue power, 200 atoms"]
    rows = parse_table_rows(run_benchmark("width", photos / "grass", *sizes, *methods, *TINY_VOCABULARY, *TINY_GRID))
    assert len(rows) == 2 + 1 + 10 + 5
    ratios = [find_numbers(rf"{DURATION} \(([\d.]+)x\)", cells[0])[0] for cells in rows.values()]
    assert np.median(ratios) > 1


def test_width_measures_signatures_of_one_part():
    width = import_benchmark("width")
    for settings in width.METHODS.values():
        job = hopool.load_job("dense", width.list_method_settings(settings, []))
        assert list(job.parts) == ["main"]
        assert not any(is_enabled for _, is_enabled in job.adapt)


@pytest.mark.usefixtures("vlfeat")
def test_peers_agree_with_hopool(run_benchmark, photos):
    pytest.importorskip("spams", reason="requires the peers dependency group")
    stdout = run_benchmark("peers", photos / "grass", "--image-size", 160, 160, "--scale", 0.025)
    agreements = [cells[-1] for cells in parse_table_rows(stdout).values() if len(cells) == 4]
    assert len(agreements) == 9
    cosines = find_numbers(r"cosine (?:with VLFeat )?([\d.]+)", "\n".join(agreements))
    assert len(cosines) == 5
    assert min(cosines) > 0.99
    assert find_numbers(r"every cost within (\S+)", stdout)[0] < 1e-3
    assert "Kernel `intersection`" in stdout


@pytest.mark.usefixtures("threaded_cluster")
def test_kernel_share_is_a_fraction_of_the_wall_time(run_benchmark, textures, monkeypatch):
    for path in import_benchmark("kernel_share").KERNELS:
        monkeypatch.setattr(path, pkgutil.resolve_name(path))  # This removes the script's timers afterwards.
    stdout = run_benchmark("kernel_share", textures, "--only", "share", *format_set_options(TINY_JOB))
    assert "mean class accuracy 100.0%" in stdout
    assert 0 < find_numbers(r"on 1 workers, which spend ([\d.]+)%", stdout)[0] < 100


@pytest.mark.usefixtures("in_process", "shared_s3_server")
def test_overheads_measures_workers_latency_tasks_and_listing(run_benchmark, trained_run_copy, tmp_path, monkeypatch):
    monkeypatch.setattr(import_benchmark("overheads"), "ADDED_LATENCY_SECONDS", 0.001)
    source = write_textures(tmp_path / "in", 3, CLASSES[:2])
    options = ["--tasks", 20, "--files", 200, *format_set_options(TINY_JOB)]
    stdout = run_benchmark("overheads", trained_run_copy, source, *options)
    assert min(find_numbers(r"([\d.]+) ms per image", stdout)) > 0
    assert find_numbers(r"S3, (\d+) ms added", stdout) == [0, 1]
    assert find_numbers(r"task of (\d+) rows", stdout) == [19, 1024]
    assert "hopool predict: " in stdout
    assert find_numbers(r"listing (?:and joining )?(\d+)", stdout) == [200, 200, 200]


@pytest.mark.usefixtures("threaded_cluster")
def test_solvers_reach_the_accuracy_of_the_exact_solution(run_benchmark, crop_shards):
    pytest.importorskip("dask_ml", reason="requires the peers dependency group")
    settings = {"classifier.solver": "iterative", "split.group_near_duplicates": False}
    stdout = run_benchmark("solvers", crop_shards, "--max-passes", 1, *TINY_VOCABULARY, *format_set_options(settings))
    assert re.findall(r"^[\w-]+", stdout, re.MULTILINE) == ["scikit-learn"] * 2 + ["hopool"] + ["dask-ml"] * 2
    assert find_numbers(r"(?:Cholesky|hopool).*accuracy ([\d.]+)", stdout) == [1, 1]


@pytest.fixture(scope="module")
def network_settings(tmp_path_factory):
    transformers = pytest.importorskip("transformers", reason="requires the pretrained extra")
    transformers.set_seed(0)
    directory = tmp_path_factory.mktemp("network")
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    transformers.ViTModel(transformers.ViTConfig(image_size=64, patch_size=8, **sizes)).save_pretrained(directory)
    transformers.ViTImageProcessor(size=64).save_pretrained(directory)
    return {"network.name": directory, "network.sides": 64, "network.precision": "float32"}


@pytest.fixture
def texture_set(textures, tmp_path):
    """The directory `textures`, under the name of a set that `real_sets` knows."""
    (tmp_path / "textures").symlink_to(textures)
    return tmp_path / "textures"


def test_samples_are_disjoint_and_follow_the_split_of_a_run(texture_set, trained_run):
    training, test = import_benchmark("real_sets").draw_samples(texture_set)
    assert np.bincount(training.labels).tolist() == [9, 9, 9]
    assert {str(file.relative_to(texture_set)) for file in test.files} == get_test_ids(trained_run)
    assert set(training.files).isdisjoint(test.files)


@pytest.mark.usefixtures("vlfeat")
def test_presets_scores_and_times_each_method(run_benchmark, texture_set, network_settings):
    methods = ["VLFeat", "default", "probe", "pretrained"]
    settings = format_set_options({"adapt.companions": False, "adapt.layout": False} | network_settings)
    options = ["--methods", *methods, "--gaussians", 4, "--draws", 1, *TINY_VOCABULARY, *TINY_GRID, *settings]
    rows = parse_table_rows(run_benchmark("presets", texture_set, *options))
    assert list(rows) == methods
    assert rows["VLFeat"][1] == "2.6 KB"  # 4 Gaussians, with 2 x 82 float32 values each
    for duration, _, accuracies in rows.values():
        assert re.fullmatch(DURATION, duration)
        assert min(find_numbers(r"([\d.]+)", accuracies)) > 50  # Chance is 33%.


def test_tuning_encodes_each_part_once(run_benchmark, texture_set, tmp_path):
    (tmp_path / "candidates.toml").write_text("""
        one = { base = "dense", adapt = "", vocabulary = { size = 8, sample = 1000, steps = 2 } }
        two = { base = "one", late.raw = { coder.kind = "none", descriptor.pca = 4, weight = 0.5 } }
    """)
    options = ["--file", tmp_path / "candidates.toml", "--cache", tmp_path / "cache", "--draws", 1]
    rows = parse_table_rows(run_benchmark("tuning", texture_set, *options, "--candidates", "one", "two"))
    assert [cells[-1] for cells in rows.values()] == ["1,060", "1,081"]
    assert min(find_numbers(r"([\d.]+)", rows["two"][0])) > 50  # Chance is 33%.
    assert len(list(tmp_path.glob("cache/textures/kernel-*.npy"))) == 2


def test_every_tuning_candidate_is_a_valid_job():
    candidates = import_benchmark("tuning").read_candidates(BENCHMARK_DIRECTORY / "candidates.toml")
    assert len({job.model_dump_json() for job in candidates.values()}) == len(candidates) > len(list_presets())


def test_linear_probe_reports_both_error_rates(run_benchmark, textures, network_settings, monkeypatch):
    monkeypatch.setattr(import_benchmark("linear_probe"), "FEW_SHOT_DRAWS", 1)
    stdout = run_benchmark("linear_probe", textures, *format_set_options(network_settings))
    assert "27 training and 9 test images" in stdout
    errors = find_numbers(r"error ([\d.]+)% for the probe, ([\d.]+)% pooled", stdout)
    assert len(errors) == 4
    assert max(errors[:2]) < 50  # Chance is 67%.


@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")
def test_watch_reports_the_peak_memory(run_benchmark):
    stdout = run_benchmark("watch", sys.executable, "-c", "import time; data = b'x' * 50_000_000; time.sleep(0.8)")
    assert 50 < find_numbers(r"driver (\d+)", stdout)[0] < 100


@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")
@pytest.mark.usefixtures("shared_s3_server")
def test_scale_reports_time_memory_and_task_counts(run_benchmark, crop_shards):
    settings = {"classifier.solver": "iterative", "classifier.passes": 1, "split.group_near_duplicates": False}
    stdout = run_benchmark("scale", crop_shards, "--workers", 1, *TINY_VOCABULARY, *format_set_options(settings))
    assert re.search(r"^60 images in .* [1-9] streaming passes", stdout, re.MULTILINE)
    assert min(find_numbers(r"driver (\d+), scheduler (\d+), workers \[(\d+)\]", stdout)) > 30
    max_count, total_count = find_numbers(r"at most (\d+) of ([\d,]+) tasks", stdout)
    assert max_count < total_count


def test_namespaces_matches_a_local_run_after_a_worker_is_killed(run_benchmark, tmp_path):
    if sys.platform != "linux" or subprocess.run(["unshare", "--net", "ip", "link"], capture_output=True).returncode:
        pytest.skip("requires iproute2 and permission to create network namespaces")
    if not servers.find_weed_executable():
        pytest.skip("requires SeaweedFS; set HOPOOL_WEED to the path of its executable")
    source = write_textures(tmp_path / "in", 20)
    settings = {"limits.shard_rows": 1}
    run_tiny_job(source, tmp_path / "local", settings)
    stdout = run_benchmark("namespaces", source, tmp_path / "local", *format_set_options(TINY_JOB | settings))
    assert 6 < find_numbers(r"killed a worker at (\d+) of 60 shards", stdout)[0] < 60
    assert "equal predictions: True" in stdout


def test_sources_reports_each_format(run_benchmark):
    sizes = ["--images", 16, "--side", 64, "--shard-images", 8, "--workers", 0]
    settings = format_set_options(TINY_JOB | {"adapt.colour": False, "split.group_near_duplicates": False})
    stdout = run_benchmark("sources", *sizes, "--formats", "parquet", "--commands", *settings)
    source_name, *measurements = parse_table_rows(stdout)["run"]
    assert source_name == "parquet"
    assert min(find_numbers(r"([\d.]+)", " ".join(measurements))) > 0


def test_leaks_finds_the_planted_duplicates(run_benchmark, tmp_path):
    rows = parse_table_rows(run_benchmark("leaks", "growth", tmp_path, "--counts", 200, "--workers", 0))
    assert min(map(float, rows["200"][-2:])) >= 0.9
