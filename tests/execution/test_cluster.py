"""Local and remote clusters: connection, checks, submission and shutdown."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import fsspec
import numpy as np
import psutil
import pytest
from threadpoolctl import threadpool_info

import hopool
import servers
from hopool import RequestError, RunError
from hopool.execution.cluster import ClusterOptions
from samples import (
    TINY_JOB,
    assert_same_result,
    format_set_options,
    invoke_cli,
    read_stored_signatures,
    run_cli,
    run_tiny_job,
    start_cli,
)

pytestmark = pytest.mark.usefixtures("skip_report")


def test_submitted_job_outlives_its_client_and_can_be_cancelled(
    threaded_client, s3_proxy, textures, s3_output, trained_run, tmp_path, monkeypatch
):
    monkeypatch.setattr("hopool.cli.WATCH_INTERVAL_SECONDS", 0.2)
    labels_file = tmp_path / "client only.csv"
    labels = "file,label\n" + "".join(f"{name}{i:02},{name}\n" for name in trained_run.classes for i in range(12))
    labels_file.write_text(labels)
    shard_requested = threading.Event()
    shards_released = threading.Event()

    def block_shard_requests(method, path):
        if "/signature/c/" in path:
            shard_requested.set()
            shards_released.wait(60)

    s3_proxy.rule = block_shard_requests
    storage = {"storage.endpoint": s3_proxy.endpoint}
    storage_options = format_set_options(storage)
    job_options = format_set_options(TINY_JOB | storage | {"data.labels": labels_file})
    submit_arguments = "submit", "--data", textures, "--out", s3_output, *job_options
    submit_arguments += "--scheduler", threaded_client.scheduler.address
    invoke_cli(*submit_arguments)
    labels_file.unlink()
    assert shard_requested.wait(90)
    servers.wait_until(lambda: hopool.status(s3_output, storage)["stage"] == "encode")
    status = json.loads(invoke_cli("status", s3_output, "--json", *storage_options))
    assert (status["state"], status["total"]) == ("running", 36)

    assert "asked" in invoke_cli("cancel", s3_output, *storage_options)
    stdout = invoke_cli("status", s3_output, "--watch", *storage_options, exit_code=1)
    assert stdout.splitlines()[-1] == "cancelled: the run was cancelled"

    shards_released.set()
    labels_file.write_text(labels)
    invoke_cli(*submit_arguments)
    stdout = invoke_cli("status", s3_output, "--watch", *storage_options)
    assert stdout.splitlines()[-1].startswith("done: mean class accuracy")
    assert_same_result(hopool.load(s3_output, storage), trained_run)
    assert not hopool.cancel(s3_output, storage)


def test_detached_predict_from_s3_to_s3_survives_its_client_and_a_killed_worker(
    cluster, s3_endpoint, s3_proxy, s3_textures, s3_output, trained_run, textures, tmp_path
):
    run_url = servers.upload_directory(s3_endpoint, trained_run.folder.path, f"{s3_output[5:]}/run")
    shard_requested, shards_released = threading.Event(), threading.Event()

    def block_third_shard(method, path):
        if method == "PUT" and path.endswith("/signature/c/2/0"):
            shard_requested.set()
            shards_released.wait(60)

    s3_proxy.rule = block_third_shard
    storage, output_url = {"storage.endpoint": s3_endpoint}, f"{s3_output}/scores.csv"
    options = "--out", output_url, f"--set=storage.endpoint={s3_proxy.endpoint}", *cluster.cli_arguments, "--detach"
    process = run_cli("predict", run_url, s3_textures, *options)
    assert (process.returncode, f"hopool status {run_url} --watch" in process.stderr) == (0, True)
    assert shard_requested.wait(120)
    servers.wait_until(lambda: hopool.status(run_url, storage)["stage"] == "score")
    assert "running: predict, score: " in invoke_cli("status", run_url, *format_set_options(storage))
    cluster.kill_worker()
    shards_released.set()
    while (status := hopool.status(run_url, storage))["state"] == "running":
        time.sleep(0.5)
    assert (status["state"], status["attempt"], status["result"]["n_images"]) == ("done", 2, 36)
    hopool.predict(trained_run.location.path, textures, tmp_path / "expected.csv", workers=0, quiet=True)
    assert servers.open_s3_filesystem(s3_endpoint).cat_file(output_url) == (tmp_path / "expected.csv").read_bytes()


def test_tls_scheduler_requires_matching_certificates(cluster, textures, tmp_path, monkeypatch):
    monkeypatch.setenv("DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT", "1s")
    with pytest.raises(RequestError, match="needs --tls-ca"):
        run_tiny_job(textures, tmp_path / "run", scheduler=cluster.address)
    with pytest.raises(RunError, match="cannot reach the scheduler"):
        run_tiny_job(textures, tmp_path / "run", scheduler=cluster.address, **servers.write_certificates(tmp_path))


def test_workers_are_checked_for_storage_memory_and_version(cluster, textures, tmp_path, monkeypatch):
    for path in textures.glob("*/*"):
        fsspec.filesystem("memory").pipe_file(f"/client/{path.relative_to(textures)}", path.read_bytes())
    with pytest.raises(RequestError, match="cannot see memory://"):
        run_tiny_job("memory://client", tmp_path, client=cluster.client)
    with pytest.raises(RequestError, match="this job needs"):
        run_tiny_job(textures, tmp_path, ["vocabulary.size=5000", "limits.shard_rows=4096"], client=cluster.client)
    monkeypatch.setattr("hopool.execution.checks.__version__", "0.0.0")
    with pytest.raises(RequestError, match=r"hopool 0\.0\.0: install the same"):
        run_tiny_job(textures, tmp_path, client=cluster.client)
    assert not (tmp_path / "signatures").exists()


def test_command_waits_for_a_worker_and_limits_its_blas_threads(textures, trained_run, tmp_path, caplog):
    with servers.start_threaded_cluster(0) as client, servers.DaskProcesses(tmp_path / "dask") as processes:
        caplog.set_level("INFO", "hopool")  # Starting a cluster raises the level of the handler.
        processes.address = client.scheduler.address
        encoding = ThreadPoolExecutor(1).submit(
            hopool.encode, trained_run, textures, tmp_path / "a.zarr", client=client, quiet=True
        )
        servers.wait_until(lambda: "waiting for a worker" in caplog.text)
        processes.add_worker("--nthreads", 3, "--no-nanny", env=os.environ | {"OPENBLAS_NUM_THREADS": "2"})
        assert encoding.result(120)["n_encoded"] == 36
        (thread_pools,) = client.run(threadpool_info).values()
        (worker,) = client.cluster.scheduler.workers.values()
        servers.wait_until(lambda: worker.metrics.get("images_per_second"))
    assert {pool["num_threads"] for pool in thread_pools} == {1}
    expected = trained_run.encode(textures / "moon/moon03.png")[0]
    np.testing.assert_allclose(read_stored_signatures(tmp_path / "a.zarr")["moon/moon03.png"], expected, atol=1e-4)


def test_local_cluster_listens_only_on_loopback_and_restores_the_environment():
    environment = dict(os.environ)
    process = psutil.Process()
    earlier_children = set(process.children(recursive=True))
    with ClusterOptions(workers=1).connect_client():
        processes = [process, *set(process.children(recursive=True)) - earlier_children]
        connections = [connection for member in processes for connection in member.net_connections()]
    addresses = [connection.laddr.ip for connection in connections if connection.status == "LISTEN"]
    assert len(addresses) >= 4
    assert set(addresses) == {"127.0.0.1"}
    assert dict(os.environ) == environment


def test_script_with_a_local_cluster_needs_no_main_guard(trained_run, textures, tmp_path):
    script = tmp_path / "script.py"
    arguments = f"{str(trained_run.location)!r}, {str(textures)!r}, 'store.zarr', workers=1, quiet=True"
    script.write_text(f"import hopool\nprint(hopool.encode({arguments})['n_encoded'])")
    process = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert (process.stdout, process.stderr) == ("36\n", "")


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda value: value.name)
def test_signalled_local_run_leaves_no_process_and_resumes(textures, trained_run, tmp_path, signal_number):
    arguments = ["run", "--data", textures, "--out", tmp_path, "--workers", "1", *format_set_options(TINY_JOB)]
    with start_cli(*arguments, start_new_session=True) as process:
        assert any("fingerprint files" in line for line in process.stderr)
        children = psutil.Process(process.pid).children(recursive=True)
        # A terminal sends SIGINT to the whole process group.
        (os.killpg if signal_number == signal.SIGINT else os.kill)(process.pid, signal_number)
        stderr = process.communicate(timeout=60)[1]
    assert children
    servers.wait_until(lambda: all(child.status() == "zombie" for child in psutil.wait_procs(children, 0.1)[1]), 30)
    if signal_number != signal.SIGKILL:
        assert process.returncode == 1, stderr
        assert "Traceback" not in stderr
    assert_same_result(run_tiny_job(textures, tmp_path), trained_run)
