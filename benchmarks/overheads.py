"""Measure the overhead of workers, storage latency, task scheduling, command start-up and listing.

python benchmarks/overheads.py RUN PHOTOS [--only workers latency tasks interfaces listing]

RUN is a completed run of the `dense` preset. PHOTOS is a directory of a few hundred images in class directories.
"""

import argparse
import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path

import timing  # isort: skip  (It must set the BLAS environment variables first.)
import numpy as np
import psutil
from threadpoolctl import threadpool_limits

import hopool
import servers
from hopool.data.sources.catalogue import build_catalogue, list_source, select_read_columns
from hopool.execution.cluster import ClusterOptions
from hopool.files import Location
from hopool.stages.request import list_labelled_source

FILES_PER_DIRECTORY = 1000
ADDED_LATENCY_SECONDS = 0.03


def get_cpu_seconds(process):
    times = process.cpu_times()
    return times.user + times.system


def warm_up_workers(options, client, scratch):
    """Make the workers load their kernels, by encoding one class."""
    hopool.encode(options.run, min(options.photos.iterdir()), scratch / "warm-up", client=client, quiet=True)


def time_encoding(options, worker_count, scratch):
    with ClusterOptions(workers=worker_count).connect_client() as client:
        warm_up_workers(options, client, scratch)
        store = scratch / "timed"
        return timing.time_call(hopool.encode, options.run, options.photos, store, client=client, quiet=True)[0]


def measure_worker_scaling(options, scratch):
    seconds = {
        "one worker": time_encoding(options, 1, scratch / "one"),
        "two workers": time_encoding(options, 2, scratch / "two"),
    }
    # Without pinning, the scheduler and the writes of one worker have a second core to themselves.
    process = psutil.Process()
    cores = process.cpu_affinity()
    process.cpu_affinity(cores[:1])
    try:
        seconds["one worker, whole cluster on one core"] = time_encoding(options, 1, scratch / "pinned")
    finally:
        process.cpu_affinity(cores)
    paths = sorted(options.photos.glob("*/*"))
    estimator = hopool.SignatureEncoder()
    estimator.encoder_ = hopool.load(options.run).encoder
    with threadpool_limits(1):
        estimator.transform(paths[:2])
        seconds["estimator"] = timing.time_call(estimator.transform, paths)[0]
    for name, value in seconds.items():
        print(
            f"{name}: {1000 * value / len(paths):.1f} ms per image, {value / seconds['two workers']:.2f}x two workers"
        )


def measure_storage_latency(options, scratch):
    """The server and the proxy share the workers' cores, so the S3 run without added latency is the baseline."""
    with (
        servers.start_s3_server(scratch / "s3") as endpoint,
        servers.S3Proxy(endpoint) as proxy,
        ClusterOptions(workers=2).connect_client() as client,
    ):
        s3_source = servers.upload_directory(endpoint, options.photos, "private/photos")
        settings = [*options.set, f"storage.endpoint={proxy.endpoint}"]
        warm_up_workers(options, client, scratch)
        server = next(child for child in psutil.Process().children() if child.name() == "weed")
        for name, source, output, delay in (
            ("local disk", options.photos, scratch / "run", 0),
            ("S3", s3_source, "s3://private/undelayed", 0),
            ("S3", s3_source, "s3://private/delayed", ADDED_LATENCY_SECONDS),
        ):
            proxy.delay = delay
            initial_cpu_seconds = get_cpu_seconds(server)
            seconds, run = timing.time_call(hopool.run, "dense", source, output, settings, client=client, quiet=True)
            cpu_seconds = get_cpu_seconds(server) - initial_cpu_seconds
            print(f"{name}, {1000 * delay:.0f} ms added: {seconds:.1f} s; server CPU {cpu_seconds:.1f} s")
            print(run.metrics["seconds"], flush=True)


def measure_task_overhead(options, scratch):
    """Time tasks that carry a shard's rows and do no work."""
    ids = [f"train/{index:05}.tar/{index:05}.jpg" for index in range(1024)]
    rows = select_read_columns(build_catalogue(len(ids), id=ids, size=[1] * len(ids)))
    with (
        servers.DaskProcesses(scratch).start_scheduler() as cluster,
        closing(ClusterOptions(**cluster.client_options).create_executor()) as executor,
    ):
        cluster.add_worker("--nthreads", 8, "--no-nanny")
        scheduler = psutil.Process(cluster.scheduler.pid)
        processes = scheduler, psutil.Process()
        for row_count in (19, 1024):
            task = partial(len, rows.take(np.arange(row_count)))
            list(executor.map_tasks("warm up", [task] * 10))
            initial_cpu_seconds = list(map(get_cpu_seconds, processes))
            seconds = timing.time_call(list, executor.map_tasks("empty", [task] * options.tasks, ordered=False))[0]
            cpu_seconds = np.subtract(list(map(get_cpu_seconds, processes)), initial_cpu_seconds)
            scheduler_ms, driver_ms = 1000 * cpu_seconds / options.tasks
            print(f"task of {row_count} rows: scheduler CPU {scheduler_ms:.2f} ms, driver CPU {driver_ms:.2f} ms")
            print(f"wall time per task, with the worker on the same cores: {1000 * seconds / options.tasks:.2f} ms")
            print(f"scheduler memory: {scheduler.memory_info().rss / 1e6:.0f} MB")


def measure_start_up(options, scratch):
    image = min(options.photos.glob("*/*"))
    for arguments in (["--help"], ["predict", options.run, image, "--out", scratch / "scores.csv", "--overwrite"]):
        print(f"hopool {arguments[0]}: {np.median([timing.time_command(*arguments) for _ in range(5)]):.2f} s")


def measure_listing(options, scratch):
    def format_path(index):
        return f"{index // FILES_PER_DIRECTORY}/{index:06}.jpg"

    for index in range(options.files):
        path = scratch / "in" / format_path(index)
        if index % FILES_PER_DIRECTORY == 0:
            path.parent.mkdir(parents=True)
        path.touch()
    source = Location.parse(scratch / "in")
    seconds, listing = timing.time_call(list_source, source)
    print(f"listing {len(listing.images):,} files: {seconds:.1f} s")
    for name, format_id in {"exact paths": format_path, "bare numbers": str}.items():
        lines = (f"{format_id(index)},class {index % 50}\n" for index in range(options.files))
        (scratch / "labels.csv").write_text("file,label\n" + "".join(lines))
        job = hopool.load_job({"data.labels": scratch / "labels.csv"})
        seconds, inputs = timing.time_call(list_labelled_source, job, source)
        print(f"listing and joining {len(inputs.labels.images):,} rows of {name}: {seconds:.1f} s")


def main(arguments=None):
    measurements = {
        "workers": measure_worker_scaling,
        "latency": measure_storage_latency,
        "tasks": measure_task_overhead,
        "interfaces": measure_start_up,
        "listing": measure_listing,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--only", nargs="+", choices=measurements, default=list(measurements))
    parser.add_argument("--tasks", type=int, default=3000, help="empty tasks to time")
    parser.add_argument("--files", type=int, default=10**6, help="files to list")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="for the runs of `latency`")
    options = parser.parse_args(arguments)
    servers.use_dummy_credentials()
    for name in options.only:
        with tempfile.TemporaryDirectory() as scratch:
            measurements[name](options, Path(scratch))


if __name__ == "__main__":
    main()
