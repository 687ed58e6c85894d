"""Detached commands, on a cluster of threads in this process."""

import json
import threading
import time

import pytest

import hopool
from hopool.files import Location
from samples import TINY_JOB, invoke_cli, read_csv, write_textures
from servers import start_threaded_cluster, wait_until


@pytest.fixture(scope="module")
def client():
    with start_threaded_cluster(1) as client:
        yield client


@pytest.fixture(autouse=True)
def _shorten_intervals(monkeypatch, skip_report):
    monkeypatch.setattr("hopool.store.locks.HEARTBEAT_SECONDS", 0.05)
    monkeypatch.setattr("hopool.cli.WATCH_INTERVAL_SECONDS", 0.05)


@pytest.mark.parametrize(
    ("command_line", "followed", "expected"),
    [
        ("predict run photos/moon --out a.csv", "run", "done: predict\n12 images: 12 new or changed"),
        ("predict run/models/MODEL photos/moon --out a.csv", "a.csv", "done: predict\n12 images: 12 new or changed"),
        ("encode run photos/moon --out a.zarr", "a.zarr", "done: encode\n12 images: 12 new or changed"),
        ("evaluate run new", "run", "done: evaluate\nmean class accuracy 100.0%"),
        ("search run photos/moon/moon03.png --count 1", "run", "done: search\n1.0000  moon/moon03.png"),
        ("inspect photos --out a.html", "a.html", "done: inspect\n36 images"),
        ("sweep run/job.json --data photos --out run --grid classifier.kind=kda,ridge", "run", "done: mean class"),
    ],
    ids=lambda value: value.split()[0],
)
def test_status_has_the_result_of_a_detached_command(
    client, trained_run, trained_run_copy, textures_copy, tmp_path, monkeypatch, command_line, followed, expected
):
    monkeypatch.chdir(tmp_path)
    write_textures(tmp_path / "new", count=2, first=12)
    arguments = command_line.replace("MODEL", trained_run.location.name).split()
    if arguments[0] == "sweep":
        arguments[1:2] = [f"--set={key}={value}" for key, value in TINY_JOB.items()]
    assert invoke_cli(*arguments, "--scheduler", client.scheduler.address, "--detach") == ""
    assert expected in invoke_cli("status", followed, "--watch")
    wait_until(lambda: not list(tmp_path.glob("*.partial")))
    if arguments[0] == "predict":
        assert [row["prediction"] for row in read_csv(tmp_path / "a.csv")] == ["moon"] * 12


def test_queued_command_is_cancelled_at_once_and_never_writes(client, trained_run_copy, textures, tmp_path):
    released = threading.Event()
    client.cluster.workers[0].executor.submit(released.wait, 60)  # Occupies the worker's only thread.
    assert hopool.predict(trained_run_copy, textures, tmp_path / "a.csv", client=client, detach=True) is None
    status = hopool.status(trained_run_copy)
    assert (status["state"], status["command"]) == ("queued", "predict")
    assert hopool.cancel(trained_run_copy)
    assert hopool.status(trained_run_copy)["state"] == "cancelled"
    released.set()
    wait_until(lambda: not list(tmp_path.glob("*.partial")))
    assert hopool.status(trained_run_copy)["state"] == "cancelled"
    assert not (tmp_path / "a.csv").exists()


def test_output_file_that_workers_cannot_see_is_refused(client, trained_run_copy, textures, tmp_path, monkeypatch):
    get_version = Location.get_version
    monkeypatch.setattr(Location, "get_version", lambda file: None if "a.csv" in file.name else get_version(file))
    with pytest.raises(hopool.RequestError, match=r"cannot see .*a\.csv"):
        hopool.predict(trained_run_copy, textures, tmp_path / "a.csv", client=client, detach=True)
    assert not list(tmp_path.glob("a.csv*"))
    assert hopool.status(trained_run_copy)["state"] == "done"


@pytest.mark.parametrize("skew_seconds", [-86_400, 86_400])
def test_lock_with_a_skewed_clock_is_alive_only_while_it_changes(trained_run_copy, skew_seconds):
    lock = json.loads((trained_run_copy / "status.json").read_text()) | {"state": "running", "machine": "another"}
    file, stopped = Location.parse(trained_run_copy / f"claims/{lock['token']}.json"), threading.Event()

    def send_heartbeats():
        while not stopped.wait(0.01):
            file.write_json(lock | {"updated": time.time() + skew_seconds})

    (thread := threading.Thread(target=send_heartbeats)).start()
    try:
        wait_until(lambda: hopool.status(trained_run_copy)["state"] == "running")
    finally:
        stopped.set()
        thread.join()
    assert hopool.status(trained_run_copy)["state"] == "stalled"
