"""The estimates of `hopool plan`, compared with measurements of the run."""

import json
import sys
import tarfile
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from threadpoolctl import threadpool_limits

import hopool
from samples import TINY_JOB, format_set_options, invoke_cli
from watch import measure_command


def test_plan_predicts_the_signature_length_and_disk_usage(trained_run, textures):
    plan = json.loads(invoke_cli("plan", "--data", textures, "--json", *format_set_options(TINY_JOB)))
    stored_bytes = sum(path.stat().st_size for path in Path(trained_run.store.path).glob("signature/c/*/*"))
    assert (plan["signature_length"], plan["n_train"]) == (trained_run.job.n_features, 27)
    assert plan["disk_bytes"] == pytest.approx(stored_bytes, rel=0.25)


def test_plan_predicts_the_encoding_time(trained_run, textures, tmp_path, monkeypatch):
    # CPU time does not depend on the machine's load.
    monkeypatch.setattr("hopool.commands.plan.time", SimpleNamespace(perf_counter=time.thread_time))
    files = [path.read_bytes() for path in sorted(textures.glob("*/*"))]
    with threadpool_limits(1):
        trained_run.encode(files[:1])
        start_time = time.process_time()
        trained_run.encode(files)
        seconds_per_image = (time.process_time() - start_time) / len(files)
    plan = hopool.plan(TINY_JOB, textures)
    assert 1 / 3 < plan["seconds_per_image"] / seconds_per_image < 3
    # At this size, the total is dominated by a fixed allowance of a few seconds for learning.
    assert len(files) * plan["seconds_per_image"] < 3600 * plan["core_hours"] < 10


@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")
def test_plan_bounds_the_peak_memory_of_driver_and_worker(textures, tmp_path):
    plan = hopool.plan(TINY_JOB, textures)
    arguments = ["run", "--data", textures, "--out", tmp_path, "--workers", "1", *format_set_options(TINY_JOB)]
    usage = measure_command([sys.executable, "-m", "hopool", *arguments])
    assert 1 <= plan["worker_bytes"] / max(usage.other_peak_bytes.values()) < 4
    # The driver's process also holds a local cluster's scheduler and dashboard, which the estimate excludes.
    assert 0.5 < plan["driver_bytes"] / usage.peak_bytes < 2


def test_plan_reads_one_archive_per_class(textures, tmp_path):
    for directory in textures.iterdir():
        with tarfile.open(tmp_path / f"{directory.name}.tar", "w") as archive:
            for path in directory.iterdir():
                archive.add(path, path.name)
    assert hopool.plan(TINY_JOB, tmp_path)["n_labelled"] == 36


def test_plan_of_a_source_without_labels_is_that_of_an_index(textures):
    plan = hopool.plan(TINY_JOB, textures / "brick")
    assert (plan["n_images"], plan["n_labelled"], plan["n_train"]) == (12, 0, 0)
    assert 0 < plan["disk_bytes"] < 12 * 4.5 * plan["signature_length"]
