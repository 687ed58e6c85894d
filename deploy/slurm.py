"""Run a job on Slurm workers, over TLS with a temporary certificate. It needs the `hpc` extra.

python deploy/slurm.py --data /scratch/photos --out /scratch/runs/a --jobs 8 --queue batch

A Slurm job that ends before the run does, as at its time limit, is submitted again.
"""

import argparse
import logging
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import dask
from dask_jobqueue import SLURMCluster
from distributed import Client

import hopool
from hopool.execution.tls import isolate_tls_errors

MAX_FAILURES = 3  # for each job, and for squeue, while the run makes no progress
TLS_PRELOAD = "hopool.execution.tls"


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", nargs="?", default="default")
    parser.add_argument("--data", required=True)
    parser.add_argument("--out", required=True)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--jobs", type=int, default=4, help="number of Slurm jobs")
    parser.add_argument("--cores", type=int, default=16, help="cores per Slurm job, with 2 GB per core")
    parser.add_argument("--queue")
    parser.add_argument("--walltime", default="04:00:00")
    parser.add_argument("--interface", help="network interface between nodes, such as ib0")
    parser.add_argument("--poll-seconds", type=float, default=10, help="interval between calls of squeue")
    return parser.parse_args()


@contextmanager
def start_cluster(options):
    isolate_tls_errors()  # The scheduler and the client start before hopool.run.
    preloads = ["--preload", TLS_PRELOAD, "--preload-nanny", TLS_PRELOAD]
    # The nodes read the certificate from a temporary directory (mode 0700) in the shared home directory.
    with (
        TemporaryDirectory(prefix=".hopool-", dir=Path.home()) as certificate_directory,
        SLURMCluster(
            cores=options.cores,
            processes=options.cores,
            memory=f"{2 * options.cores}GB",
            queue=options.queue,
            walltime=options.walltime,
            interface=options.interface,
            protocol="tls://",
            security=True,
            shared_temp_directory=certificate_directory,
            scheduler_options={"dashboard_address": "127.0.0.1:0"},
            worker_extra_args=["--no-dashboard", "--dashboard-address", "127.0.0.1:0", *preloads],
            silence_logs=logging.CRITICAL,
        ) as cluster,
        Client(cluster) as client,
    ):
        cluster.scale(jobs=options.jobs)
        yield client


def resubmit_ended_jobs(cluster, job_count):
    """Return the number of jobs that had ended, or None if squeue fails. dask-jobqueue does not notice them."""
    jobs = dict(cluster.workers)
    try:
        listed_ids = subprocess.check_output(
            ["squeue", "--me", "--noheader", "--format=%i"], text=True, timeout=60
        ).split()
    except (OSError, subprocess.SubprocessError):
        return None
    ended_names = [name for name, job in jobs.items() if job.job_id not in listed_ids]
    for name in ended_names:
        print(f"Slurm job {jobs[name].job_id} has ended; submitting another", file=sys.stderr)
        cluster.workers.pop(name, None)
    cluster.scale(jobs=job_count)
    return len(ended_names)


def read_progress(options):
    with suppress(hopool.RequestError, hopool.RunError):
        status = hopool.status(options.out, [setting for setting in options.set if setting.startswith("storage.")])
        return status.get("stage"), status.get("done")


def supervise_jobs(cluster, run, options):
    """Keep `options.jobs` jobs submitted until the future `run` is done."""
    progress, ended_count, squeue_failures = None, 0, 0
    while not wait([run], options.poll_seconds).done:
        if progress != (progress := read_progress(options)):
            ended_count = 0
        count = resubmit_ended_jobs(cluster, options.jobs)
        ended_count += count or 0
        squeue_failures = squeue_failures + 1 if count is None and not cluster.scheduler.workers else 0
        if squeue_failures >= MAX_FAILURES:
            raise hopool.RunError(f"no worker is connected, and squeue has failed {squeue_failures} times")
        if ended_count >= MAX_FAILURES * options.jobs:
            raise hopool.RunError(f"{ended_count} Slurm jobs ended without progress: see their slurm-*.out files")


def main():
    options = parse_options()
    dask.config.set({"distributed.scheduler.no-workers-timeout": "30d"})  # Jobs may be pending for long.
    try:
        with ThreadPoolExecutor(1) as pool, start_cluster(options) as client:  # Closing the cluster stops the run.
            run = pool.submit(hopool.run, options.job, options.data, options.out, options.set, client=client)
            supervise_jobs(client.cluster, run, options)
        print(f"report: {run.result().folder / 'report.html'}")
    except hopool.RequestError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except hopool.RunError as error:
        sys.exit(f"error: {error}. Finished work is kept: run the same command again to resume")


if __name__ == "__main__":
    main()
