"""`hopool predict` with the `pretrained` preset, beside DataLoader loops that take class tokens from the same network.

python benchmarks/network.py --images 200000

Each command runs in a new process, on all images and on a tenth of them. The whole-command rate includes imports and
start-up. The steady-state rate is the extra images over the extra time. The images are JPEG crops of scikit-image's
photographs, 500 pixels on the longer side, and are written to a temporary directory (about 90 KB each).
"""

import argparse
import io
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow.parquet
import skimage.data
from PIL import Image

import class_tokens
import hopool

PHOTOGRAPH_NAMES = ("astronaut", "chelsea", "coffee", "rocket")
MAX_DISTINCT_IMAGES = 1000
COMMANDS = ("pillow", "torchvision", "hopool")  # The first two are the decoders of the DataLoader loop.


def encode_crop(photograph, seed):
    """Return a JPEG of a random crop, with noise that gives it the file size of a camera's photograph."""
    rng = np.random.default_rng(seed)
    size = (500, int(rng.integers(330, 400)))[:: -1 if rng.random() < 0.25 else 1]
    margins = rng.random(4) * 0.3 * np.tile(photograph.size, 2)
    box = (*margins[:2], *(photograph.size - margins[2:]))
    pixels = np.asarray(photograph.resize(size, box=box)) + rng.normal(0, 8, (*size[::-1], 3))
    buffer = io.BytesIO()
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(buffer, "JPEG", quality=92)
    return buffer.getvalue()


def write_images(image_counts):
    """Fill each directory of `image_counts` with class directories. A trailer makes each file's content unique."""
    photographs = [Image.fromarray(getattr(skimage.data, name)()) for name in PHOTOGRAPH_NAMES]
    seeds = range(min(max(image_counts.values()), MAX_DISTINCT_IMAGES))
    with ThreadPoolExecutor() as pool:
        contents = list(pool.map(lambda seed: encode_crop(photographs[seed % len(photographs)], seed), seeds))
    for directory, image_count in image_counts.items():
        for name in PHOTOGRAPH_NAMES:
            (directory / name).mkdir(parents=True)
        for index in range(image_count):
            file = directory / PHOTOGRAPH_NAMES[index % len(photographs)] / f"{index:07}.jpg"
            file.write_bytes(contents[index % len(contents)] + index.to_bytes(4))
    return np.mean([len(content) for content in contents])


def run_hopool(*arguments, environment=None):
    command = [sys.executable, "-m", "hopool", *map(str, arguments)]
    subprocess.run(command, check=True, capture_output=True, env=os.environ | (environment or {}))


def time_command(command, source, options):
    run_directory, scores_file = source.with_name("run"), source.with_suffix(".parquet")
    loop_arguments = source, source.with_suffix(".npy"), options.network, options.side, options.workers, command
    start_time = time.perf_counter()
    if command == "hopool" and options.workers:
        run_hopool("predict", run_directory, source, "--out", scores_file, "--workers", options.workers)
    elif command == "hopool":
        hopool.predict(run_directory, source, scores_file, workers=0, quiet=True)
    elif options.workers:
        subprocess.run([sys.executable, class_tokens.__file__, *map(str, loop_arguments)], check=True)
    else:
        class_tokens.save_class_tokens(*loop_arguments)
    return time.perf_counter() - start_time


def read_scores(file, row_count=None):
    return np.stack(pyarrow.parquet.read_table(file).select(PHOTOGRAPH_NAMES).columns, axis=1)[:row_count]


def compare_with_cpu(source):
    """Score some of the images of `source` again, with the GPU hidden."""
    expected_file, scores = source.with_name("cpu.parquet"), read_scores(source.with_suffix(".parquet"), 64)
    files = sorted(source.glob("*/*.jpg"))[: len(scores)]
    sample = source.with_name("sample")
    for file in files:
        (sample / file.parent.name).mkdir(parents=True, exist_ok=True)
        (sample / file.relative_to(source)).hardlink_to(file)
    arguments = source.with_name("run"), sample, "--out", expected_file, "--workers", 0
    run_hopool("predict", *arguments, environment={"CUDA_VISIBLE_DEVICES": ""})
    expected = read_scores(expected_file)
    print(f"Scores span {np.ptp(expected):.2f}; the CPU's differ by at most {np.abs(scores - expected).max():.4f}")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=int, default=200_000)
    parser.add_argument("--training-images", type=int, default=200)
    parser.add_argument("--network", default="facebook/dinov2-small")
    parser.add_argument("--side", type=int, default=224)
    parser.add_argument("--workers", type=int, default=os.cpu_count(), help="0 runs every command in this process")
    options = parser.parse_args(arguments)
    with TemporaryDirectory() as name:
        training, small, large = (Path(name, part) for part in ("training", "small", "large"))
        image_counts = {training: options.training_images, small: options.images // 10, large: options.images}
        print(f"{options.images:,} images of {write_images(image_counts) / 1000:.0f} KB", flush=True)
        settings = {"network.name": options.network, "network.sides": options.side}
        hopool.run("pretrained", training, Path(name, "run"), settings, workers=options.workers, quiet=True)
        print("| Command | Seconds | Whole command, images/s | Steady state, images/s |\n|---|---|---|---|")
        for command in COMMANDS:
            small_seconds, seconds = (time_command(command, source, options) for source in (small, large))
            steady_rate = (image_counts[large] - image_counts[small]) / (seconds - small_seconds)
            print(f"| {command} | {seconds:.1f} | {options.images / seconds:,.0f} | {steady_rate:,.0f} |", flush=True)
        if options.workers:
            compare_with_cpu(small)


if __name__ == "__main__":
    main()
