"""Single-core timing and Markdown tables. Import this before NumPy: it sets the BLAS environment variables."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from threadpoolctl import threadpool_info

# The OpenBLAS bundled with SPAMS selects a much older kernel by default. Select the best one for both libraries.
with suppress(OSError):
    cpu_flags = Path("/proc/cpuinfo").read_text().split()
    has_avx512 = "avx512f" in cpu_flags and os.environ.get("NUMBA_CPU_NAME") != "haswell"
    if "avx2" in cpu_flags:
        os.environ["OPENBLAS_CORETYPE"] = "SkylakeX" if has_avx512 else "Haswell"
os.environ.update(OPENBLAS_NUM_THREADS="1", OMP_NUM_THREADS="1", MKL_NUM_THREADS="1")

footnotes = []


def time_call(function, *arguments, **options):
    """Return (elapsed seconds, result) of one call."""
    start_time = time.perf_counter()
    result = function(*arguments, **options)
    return time.perf_counter() - start_time, result


def time_command(*arguments):
    """Return the seconds of a hopool command, from the start of its process to its exit."""
    command = [sys.executable, "-m", "hopool", *map(str, arguments)]
    return time_call(subprocess.run, command, check=True, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)[0]


def time_per_item(function, items):
    """Return the mean over `items` of the minimum seconds of two calls of `function(item)`."""
    return sum(min(time_call(function, item)[0] for _ in range(2)) for item in items) / len(items)


def measure_cpu_seconds(functions, items, max_items=30):
    """Return the mean CPU seconds of each of `functions`, by name. They alternate, so that load affects all equally."""
    items = items[:: -(-len(items) // max_items)]
    seconds = dict.fromkeys(functions, 0.0)
    for function in functions.values():
        function(items[0])  # Exclude compilation.
    for item in items:
        for name, function in functions.items():
            start_time = time.process_time()
            function(item)
            seconds[name] += (time.process_time() - start_time) / len(items)
    return seconds


def format_duration(seconds):
    return f"{seconds:.1f} s" if seconds >= 2 else f"{1000 * seconds:,.{1 if seconds < 0.1 else 0}f} ms"


def print_table(headers, rows):
    """Print a Markdown table. `rows` yields (row name, cells)."""
    print("", f"| | {' | '.join(map(str, headers))} |", "|---" * (len(headers) + 1) + "|", sep="\n")
    for name, cells in rows:
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def print_comparison_row(name, seconds, peer_seconds, agreement):
    peers = "; ".join(f"{peer} {format_duration(duration)}" for peer, duration in peer_seconds.items())
    speedup = min(peer_seconds.values()) / seconds
    print(f"| {name} | {format_duration(seconds)} | {peers} | {speedup:.2f}x | {agreement} |", flush=True)


def compare_per_item(name, items, function, peers, agreement=""):
    """Time `function` and each of `peers` interleaved per item, so that background load affects all equally."""
    function(items[0])  # Exclude compilation.
    durations = [[time_per_item(candidate, [item]) for candidate in (function, *peers.values())] for item in items]
    seconds, *peer_seconds = (sum(column) / len(items) for column in zip(*durations, strict=True))
    print_comparison_row(name, seconds, dict(zip(peers, peer_seconds, strict=True)), agreement)


def compare_fits(name, sample, fit, peers, metric_name, format_metric):
    """Time `fit` and each of `peers` once on `sample`, and report `format_metric` of each fitted model."""
    fit(sample[:5000])  # Exclude compilation.
    seconds, model = time_call(fit, sample)
    peer_results = {peer: time_call(peer_fit, sample) for peer, peer_fit in peers.items()}
    peer_metrics = " and ".join(format_metric(peer_model) for _, peer_model in peer_results.values())
    peer_seconds = {peer: duration for peer, (duration, _) in peer_results.items()}
    print_comparison_row(name, seconds, peer_seconds, f"{metric_name} {format_metric(model)} against {peer_metrics}")


@contextmanager
def print_comparison_table():
    """Print the header on entry, and `footnotes` and the loaded BLAS libraries on exit."""
    footnotes.clear()
    print("| | hopool | Peer or bound | Ratio to the fastest | Agreement |\n|---|---|---|---|---|")
    yield
    libraries = {
        f"{Path(pool['filepath']).parent.name}: {pool.get('architecture')} x {pool['num_threads']}"
        for pool in threadpool_info()
        if pool["user_api"] == "blas"
    }
    print("", *footnotes, f"BLAS: {', '.join(sorted(libraries))}", sep="\n")
