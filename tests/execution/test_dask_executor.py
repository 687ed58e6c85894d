"""The Dask executor on clusters that change or fail: no wait is endless."""

import signal
import threading
import time
from contextlib import closing
from functools import partial

import dask
import pytest
from distributed.core import Status

from hopool import RequestError, RunError
from hopool.execution.cluster import ClusterOptions
from hopool.execution.context import ExecutionContext
from hopool.files import Location
from servers import DaskProcesses, start_threaded_cluster, wait_until


@pytest.fixture(autouse=True)
def _shorten_intervals(monkeypatch):
    monkeypatch.setattr("hopool.execution.monitor.POLL_SECONDS", 0.05)
    monkeypatch.setattr("hopool.execution.cluster.CLOSE_TIMEOUT_SECONDS", 0.2)


def open_executor(**options):
    return closing(ClusterOptions(**options).create_executor())


def test_scheduler_holds_few_tasks_but_its_dashboard_counts_the_whole_stage(threaded_client):
    scheduler, results = threaded_client.cluster.scheduler, []
    with open_executor(client=threaded_client) as executor:
        tasks = (partial(abs, -index) for index in range(150))
        for result in ExecutionContext(executor).run_stage("count", tasks, [2] * 150, "images"):
            results.append(result)
            assert len(scheduler.tasks) < 40
            if result == 99:
                wait_until(lambda: "images: count" in scheduler.task_prefixes)
                states = scheduler.task_prefixes["images: count"].states
                wait_until(lambda states=states: (states["released"], states["queued"]) == (200, 100))
    assert results == list(range(150))


def test_adaptive_cluster_grows_from_zero_with_the_backlog_and_shrinks_after_it():
    with start_threaded_cluster(0) as client, open_executor(client=client) as executor:
        # Three tasks for each thread would never ask for a second worker.
        client.cluster.adapt(minimum=0, maximum=3, interval="50ms", target_duration="1s")
        for _ in executor.map_tasks("sleep", [partial(time.sleep, 0.1)] * 500, reads_images=True):
            if len(client.cluster.scheduler.workers) == 3:
                break
        else:
            pytest.fail("the cluster did not grow to its maximum")
        wait_until(lambda: not client.cluster.scheduler.workers)


def test_worker_that_joins_later_is_checked(tmp_path):
    with start_threaded_cluster(0) as client, open_executor(client=client) as executor:
        executor.required_files.append(Location.parse(tmp_path / "absent"))
        executor.start_workers()
        client.cluster.scale(1)
        with pytest.raises(RequestError, match=r"cannot see .*absent"):
            list(executor.map_tasks("empty", [tuple]))


def test_cluster_without_workers_times_out():
    with (
        start_threaded_cluster(0) as client,
        open_executor(client=client) as executor,
        dask.config.set({"distributed.scheduler.no-workers-timeout": "200ms"}),
        pytest.raises(RunError, match="no worker for 200ms"),
    ):
        list(executor.map_tasks("empty", [tuple]))


def test_tasks_leave_a_paused_worker_and_fail_once_all_are_paused(monkeypatch):
    monkeypatch.setattr("hopool.execution.monitor.BLOCKED_TASK_SECONDS", 0.1)
    config = {"distributed.worker.memory.pause": False, "distributed.scheduler.work-stealing": False}
    with dask.config.set(config), start_threaded_cluster(2) as client, open_executor(client=client) as executor:
        first, second = client.cluster.workers.values()

        def pause_on_next_task(handler, **message):
            first.status = Status.paused
            handler(**message)

        first.stream_handlers["compute-task"] = partial(pause_on_next_task, first.stream_handlers["compute-task"])
        assert list(executor.map_tasks("empty", [tuple] * 12)) == [()] * 12
        assert (first.status, first.state.executed_count) == (Status.paused, 0)
        second.loop.add_callback(setattr, second, "status", Status.paused)
        wait_until(lambda: not client.cluster.scheduler.running)
        monkeypatch.setattr("hopool.execution.monitor.PAUSE_TIMEOUT_SECONDS", 0.2)
        with pytest.raises(RunError, match="every worker has been paused"):
            list(executor.map_tasks("empty", [tuple]))


def test_wait_for_a_frozen_scheduler_can_be_cancelled_and_times_out(tmp_path, monkeypatch):
    with DaskProcesses(tmp_path).start_scheduler() as processes:
        wait_until(lambda: "Scheduler at" in (tmp_path / "log").read_text())
        with open_executor(**processes.client_options) as executor:
            executor.start_workers()
            processes.scheduler.send_signal(signal.SIGSTOP)
            threading.Timer(0.2, executor.cancellation.request_stop, ["cancelled"]).start()
            with pytest.raises(RunError, match="cancelled"):
                executor.check_workers()
            executor.cancellation.reason = None
            monkeypatch.setattr("hopool.execution.monitor.SCHEDULER_TIMEOUT_SECONDS", 0.5)
            with pytest.raises(RunError, match=r"has not answered for 0\.5 s"):
                list(executor.map_tasks("empty", [tuple]))
