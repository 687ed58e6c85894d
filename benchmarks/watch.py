"""Run a command, and print its wall time and the peak resident memory of each of its processes. Linux only.

python benchmarks/watch.py hopool run --data photos --out runs/a
"""

import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

POLL_INTERVAL_SECONDS = 0.25
MIN_WORKER_BYTES = 100_000_000  # Smaller child processes, such as resource trackers, are not workers.


class ResourceUsage(NamedTuple):
    seconds: float
    peak_bytes: int
    other_peak_bytes: dict[int, int]  # by process id


def read_peak_bytes(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return 1024 * int(next(line for line in lines if line.startswith("VmHWM")).split()[1])


def measure_command(command, other_pids=()):
    """Run `command`, and measure its process, its descendants and the processes `other_pids`."""
    start_time = time.perf_counter()
    peak_bytes = {}
    with subprocess.Popen(command) as process:
        while process.poll() is None:
            with suppress(psutil.Error, OSError, StopIteration):  # A process exited after it was listed.
                children = psutil.Process(process.pid).children(recursive=True)
                for pid in [process.pid, *(child.pid for child in children), *other_pids]:
                    peak_bytes[pid] = read_peak_bytes(pid)
            time.sleep(POLL_INTERVAL_SECONDS)
    if process.returncode:
        sys.exit(process.returncode)
    return ResourceUsage(time.perf_counter() - start_time, peak_bytes.pop(process.pid, 0), peak_bytes)


def main(arguments=None):
    usage = measure_command(arguments or sys.argv[1:])
    workers = ", ".join(f"{peak / 1e6:.0f}" for peak in usage.other_peak_bytes.values() if peak > MIN_WORKER_BYTES)
    print(f"{usage.seconds:.1f} s; peak MB: driver {usage.peak_bytes / 1e6:.0f}, workers {workers}")


if __name__ == "__main__":
    main()
