"""Run a job from tar shards on an S3 server to the same server, on workers with 2 GB each.

python benchmarks/scale.py crops

Prints the time per image, the peak memory of each process, and the maximum number of tasks on the scheduler.
The server's files are deleted at the end.
"""

import argparse
import json
import shutil
import sys
import tempfile
import threading
from pathlib import Path

import psutil
from distributed import Client

import servers
from watch import measure_command

JOB = Path(__file__).parents[1] / "jobs/crops.toml"
OUTPUT_URL = "s3://private/scale-run"
SAMPLE_INTERVAL_SECONDS = 2


def find_worker_pid(nanny):
    return max(psutil.Process(nanny.pid).children(), key=lambda child: child.memory_info().rss).pid


def sample_task_counts(client, finished, samples):
    """Append the scheduler's (current tasks, cumulative tasks) to `samples` until `finished` is set."""
    is_last = False
    while not is_last:
        is_last = finished.wait(SAMPLE_INTERVAL_SECONDS)
        samples.append(
            client.run_on_scheduler(lambda dask_scheduler: (len(dask_scheduler.tasks), dask_scheduler.n_tasks))
        )


def measure_run(options, scratch):
    required_bytes = 10 * sum(path.stat().st_size for path in options.source.rglob("*.tar"))
    if shutil.disk_usage(scratch).free < required_bytes:
        sys.exit(f"{scratch} needs about {required_bytes / 1e9:.0f} GB of free space")
    with (
        servers.start_s3_server(scratch / "s3") as endpoint,
        servers.DaskProcesses(scratch / "dask").start_scheduler() as cluster,
    ):
        source_url = servers.upload_directory(endpoint, options.source, "private/scale-crops")
        nannies = [cluster.add_worker("--memory-limit", "2GB") for _ in range(options.workers)]
        command = [sys.executable, "-m", "hopool", "run", JOB, "--data", source_url, "--out", OUTPUT_URL]
        command += [f"--set={setting}" for setting in (*options.set, f"storage.endpoint={endpoint}")]
        with Client(cluster.address, set_as_default=False) as client:
            client.wait_for_workers(options.workers)
            worker_pids = list(map(find_worker_pid, nannies))
            task_counts = []
            finished = threading.Event()
            sampler = threading.Thread(target=sample_task_counts, args=(client, finished, task_counts), daemon=True)
            sampler.start()
            usage = measure_command(command + cluster.cli_arguments, [cluster.scheduler.pid, *worker_pids])
            finished.set()
            sampler.join()
        filesystem = servers.open_s3_filesystem(endpoint)
        metrics = json.loads(filesystem.cat_file(f"{OUTPUT_URL}/metrics.json"))
        store_bytes = filesystem.du(f"{OUTPUT_URL}/signatures")

    image_count = metrics["n_encoded"]
    stage_ms = {stage: round(1000 * seconds / image_count, 3) for stage, seconds in metrics["seconds"].items()}
    peak_mb = {pid: round(peak / 1e6) for pid, peak in usage.other_peak_bytes.items()}
    print(
        f"{image_count:,} images in {usage.seconds:.0f} s: {1000 * usage.seconds / image_count:.2f} ms each; "
        f"{metrics['training'].get('passes', 0)} streaming passes"
    )
    print(f"ms per image: {stage_ms}")
    print(
        f"peak MB: driver {usage.peak_bytes / 1e6:.0f}, scheduler {peak_mb[cluster.scheduler.pid]}, "
        f"workers {[peak_mb[pid] for pid in worker_pids]}"
    )
    max_task_count = max(count for count, _ in task_counts)
    print(
        f"at most {max_task_count} of {task_counts[-1][1]:,} tasks on the scheduler; store {store_bytes / 1e9:.1f} GB"
    )


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="a directory that crops.py wrote")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args(arguments)
    servers.use_dummy_credentials()
    with tempfile.TemporaryDirectory() as scratch:
        measure_run(options, Path(scratch))


if __name__ == "__main__":
    main()
