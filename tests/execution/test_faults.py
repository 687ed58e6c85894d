"""Fault injection. A proxy triggers each fault when a stage makes its characteristic storage request.

Each kind of fault is injected into the stages whose handling of it differs, and every stage gets at least two kinds.
"""

import re
import signal
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from itertools import takewhile

import pytest
from PIL import Image

import hopool
import servers
from hopool.execution.dask_executor import DaskExecutor
from hopool.store import locks
from samples import TINY_JOB, assert_same_result, format_set_options, read_csv, run_tiny_job, start_cli, write_textures

TRIGGER_REQUESTS = {
    "scan": ("GET", r"/textures/moon/moon00"),
    "learn": ("GET", r"/descriptors-.*/0\.npz"),
    "encode": ("PUT", r"/signature/c/3/0"),
    "train": ("GET", r"/signature/c/2/0"),
    "stream": ("PUT", r"/direction-0-2\.npz"),
    "results": ("PUT", r"/predictions\.csv"),
}
SHARD_COUNT = 5
SHARD_ROWS = 8
INTERNAL_ERROR = 500, "InternalError"
SLOW_DOWN = 503, "SlowDown"
EXPIRED_TOKEN = 400, "ExpiredToken"
STORAGE_FULL = 507, "StorageFull"
CORRUPTIONS = {"emptied": lambda content: b"", "modified": lambda content: content[:99] + b"?" + content[100:]}
pytestmark = pytest.mark.usefixtures("skip_report")


class FaultInjector:
    """Runs the tiny job with its output on S3 through `proxy`, and with a fault in `stage`."""

    def __init__(self, stage, proxy, source, output, client, expected_run):
        self.stage = stage
        self.proxy = proxy
        self.source = source
        self.output = output
        self.client = client
        self.expected_run = expected_run
        self.settings = {"storage.endpoint": proxy.endpoint, "classifier.solver": expected_run.job.classifier.solver}
        self.triggered = threading.Event()
        self.lock = threading.Lock()

    def set_fault(self, action=lambda: None, get_error=lambda method: None):
        """Call `action` once, at the stage's trigger request. From then on, `get_error` may reject any request."""
        trigger_method, trigger_pattern = TRIGGER_REQUESTS[self.stage]

        def handle_request(method, path):
            with self.lock:  # Other requests wait until `action` returns.
                if not self.triggered.is_set() and method == trigger_method and re.search(trigger_pattern, path):
                    self.triggered.set()
                    action()
                return get_error(method) if self.triggered.is_set() else None

        self.proxy.rule = handle_request

    def run_job(self, **cluster_options):
        options = cluster_options or {"client": self.client}
        return run_tiny_job(self.source, self.output, self.settings, **options)

    def start_client(self):
        options = *format_set_options(TINY_JOB | self.settings), "--scheduler", self.client.scheduler.address
        return start_cli("run", "--data", self.source, "--out", self.output, *options)

    def list_written_paths(self):
        return [path for method, path in list(self.proxy.requests) if method == "PUT"]

    def assert_run_resumes(self):
        """Repeating the command gives the fault-free result, and repeats no completed shard or solver pass."""
        assert self.triggered.is_set()
        self.proxy.rule = None
        record_count = len({path for path in self.list_written_paths() if "/records/shards/" in path})
        run = self.run_job(workers=0)
        assert_same_result(run, self.expected_run)
        assert run.metrics["n_failed"] == 0
        max_encoded = 0 if record_count == SHARD_COUNT else 36 - SHARD_ROWS * max(record_count - 1, 0)
        assert run.metrics["n_encoded"] <= max_encoded
        write_counts = Counter(self.list_written_paths())
        for path, count in write_counts.items():
            assert count == 1 or not path.endswith(("/direction-0-0.npz", "/totals-0.npz")), path


@pytest.fixture(scope="session")
def iterative_run(textures, tmp_path_factory):
    return run_tiny_job(textures, tmp_path_factory.mktemp("iterative"), {"classifier.solver": "iterative"})


@pytest.fixture
def injector(stage, s3_proxy, s3_textures, textures, s3_output, threaded_client, request):
    expected_run = request.getfixturevalue("iterative_run" if stage == "stream" else "trained_run")
    source = s3_textures if stage == "scan" else textures  # Half of a run's requests are for the source.
    return FaultInjector(stage, s3_proxy, source, s3_output, threaded_client, expected_run)


@pytest.mark.parametrize("stage", ["stream"])
def test_run_survives_a_killed_worker_in_each_stage(injector, cluster):
    triggers = [TRIGGER_REQUESTS[stage] for stage in ("learn", "encode", "stream")]

    def kill_worker_at_triggers(method, path):
        with injector.lock:
            if triggers and method == triggers[0][0] and re.search(triggers[0][1], path):
                cluster.kill_worker()
                triggers.pop(0)
                if not triggers:
                    injector.triggered.set()

    injector.proxy.rule = kill_worker_at_triggers
    injector.run_job(client=cluster.client)
    injector.assert_run_resumes()


@pytest.mark.parametrize(
    ("stage", "signal_name"),
    [("learn", "SIGINT"), ("encode", "SIGKILL"), ("stream", "SIGKILL"), ("results", "SIGINT")],
)
def test_run_resumes_after_its_client_is_signalled(injector, signal_name):
    signal_number = signal.Signals[signal_name]
    with injector.start_client() as process:
        injector.set_fault(lambda: process.send_signal(signal_number))
        stderr = process.communicate(timeout=120)[1]
    assert process.returncode == (1 if signal_number == signal.SIGINT else -signal_number)
    assert "Traceback" not in stderr
    assert ("run the same command again" in stderr) == (signal_number == signal.SIGINT)
    injector.assert_run_resumes()


@pytest.mark.parametrize("stage", ["encode", "results"])
def test_run_resumes_after_its_scheduler_is_killed(injector, stage, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("hopool.execution.cluster.CLOSE_TIMEOUT_SECONDS", 0.2)
    with servers.DaskProcesses(tmp_path).start_scheduler() as processes:
        processes.add_threaded_worker()
        injector.set_fault(processes.scheduler.kill)
        # Writing the results needs no worker.
        with nullcontext() if stage == "results" else pytest.raises(hopool.RunError, match="scheduler was lost"):
            injector.run_job(**processes.client_options)
    assert not [record for record in caplog.records if record.name == "distributed.client"]
    injector.assert_run_resumes()


@pytest.mark.parametrize(
    ("stage", "error"), [("scan", INTERNAL_ERROR), ("encode", SLOW_DOWN), ("train", INTERNAL_ERROR)], ids=str
)
def test_transient_storage_errors_are_retried(injector, error):
    errors = iter([error] * 3)
    injector.set_fault(get_error=lambda method: next(errors, None))
    injector.run_job()
    assert next(errors, None) is None
    injector.assert_run_resumes()


@pytest.mark.parametrize(
    ("stage", "error"),
    [("scan", EXPIRED_TOKEN), ("encode", STORAGE_FULL), ("train", EXPIRED_TOKEN), ("results", STORAGE_FULL)],
    ids=str,
)
def test_persistent_storage_errors_fail_the_run_and_no_image(injector, error):
    injector.set_fault(get_error=lambda method: error if error == EXPIRED_TOKEN or method == "PUT" else None)
    with pytest.raises(hopool.RunError, match=r"cannot (read|write|list) s3://"):
        injector.run_job()
    injector.assert_run_resumes()


@pytest.mark.parametrize("stage", ["scan", "results"])
def test_second_run_in_a_locked_directory_is_refused(injector, s3_endpoint):
    messages = []

    def start_second_run():
        try:
            run_tiny_job(injector.source, injector.output, {"storage.endpoint": s3_endpoint})
        except hopool.RunError as error:
            messages.append(str(error))

    injector.lock = nullcontext()  # The first run's heartbeats must pass while its trigger request is blocked.
    injector.set_fault(start_second_run)
    injector.run_job()
    assert "another command is running" in messages[0]
    injector.assert_run_resumes()


@pytest.mark.parametrize(("stage", "corruption"), [("train", "deleted"), ("train", "emptied"), ("stream", "modified")])
def test_shard_corrupted_during_the_run_is_rewritten(injector, s3_endpoint, corruption):
    def corrupt_shard():
        filesystem = servers.open_s3_filesystem(s3_endpoint)
        key = next(key for key in filesystem.find(injector.output) if key.endswith("signature/c/2/0"))
        if corruption == "deleted":
            filesystem.rm_file(key)
        else:
            filesystem.pipe_file(key, CORRUPTIONS[corruption](filesystem.cat_file(key)))

    injector.set_fault(corrupt_shard)
    injector.run_job()
    write_counts = Counter(path.split("/")[-2] for path in injector.list_written_paths() if "/signature/c/" in path)
    assert write_counts == {"0": 1, "1": 1, "2": 2, "3": 1, "4": 1}
    injector.assert_run_resumes()


def test_exactly_one_of_two_simultaneous_runs_gets_the_lock(textures, trained_run, tmp_path, monkeypatch):
    barrier = threading.Barrier(2, timeout=60)
    synchronized_threads = set()
    read_locks = locks.read_locks

    def read_locks_after_both_are_written(directory):
        if threading.get_ident() not in synchronized_threads:
            synchronized_threads.add(threading.get_ident())
            barrier.wait()
        return read_locks(directory)

    monkeypatch.setattr(locks, "read_locks", read_locks_after_both_are_written)
    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(run_tiny_job, textures, tmp_path) for _ in range(2)]
    monkeypatch.undo()
    assert len(synchronized_threads) == 2
    (error,) = (future.exception() for future in futures if future.exception())
    assert isinstance(error, hopool.RunError)
    assert "another command is running" in str(error)
    assert_same_result(hopool.load(tmp_path), trained_run)


def test_run_resumes_after_a_full_disk_in_each_directory(textures, trained_run, tmp_path):
    def mount_tmpfs(options):
        command = ["mount", "-t", "tmpfs", "-o", options, "none", tmp_path]
        return subprocess.run(command, capture_output=True).returncode == 0

    if sys.platform != "linux" or not mount_tmpfs("size=4k"):
        pytest.skip("requires permission to mount a tmpfs")
    try:
        failed_directories = set()
        for kilobytes in range(64, 4000, 48):
            mount_tmpfs(f"remount,size={kilobytes}k")
            try:
                run = run_tiny_job(textures, tmp_path)
                break
            except hopool.RunError as error:
                failed_directories.add(re.search(rf"{tmp_path}/(\w+).*No space left", str(error))[1])
        assert {"cache", "signatures", "models"} <= failed_directories
        assert run.metrics["n_failed"] == 0
        assert not list(tmp_path.rglob("*.partial"))
        assert_same_result(run, trained_run)
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


@pytest.mark.parametrize("detach", [False, True])
def test_image_that_crashes_its_worker_is_isolated(cluster, trained_run, tmp_path, detach):
    def set_allowed_failures(count, dask_scheduler):
        dask_scheduler.allowed_failures = count

    source, store = write_textures(tmp_path / "photos", count=1), tmp_path / "store.zarr"
    (source / "moon/poison.png").write_bytes(b"poison")
    # A detached driver dies with the image's worker, so the scheduler must restart it.
    cluster.client.run_on_scheduler(set_allowed_failures, 3 if detach else 0)
    try:
        hopool.encode(trained_run, source, store, client=cluster.client, detach=detach, quiet=True)
        counts = servers.wait_until(lambda: hopool.status(store).get("result"), 200)
    finally:
        cluster.client.run_on_scheduler(set_allowed_failures, 3)
    assert (counts["n_failed"], counts["n_images"]) == (1, 4)
    (problem,) = read_csv(store / "records/problems.csv")
    assert problem["id"] == "moon/poison.png"
    assert "kills the process" in problem["reason"]


def test_every_stage_of_a_run_isolates_a_crashing_image(textures_copy, threaded_client, tmp_path, monkeypatch):
    """The subprocess is simulated. Outside it, decoding the image fails the test."""

    def run_until_crash(function, images):
        results = [
            result for image in takewhile(lambda image: image[0] != b"poison", images) for result in function([image])
        ]
        return results, -signal.SIGABRT

    def open_image(file, *arguments, open_original=Image.open, **options):
        if getattr(file, "getvalue", bytes)() == b"poison":
            unprotected_reads.append(file)
        return open_original(file, *arguments, **options)

    unprotected_reads = []
    monkeypatch.setattr(Image, "open", open_image)
    monkeypatch.setattr("hopool.stages.images._run_subprocess", run_until_crash)
    monkeypatch.setattr(DaskExecutor, "isolate_images", property(lambda _: True, lambda *_: None), raising=False)
    (textures_copy / "moon/poison.png").write_bytes(b"poison")
    metrics = run_tiny_job(textures_copy, tmp_path / "run", client=threaded_client).metrics
    assert (metrics["n_failed"], metrics["n_train"] + metrics["n_test"], unprotected_reads) == (1, 36, [])
    (problem,) = read_csv(tmp_path / "run/problems.csv")
    assert (problem["id"], "kills the process" in problem["reason"]) == ("moon/poison.png", True)
