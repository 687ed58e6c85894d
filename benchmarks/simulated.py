"""Measure how busy `run`, `index` and `predict` keep more workers than this machine has cores.

python benchmarks/simulated.py crops --workers 64 --image-seconds 0.5
python benchmarks/simulated.py crops --workers 64 --image-seconds 0.1 --project 1000000 --baseline few-crops

A descriptor function sleeps for --image-seconds instead of computing. The driver, the scheduler and the workers are
real, but all the workers share one process. Only the sleep counts as busy time.

With --project, the commands run in this process and nothing sleeps. Each task's CPU time and the sleep that it skipped
are scheduled on the workers, with the driver's CPU time added as serial time. The tasks of stages that grow with the
collection are repeated in proportion, and their serial time is extrapolated linearly from --baseline.
"""

import argparse
import asyncio
import heapq
import os
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

import timing  # isort: skip  (It must set the BLAS environment variables first.)
import dask
import psutil
from distributed import Client, Worker

import hopool
import servers
from hopool.execution.dask_executor import DaskExecutor
from hopool.execution.executors import InProcessExecutor
from hopool.execution.progress import Progress

JOB = Path(__file__).parents[1] / "jobs/crops.toml"
FUNCTION = {"function.name": "simulated:describe_image"}
SLEEP_VARIABLE = "SIMULATED_IMAGE_SECONDS"
PROBE_SIDE = 224
TASK_OVERHEAD_SECONDS = 0.004  # assumed, for the driver and the scheduler together
OUTSIDE_STAGES = "outside stages"
# These work on a sample of bounded size.
FIXED_STAGES = ("try ", "look", "sample", "learn", "gram", "cross-validate", "form weights", "calibrate", "draw")
skipped = Counter()


def describe_image(pixels):
    """Return the 8 x 8 patches of a 64-pixel image."""
    if len(pixels) != PROBE_SIDE:
        skipped["images"] += 1
        time.sleep(float(os.environ.get(SLEEP_VARIABLE, 0)))
    patches = pixels[:64, :64, 0].reshape(8, 8, 8, 8).swapaxes(1, 2).reshape(64, 64)
    return 4 * (patches - patches.mean(axis=1, keepdims=True))


class StageMeter(ExitStack):
    """Attributes the growth of each of `read_counters()` to the stage that is running."""

    def __init__(self, read_counters):
        super().__init__()
        self.read_counters, self.totals = read_counters, defaultdict(Counter)
        self.stage, self.previous = OUTSIDE_STAGES, read_counters()
        track_stage = Progress.track_stage

        @contextmanager
        def measure_stage(progress, name, *arguments):
            self.switch_stage(name)
            with track_stage(progress, name, *arguments):
                yield
            self.switch_stage(OUTSIDE_STAGES)

        self.enter_context(patch.object(Progress, "track_stage", measure_stage))
        self.callback(self.switch_stage, OUTSIDE_STAGES)

    def switch_stage(self, name):
        counters = self.read_counters()
        self.totals[self.stage].update({key: value - self.previous[key] for key, value in counters.items()})
        self.stage, self.previous = name, counters


def iter_commands(options, source, scratch):
    """Yield each command's name, and a function that runs it with execution options and returns its image count."""
    settings = [*(f"{key}={value}" for key, value in FUNCTION.items()), "descriptor.kind=function", *options.set]
    arguments = {"job": JOB, "data": source, "settings": settings, "quiet": True}

    def predict(**execution):
        model, file = hopool.load(scratch / "run").location.path, scratch / "scores.parquet"  # It has no signatures.
        return hopool.predict(model, source, file, FUNCTION, quiet=True, **execution)["n_encoded"]

    commands = {
        "run": lambda **execution: hopool.run(out=scratch / "run", **arguments, **execution).metrics["n_encoded"],
        "index": lambda **execution: hopool.index(out=scratch / "index", **arguments, **execution)["n_encoded"],
        "predict": predict,
    }
    return ((name, commands[name]) for name in options.commands)


async def serve_workers(address, count):
    with dask.config.set(servers.QUIET_DASK_CONFIG):
        options = {"nthreads": 1, "memory_limit": 0, "host": servers.LOOPBACK, "heartbeat_interval": "5s"}
        workers = [await Worker(address, dashboard_address=f"{servers.LOOPBACK}:0", **options) for _ in range(count)]
        await asyncio.gather(*(worker.finished() for worker in workers))


def measure_cluster(options, scratch):
    map_tasks, counts = DaskExecutor.map_tasks, Counter()

    def count_tasks(*arguments, **keywords):
        for result in map_tasks(*arguments, **keywords):
            counts["tasks"] += 1
            yield result

    def read_counters():
        scheduler_seconds = sum(psutil.Process(cluster.scheduler.pid).cpu_times()[:2])
        times = {"wall": time.perf_counter(), "driver": time.process_time(), "scheduler": scheduler_seconds}
        return times | {"tasks": counts["tasks"]}

    with servers.DaskProcesses(scratch / "dask").start_scheduler() as cluster:
        command = [sys.executable, "-c", "import asyncio, simulated; asyncio.run(simulated.serve_workers(*%r))"]
        command[-1] %= ((cluster.address, options.workers),)
        environment = os.environ | {SLEEP_VARIABLE: str(options.image_seconds)}
        cluster.enter_context(
            servers.start_process(command, scratch / "log", cwd=Path(__file__).parent, env=environment)
        )
        client = cluster.enter_context(Client(cluster.address, set_as_default=False, timeout=300))
        client.wait_for_workers(options.workers, 600)
        for name, run_command in iter_commands(options, options.source, scratch):
            with patch.object(DaskExecutor, "map_tasks", count_tasks), StageMeter(read_counters) as meter:
                busy_seconds = run_command(client=client) * options.image_seconds / options.workers
            columns = "wall", "driver", "scheduler", "tasks"
            timing.print_table(
                ["Seconds", "Driver CPU", "Scheduler CPU", "Tasks"],
                ((stage, [f"{row[key]:.4g}" for key in columns]) for stage, row in meter.totals.items()),
            )
            encoding = meter.totals["score" if name == "predict" else "encode"]
            wall_seconds = sum(row["wall"] for row in meter.totals.values())
            driver_ms, scheduler_ms = (1000 * encoding[key] / encoding["tasks"] for key in ("driver", "scheduler"))
            shares = busy_seconds / encoding["wall"], busy_seconds / wall_seconds
            print(f"{name}: busy {shares[0]:.0%} in encoding, {shares[1]:.0%} in all")
            print(f"CPU per encoding task: driver {driver_ms:.1f} ms, scheduler {scheduler_ms:.1f} ms", flush=True)


def compute_makespan(durations, worker_count):
    end_times = [0.0] * worker_count
    for duration in durations:
        heapq.heapreplace(end_times, end_times[0] + duration)
    return max(end_times)


def record_tasks(run_command, image_seconds):
    """Return the image count, each stage's CPU seconds outside tasks, and its task durations between barriers."""
    import simulated  # The descriptor function counts in that module, which differs from `__main__`.

    barriers, task_cpu = defaultdict(list), Counter()

    def time_tasks(executor, name, tasks, reads_images=False, ordered=True):
        barriers[meter.stage].append(durations := [])
        for task in tasks:
            start_time, image_count = time.process_time(), simulated.skipped["images"]
            result = task()
            task_cpu["seconds"] += (seconds := time.process_time() - start_time)
            durations.append(seconds + image_seconds * (simulated.skipped["images"] - image_count))
            yield result

    meter = StageMeter(lambda: {"driver": time.process_time() - task_cpu["seconds"]})
    with meter, patch.object(InProcessExecutor, "map_tasks", time_tasks):
        image_count = run_command(workers=0)
    return image_count, {stage: row["driver"] for stage, row in meter.totals.items()}, barriers


def project_commands(options, scratch):
    options.set.insert(0, "limits.shard_rows=1024")  # as in a large collection
    sources = {"warm-up": options.baseline, "baseline": options.baseline, "measured": options.source}
    for commands in zip(*(iter_commands(options, path, scratch / key) for key, path in sources.items()), strict=True):
        name = commands[0][0]
        _, baseline, measured = (record_tasks(run_command, options.image_seconds) for _, run_command in commands)
        (baseline_count, baseline_seconds, _), (image_count, driver_seconds, barriers) = baseline, measured
        for worker_count in options.workers, 4 * options.workers:
            rows = {}
            for stage, seconds in driver_seconds.items():
                count = image_count if stage.startswith(FIXED_STAGES) else options.project
                durations = [barrier * round(count / image_count) for barrier in barriers[stage]]
                slope = max(seconds - baseline_seconds.get(stage, 0), 0) / (image_count - baseline_count)
                serial_seconds = seconds + slope * (count - image_count)
                serial_seconds += TASK_OVERHEAD_SECONDS * sum(map(len, durations))
                parallel_seconds = sum(compute_makespan(barrier, worker_count) for barrier in durations)
                rows[stage] = serial_seconds, parallel_seconds, sum(map(sum, durations)) / worker_count
            rows["total"] = serial, parallel, busy = tuple(map(sum, zip(*rows.values(), strict=True)))
            timing.print_table(
                ["Serial seconds", "Parallel seconds", "Busy seconds per worker"],
                ((stage, [f"{value:.1f}" for value in row]) for stage, row in rows.items()),
            )
            print(f"{name}, {options.project:,} images, {worker_count} workers: busy {busy / (serial + parallel):.0%}")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="a directory that crops.py wrote")
    parser.add_argument("--workers", type=int, default=64, help="--project also reports four times as many")
    parser.add_argument("--image-seconds", type=float, default=0.1)
    parser.add_argument("--project", type=int, metavar="IMAGES", help="the collection size to project to")
    parser.add_argument("--baseline", type=Path, help="for --project, a source of a few hundred crops")
    parser.add_argument("--commands", nargs="+", default=["run", "index", "predict"], help="predict needs run")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as scratch:
        (project_commands if options.project else measure_cluster)(options, Path(scratch))


if __name__ == "__main__":
    main()
