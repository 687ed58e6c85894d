"""Measure the fraction of a run's wall time that its workers spend in kernels, and a first run's compilation time.

python benchmarks/kernel_share.py scene15 --set split.train_per_class=100

Kernels are descriptors, learning, coding, pooling and the Gram matrix, measured in CPU time of the worker's thread. The
rest is cluster start-up, Dask, file access, decoding, Zarr, the near-duplicate search and cross-validation.
"""

import argparse
import os
import pkgutil
import subprocess
import sys
import tempfile
import threading
import time
from functools import wraps

import hopool
from hopool.execution.cluster import ClusterOptions
from hopool.methods.classifiers.metrics import format_headline_metrics

KERNELS = (
    "hopool.encoder.encoder.Encoder.compute_signature",
    "hopool.stages.adapt._score_proxy_model",
    "hopool.stages.learn.sample_descriptors",
    "hopool.methods.vocabularies.dictionary.OnlineDictionary.compute_statistics",
    "hopool.methods.vocabularies.kmeans.KMeans.compute_statistics",
    "hopool.methods.vocabularies.mixture.Mixture.compute_statistics",
    "hopool.store.matrix.compute_feature_sums",
)
COMPILATION_SCRIPT = """
import sys, hopool
from numba.core.event import install_timer
settings = {"split.train_per_class": 2, "split.test_per_class": 1}
with install_timer("numba:compile", lambda seconds: print(f"a first run compiles for {seconds:.1f} s")):
    hopool.run("default", sys.argv[1], sys.argv[2], settings, workers=0, quiet=True)
"""


def instrument_kernels(dask_worker):
    """Append the CPU seconds of each outermost call of `KERNELS` to `dask_worker.kernel_seconds`."""
    thread_state = threading.local()
    dask_worker.kernel_seconds = []

    def add_timer(function):
        @wraps(function)
        def call_function(*arguments, **options):
            if getattr(thread_state, "is_in_kernel", False):
                return function(*arguments, **options)
            thread_state.is_in_kernel = True
            start_time = time.thread_time()
            try:
                return function(*arguments, **options)
            finally:
                thread_state.is_in_kernel = False
                dask_worker.kernel_seconds.append(time.thread_time() - start_time)

        return call_function

    for path in KERNELS:
        owner, _, name = path.rpartition(".")
        setattr(pkgutil.resolve_name(owner), name, add_timer(pkgutil.resolve_name(path)))


def measure_compilation(options, scratch):
    environment = os.environ | {"NUMBA_CACHE_DIR": f"{scratch}/numba"}
    command = [sys.executable, "-c", COMPILATION_SCRIPT, options.source, f"{scratch}/run"]
    subprocess.run(command, env=environment, check=True)


def measure_kernel_share(options, scratch):
    start_time = time.perf_counter()
    with ClusterOptions().connect_client() as client:
        client.run(instrument_kernels)
        run = hopool.run(options.job, options.source, f"{scratch}/run", options.set, client=client, quiet=True)
        kernel_seconds = list(client.run(lambda dask_worker: sum(dask_worker.kernel_seconds)).values())
    seconds = time.perf_counter() - start_time
    share = sum(kernel_seconds) / len(kernel_seconds) / seconds
    print(*map(" ".join, format_headline_metrics(run.metrics)), f"seconds: {run.metrics['seconds']}", sep="; ")
    print(f"{seconds:.0f} s on {len(kernel_seconds)} workers, which spend {share:.1%} of it in kernels")


def main(arguments=None):
    measurements = {"compilation": measure_compilation, "share": measure_kernel_share}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("--job", default="default", help="of the `share` measurement")
    parser.add_argument("--only", nargs="+", choices=measurements, default=list(measurements))
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args(arguments)
    for name in options.only:
        with tempfile.TemporaryDirectory() as scratch:
            measurements[name](options, scratch)


if __name__ == "__main__":
    main()
