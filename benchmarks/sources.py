"""Time `run`, `predict` and `encode` on the same images stored as tar shards, as Parquet, and as a table of paths.

    python benchmarks/sources.py [--images 2000] [--storage s3] [--set KEY=VALUE]

Each command runs in a new process, with an empty cache. CPU time includes the workers but not the S3 server, and peak
memory is that of the largest process.
"""

import argparse
import io
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from contextlib import ExitStack
from itertools import batched
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import skimage.data
from PIL import Image

import servers

CLASS_NAMES = ("astronaut", "chelsea", "coffee", "rocket")
COMMANDS = ("run", "predict", "encode")


def generate_samples(count, side):
    """Yield (file name, class name, JPEG). Each is a random crop of the class's photograph, with noise."""
    rng = np.random.default_rng(0)
    photographs = [Image.fromarray(getattr(skimage.data, name)()) for name in CLASS_NAMES]
    noise = rng.integers(-10, 11, (2 * side, 2 * side, 3), np.int16)
    for index in range(count):
        photograph = photographs[index % len(CLASS_NAMES)]
        left, top = (int(rng.integers(length - 120)) for length in photograph.size)
        crop = photograph.resize((side, side), box=(left, top, left + 120, top + 120)).rotate(rng.uniform(0, 360))
        row, column = rng.integers(side, size=2)
        pixels = np.asarray(crop) + noise[row : row + side, column : column + side]
        buffer = io.BytesIO()
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(buffer, "JPEG", quality=90)
        yield f"{index:08}.jpg", CLASS_NAMES[index % len(CLASS_NAMES)], buffer.getvalue()


def write_tar(directory, shard_index, samples):
    with tarfile.open(directory / f"{shard_index:05}.tar", "w") as archive:
        for name, label, content in samples:
            for member_name, member_content in ((name, content), (name.replace(".jpg", ".cls"), label.encode())):
                entry = tarfile.TarInfo(member_name)
                entry.size = len(member_content)
                archive.addfile(entry, io.BytesIO(member_content))


def build_parquet_writer(**options):
    def write_parquet(directory, shard_index, samples):
        rows = [{"image": {"bytes": content, "path": name}, "label": label} for name, label, content in samples]
        pq.write_table(pa.Table.from_pylist(rows), directory / f"{shard_index:05}.parquet", **options)

    return write_parquet


def write_table_rows(directory, shard_index, samples):
    with (directory / "table.csv").open("a") as table:
        table.write("path,label\n" if shard_index == 0 else "")
        for name, label, content in samples:
            (directory / name).write_bytes(content)
            table.write(f"{name},{label}\n")


# Name: (function that writes a shard, the source's path in the directory). The first is the baseline.
FORMATS = {
    "tar": (write_tar, ""),
    "parquet": (build_parquet_writer(row_group_size=100), ""),  # as Hugging Face writes it
    "parquet-one-group": (build_parquet_writer(), ""),  # as pandas and PyArrow do
    "parquet-one-group-zstd": (build_parquet_writer(compression="zstd"), ""),
    "table": (write_table_rows, "/table.csv"),
}
# A child inherits its parent's peak memory, so a small process starts each command and reports its usage.
LAUNCHER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=sys.stderr)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss)
"""


def measure_command(*arguments):
    """Return (wall seconds, CPU seconds, peak MB) of a hopool command."""
    command = [sys.executable, "-c", LAUNCHER, sys.executable, "-m", "hopool", *map(str, arguments)]
    start = time.perf_counter()
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"OPENBLAS_NUM_THREADS": "1"})
    if result.returncode:
        raise RuntimeError(result.stderr)
    cpu_seconds, peak_kilobytes = map(float, result.stdout.split())
    return time.perf_counter() - start, cpu_seconds, peak_kilobytes / 1000


def measure_source(source, directory, options, storage_options):
    """Return `measure_command` of each of `options.commands`, by name. `predict` and `encode` use the run's model."""
    shared = "--workers", options.workers, *storage_options
    settings = [word for setting in options.set for word in ("--set", setting)]
    arguments = {
        "run": (options.job, "--data", source, "--out", directory / "run", *settings),
        "predict": (directory / "run", source, "--out", directory / "scores.parquet"),
        "encode": (directory / "run", source, "--out", directory / "store.zarr"),
    }
    return {command: measure_command(command, *arguments[command], *shared) for command in ("run", *options.commands)}


def parse_options(arguments):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=int, default=2000)
    parser.add_argument("--side", type=int, default=300, help="of an image, in pixels")
    parser.add_argument("--shard-images", type=int, default=1000)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--commands", nargs="*", choices=COMMANDS[1:], default=COMMANDS[1:], help="besides run")
    parser.add_argument("--storage", choices=("local", "s3"), default="local")
    parser.add_argument("--job", default="fast")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=1, help="the minimum of each figure is printed")
    return parser.parse_args(arguments)


def main(arguments=None):
    options = parse_options(arguments)
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for shard_index, samples in enumerate(
            batched(generate_samples(options.images, options.side), options.shard_images)
        ):
            for name in options.formats:
                (directory / name).mkdir(exist_ok=True)
                FORMATS[name][0](directory / name, shard_index, samples)
        sources, storage_options = {name: str(directory / name) for name in options.formats}, ()
        if options.storage == "s3":
            servers.use_dummy_credentials()
            endpoint = stack.enter_context(servers.start_s3_server(directory / "s3"))
            sources = {
                name: servers.upload_directory(endpoint, path, f"private/{name}") for name, path in sources.items()
            }
            storage_options = "--set", f"storage.endpoint={endpoint}"
        results = {name: [] for name in sources}
        for _ in range(options.repeats):
            for name, source in sources.items():
                with tempfile.TemporaryDirectory() as output_directory:
                    source_url = source + FORMATS[name][1]
                    results[name].append(measure_source(source_url, Path(output_directory), options, storage_options))
    print(f"| Command | Source | Wall time | CPU time | CPU time / {options.formats[0]} | Peak memory |")
    print("|---|---|---|---|---|---|")
    for command in ("run", *options.commands):
        best = {name: np.min([result[command] for result in repeats], axis=0) for name, repeats in results.items()}
        for name, (wall_seconds, cpu_seconds, megabytes) in best.items():
            ratio = cpu_seconds / best[options.formats[0]][1]
            figures = f"{wall_seconds:.1f} s | {cpu_seconds:.1f} s | {ratio:.2f} | {megabytes:.0f} MB"
            print(f"| {command} | {name} | {figures} |")


if __name__ == "__main__":
    main()
