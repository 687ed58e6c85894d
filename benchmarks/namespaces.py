"""Run a job on a simulated multi-host deployment, and compare it with a local run. Requires Linux and root.

python benchmarks/namespaces.py scene15 runs/local --set split.train_per_class=100

One network namespace holds the S3 server and the scheduler. Each worker has its own, and its own empty scratch
directory. The client submits the job over TLS and exits. During encoding, one worker is killed and a new one joins.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

import hopool
import servers

SUBNET = "10.99.0"  # It exists only inside the namespaces that this script creates.
OUTPUT_URL = "s3://private/run"
MAX_SCORE_DIFFERENCE = 1e-3


def run_ip(*arguments):
    subprocess.run(["ip", *map(str, arguments)], check=True)


def create_bridge():
    run_ip("link", "set", "lo", "up")
    run_ip("link", "add", "bridge0", "type", "bridge")
    run_ip("address", "add", f"{SUBNET}.1/24", "dev", "bridge0")
    run_ip("link", "set", "bridge0", "up")


@contextmanager
def create_host(index):
    """Create a namespace on the bridge. Yield its address, and the prefix that runs a command in it."""
    name = f"hopool{os.getpid()}-{index}"
    run_ip("netns", "add", name)
    try:
        run_ip("link", "add", f"port{index}", "type", "veth", "peer", "name", "eth0", "netns", name)
        run_ip("link", "set", f"port{index}", "master", "bridge0", "up")
        run_ip("-n", name, "address", "add", f"{SUBNET}.{index}/24", "dev", "eth0")
        for device in ("lo", "eth0"):
            run_ip("-n", name, "link", "set", device, "up")
        yield f"{SUBNET}.{index}", ["ip", "netns", "exec", name]
    finally:
        run_ip("netns", "delete", name)


def read_status():
    status = hopool.status(OUTPUT_URL)
    if status["state"] in ("failed", "cancelled"):
        sys.exit(status["error"])
    return status


def wait_for_shards(endpoint, min_count):
    """Return the number of completed shards, once it is at least `min_count`."""
    filesystem = servers.open_s3_filesystem(endpoint)

    def count_shards():
        read_status()
        count = sum("/records/shards/" in key for key in filesystem.find(f"{OUTPUT_URL}/signatures"))
        return count if count >= min_count else 0

    return servers.wait_until(count_shards, timeout=900)


def run_with_worker_failure(source, job_arguments, shard_count, scratch):
    """Return the run's metrics and predictions."""
    create_bridge()
    with ExitStack() as stack:
        address, prefix = stack.enter_context(create_host(2))
        endpoint = stack.enter_context(servers.start_s3_server(scratch / "s3", address, prefix))
        os.environ["AWS_ENDPOINT_URL"] = endpoint
        source_url = servers.upload_directory(endpoint, source, "private/images")
        worker_hosts = [stack.enter_context(create_host(index)) for index in (3, 4, 5)]
        tls = servers.write_certificates(scratch)
        cluster = stack.enter_context(servers.DaskProcesses(scratch / "dask", tls, address, prefix).start_scheduler())

        def start_worker(address, prefix):
            # `ip netns exec` creates a mount namespace, so these mounts hide the local files only from this worker.
            mounts = "; ".join(f"mount -t tmpfs none '{path}'" for path in (source, scratch / "s3", scratch / "dask"))
            shell = ["sh", "-c", f'{mounts}; cd "{scratch}/dask"; TMPDIR=$PWD exec "$@"', "sh"]
            return cluster.add_worker(host=address, prefix=[*prefix, *shell])

        workers = [start_worker(*host) for host in worker_hosts[:2]]
        start_time = time.perf_counter()
        arguments = *job_arguments, "--data", source_url, "--out", OUTPUT_URL, *cluster.cli_arguments
        subprocess.run([sys.executable, "-m", "hopool", "submit", *arguments], check=True)
        completed_count = wait_for_shards(endpoint, shard_count // 10 + 1)
        servers.kill_process_tree(workers[0].pid)
        print(f"killed a worker at {completed_count:,} of {shard_count:,} shards", flush=True)
        start_worker(*worker_hosts[2])
        while (status := read_status())["state"] in ("queued", "running"):
            time.sleep(0.5)
        print(f"{status['state']} in {time.perf_counter() - start_time:.0f} s; driver attempt {status['attempt']}")
        run = hopool.load(OUTPUT_URL)
        return run.metrics, run.predictions()


def main(arguments=None):
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments are passed to hopool submit.")
    parser.add_argument("source", type=lambda path: Path(path).resolve())
    parser.add_argument("local_run")
    parser.add_argument("--in-namespace", action="store_true", help=argparse.SUPPRESS)
    options, job_arguments = parser.parse_known_args(arguments)
    if not options.in_namespace:
        # The client and the bridge get a namespace too, so that the machine's network is not modified.
        subprocess.run(["unshare", "--net", sys.executable, __file__, "--in-namespace", *arguments], check=True)
        return
    servers.use_dummy_credentials()
    local_run = hopool.load(options.local_run)
    shard_count = len((local_run.store / "records/shards").list_children())
    with tempfile.TemporaryDirectory() as scratch:
        metrics, predictions = run_with_worker_failure(options.source, job_arguments, shard_count, Path(scratch))
    expected = local_run.predictions()
    is_equal = predictions.select(["id", "prediction"]) == expected.select(["id", "prediction"])
    max_difference = max(np.abs(np.subtract(predictions[name], expected[name])).max() for name in local_run.classes)
    print(f"MAP {metrics['map']:.4f}, locally {local_run.metrics['map']:.4f}")
    print(f"equal predictions: {is_equal}; max score difference {max_difference:.1e}")
    if not is_equal or max_difference > MAX_SCORE_DIFFERENCE:
        sys.exit(1)


if __name__ == "__main__":
    main()
