"""Accuracy, cost and growth of near-duplicate detection. docs/evaluation.md has the commands and their results.

tune     links at each threshold, on development sets, and the threshold that they select
report   the same measurements at the shipped threshold, on held-out sets
cost     the CPU time that near-duplicates add to a run
growth   time, memory and accuracy of `hopool duplicates` on generated images
"""

import argparse
import io
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from timing import print_table  # isort: skip  (It sets BLAS variables before NumPy is imported.)

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
from PIL import Image
from scipy import sparse

import hopool
from hopool.data.labels.loading import Labels
from hopool.data.splits import TEST, TRAIN, UNASSIGNED, assign_rows
from hopool.methods.analysis.clusters import find_clusters
from hopool.methods.analysis.links import MIN_SCORE, find_links
from hopool.methods.numerics.arrays import split_range
from hopool.stages.sketches import sketch_content

JOB = hopool.load_job("fast")
THRESHOLDS = (0.1, 0.12, 0.14, 0.16, 0.18, 0.2, 0.25)
MAX_FALSE_FRACTION = 0.005  # beyond what the highest threshold links, since real sets contain true copies
SPLIT_COUNT = 20
GENERATED_SIDE = 32
SHARD_LENGTH = 20_000
TINY_JOB = {
    "adapt": "",
    "image.min_side": GENERATED_SIDE,
    "grid": {"steps": [8], "radii": [8]},
    "descriptor.coordinates": 0,
    "coder.kind": "none",
    "pooling.order": 1,
}


def list_images(directory, max_count=None):
    """Return the image files under `directory`, or a seeded sample of them, in name order."""
    paths = sorted(path for path in directory.rglob("*") if path.suffix.lower() in (".jpg", ".png", ".tif"))
    return [paths[index] for index in np.sort(np.random.default_rng(0).permutation(len(paths))[:max_count])]


def load_tiles(directory, is_development):
    """Return (contents, objects, classes) for the first or the second half of the Magnetic Tile Defect set's tiles.

    The set names no objects. Files `exp<exposure>_num_<frame>.jpg` are taken to show one tile if their frames are
    near, their exposures differ and their sizes agree.
    """
    paths = sorted(directory.glob("*/Imgs/*.jpg"), key=lambda path: int(path.stem.split("_")[-1]))
    tiles, objects = [], []
    for path in paths:
        exposure, _, frame = path.stem.split("_")
        with Image.open(path) as image:
            log_size = np.log(image.size)
        matches = [
            (tile["frame"], index)
            for index, tile in enumerate(tiles)
            if int(frame) - tile["frame"] < 600
            and exposure not in tile["exposures"]
            and np.abs(log_size - tile["log_size"]).max() < 0.15
        ]
        objects.append(max(matches)[1] if matches else len(tiles))
        if not matches:
            tiles.append({"exposures": set(), "log_size": log_size})
        tiles[objects[-1]]["frame"] = int(frame)
        tiles[objects[-1]]["exposures"].add(exposure)
    rows = np.flatnonzero((np.array(objects) < len(tiles) // 2) == is_development)
    classes = [paths[row].parts[-3] for row in rows]
    return [paths[row].read_bytes() for row in rows], np.array(objects)[rows], classes


def edit_image(image, generator):
    """Rotate by up to 2 degrees, crop up to 7% of each edge, shrink by up to half, re-expose, and save as JPEG."""
    image = image.convert("RGB").rotate(generator.uniform(-2, 2), Image.Resampling.BILINEAR)
    box = (np.array([0, 0, 1, 1]) + generator.uniform(0, 0.07, 4) * [1, 1, -1, -1]) * np.tile(image.size, 2)
    size = np.rint((box[2:] - box[:2]) * generator.uniform(0.5, 1)).astype(int)
    values = np.asarray(image.resize(tuple(size), box=tuple(box))) / 255
    values = np.clip(generator.uniform(0.6, 1.3) * values ** generator.uniform(0.7, 1.4), 0, 1)
    buffer = io.BytesIO()
    Image.fromarray(np.rint(255 * values).astype(np.uint8)).save(
        buffer, "JPEG", quality=int(generator.integers(40, 95))
    )
    return buffer.getvalue()


def load_edited(directory, max_count, reorients=False):
    """Return (contents, objects, classes) for a sample of images, each with two edited copies.

    With `reorients`, each copy is also mirrored or turned.
    """
    generator, contents = np.random.default_rng(0), []
    for path in list_images(directory, max(max_count // 3, 1)):
        with Image.open(path) as image:
            copies = [image.transpose(generator.integers(7)) if reorients else image for _ in range(2)]
            contents += [path.read_bytes(), *(edit_image(copy, generator) for copy in copies)]
    return contents, np.arange(len(contents)) // 3, np.zeros(len(contents))


def iter_sets(arguments):
    """Yield (name, contents, objects, classes). Images with equal `objects` are true near-duplicates."""
    if arguments.tiles:
        yield "tiles", *load_tiles(arguments.tiles, arguments.command == "tune")
    for directory in arguments.edited:
        yield f"{directory.name}, edited", *load_edited(directory, arguments.max_images)
    for directory in arguments.reoriented:
        yield f"{directory.name}, reoriented", *load_edited(directory, arguments.max_images, reorients=True)
    for directory in arguments.objects:
        paths = list_images(directory)
        yield directory.name, map(Path.read_bytes, paths), [str(path.parent) for path in paths], np.zeros(len(paths))
    for directory in arguments.distinct:
        paths = list_images(directory, arguments.max_images)
        yield directory.name, map(Path.read_bytes, paths), np.arange(len(paths)), [str(path.parent) for path in paths]


def iter_linked_sets(arguments, min_score):
    """Yield (name, links, objects, classes), with the last two as indices."""
    for name, contents, *keys in iter_sets(arguments):
        links = find_links(np.array([sketch_content(JOB, content) for content in contents]), min_score=min_score)
        yield name, links, *(np.unique(values, return_inverse=True)[1] for values in keys)


def count_pairs(keys):
    return sum(count * (count - 1) // 2 for count in Counter(keys).values())


def compute_recall_and_precision(clusters, objects):
    correct_count = count_pairs(zip(clusters, objects, strict=True))
    return correct_count / count_pairs(objects), correct_count / max(count_pairs(clusters), 1)


def compute_linked_fraction(clusters):
    return np.mean(np.bincount(clusters)[clusters] > 1)


def compute_leaked_fraction(clusters, objects, classes):
    """Return the fraction of test images with a sibling in training, over `SPLIT_COUNT` default splits."""
    matrix = sparse.csr_matrix(np.eye(classes.max() + 1, dtype=np.int8)[classes])
    labels = Labels(np.arange(len(classes)), matrix, list(map(str, range(matrix.shape[1]))))
    previous, is_leaked = np.full(len(classes), UNASSIGNED, np.int8), []
    for seed in range(SPLIT_COUNT):
        assignments = assign_rows(labels, clusters.astype(np.uint64), previous, JOB.split, (seed, 0))
        is_leaked += np.isin(objects[assignments == TEST], objects[assignments == TRAIN]).tolist()
    return np.mean(is_leaked)


def tune_threshold(arguments):
    rows, is_acceptable = [], np.ones(len(THRESHOLDS), bool)
    for name, links, objects, classes in iter_linked_sets(arguments, THRESHOLDS[0]):
        clusterings = [find_clusters(links[links["score"] >= threshold], classes).labels for threshold in THRESHOLDS]
        if count_pairs(objects):
            results = [compute_recall_and_precision(clusters, objects) for clusters in clusterings]
            rows.append((f"{name}: recall, precision", ["{:.3f}, {:.3f}".format(*result) for result in results]))
        else:
            fractions = np.array(list(map(compute_linked_fraction, clusterings)))
            is_acceptable &= fractions - fractions[-1] < MAX_FALSE_FRACTION
            rows.append((f"{name}: linked", [f"{fraction:.2%}" for fraction in fractions]))
    print_table(THRESHOLDS, rows)
    selected = min(np.array(THRESHOLDS)[is_acceptable], default="none")
    print(f"\nThe lowest threshold that adds links to under {MAX_FALSE_FRACTION:.1%} of each distinct set: {selected}")


def report_accuracy(arguments):
    rows = []
    for name, links, objects, classes in iter_linked_sets(arguments, MIN_SCORE):
        clusters = find_clusters(links, classes).labels
        cells = [f"{len(objects):,}", f"{compute_linked_fraction(clusters):.1%}", str(np.bincount(clusters).max())]
        if count_pairs(objects):
            cells += [f"{value:.3f}" for value in compute_recall_and_precision(clusters, objects)]
            for groups in (np.arange(len(objects)), clusters):
                cells.append(f"{compute_leaked_fraction(groups, objects, classes):.1%}")
        rows.append((name, cells + [""] * (7 - len(cells))))
    print_table(["Images", "Linked", "Largest cluster", "Recall", "Precision", "Leaked before", "Leaked after"], rows)


def measure_cost(arguments):
    """Time a run that has a vocabulary and gains images, and then the same run without its sketches and links.

    This leaves compilation and vocabulary learning out of the run's time, so the added share is an upper bound.
    """

    def time_run(paths):
        for path in paths:
            (source / path.parent.name).mkdir(parents=True, exist_ok=True)
            (source / path.parent.name / path.name).write_bytes(path.read_bytes())
        start_time = time.process_time()
        hopool.run(preset, source, run_directory, arguments.set, workers=0, quiet=True)
        return time.process_time() - start_time

    paths, rows = list_images(arguments.source, arguments.max_images), []
    for preset in arguments.presets:
        with tempfile.TemporaryDirectory() as name:
            source, run_directory = Path(name, "images"), Path(name, "run")
            time_run(paths[::2])
            extended = time_run(paths[1::2])
            cached = time_run([])
            for pattern in ("cache/sketches-*/*", "cache/links-*/*", "models/*/training_images.parquet"):
                for path in run_directory.glob(pattern):
                    path.unlink()
            added = (time_run([]) - cached) / len(paths)
        other = (extended - cached) / len(paths[1::2]) - added
        rows.append((preset, [f"{1000 * other:.1f} ms", f"{1000 * added:.1f} ms", f"{added / other:.1%}"]))
    print_table(["Run, per image", "Added, per image", "Added"], rows)


def write_shard(file, seed, count):
    """Write small random textures of ten classes to a Parquet file. Image 20 i + 1 is an edited copy of image 20 i.

    A copy is shifted by a pixel and re-exposed, and has noise added. One copy in five is also mirrored.
    """
    generator, side = np.random.default_rng(seed), GENERATED_SIDE + 1
    classes = np.arange(count) // 2 % 10
    vertical, horizontal = np.meshgrid(np.fft.fftfreq(side), np.fft.rfftfreq(side), indexing="ij")
    angles = np.arctan2(vertical, horizontal) - np.pi * np.arange(10)[:, None, None] / 10
    spectra = (1 + 0.3 * np.cos(2 * angles)) / (0.03 + np.hypot(vertical, horizontal))
    noise = generator.standard_normal((count, side, side), np.float32)
    textures = np.fft.irfft2(np.fft.rfft2(noise) * spectra.astype(np.float32)[classes], (side, side))
    images = textures[:, 1:, 1:].copy()
    images[1::20] = 0.7 * textures[:-1:20, :-1, :-1] + 0.5 * noise[1::20, 1:, 1:] - 1
    images[1::100] = images[1::100, :, ::-1]
    header = f"P5 {GENERATED_SIDE} {GENERATED_SIDE} 255 ".encode()
    contents = [header + pixels.tobytes() for pixels in np.clip(128 + 7 * images, 0, 255).astype(np.uint8)]
    pq.write_table(pa.table({"image": contents, "label": classes}), file, compression="none", use_dictionary=False)


def iter_growth_rows(directory, counts, workers):
    """Index each collection unless that is done, and time `hopool duplicates` on it."""
    for count in sorted(counts):
        source, run_directory = directory / f"images-{count}", directory / f"run-{count}"
        source.mkdir(parents=True, exist_ok=True)
        for shard, rows in enumerate(split_range(0, count, SHARD_LENGTH)):
            if not (file := source / f"{shard:03}.parquet").exists():
                write_shard(file, shard, rows.stop - rows.start)
        if not (run_directory / "job.json").exists():
            hopool.index(TINY_JOB, source, run_directory, workers=workers)
        for path in run_directory.glob("cache/links-*"):
            shutil.rmtree(path)
        output = directory / f"groups-{count}.csv"
        cells = measure_command("duplicates", run_directory, "--out", output, "--workers", workers)
        table = pyarrow.csv.read_csv(output).to_pydict()
        originals = [(name.split("/")[0], int(name.split("/")[1])) for name in table["id"]]
        originals = [(shard, row - (row % 20 == 1)) for shard, row in originals]
        correct_count = count_pairs(zip(table["group"], originals, strict=True))
        precision = correct_count / max(count_pairs(table["group"]), 1)
        yield f"{count:,}", [*cells, f"{correct_count / len(range(1, count, 20)):.3f}", f"{precision:.3f}"]


def measure_command(*arguments):
    """Return the wall time of a command, the CPU time of all its processes, and the peak memory of the largest."""
    start_time = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "hopool", *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, wait_status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(wait_status)
    assert process.returncode == 0
    durations = time.perf_counter() - start_time, usage.ru_utime + usage.ru_stime
    return [*(f"{seconds:.0f} s" for seconds in durations), f"{usage.ru_maxrss / 1000:,.0f} MB"]


def measure_growth(arguments):
    rows = iter_growth_rows(arguments.directory, arguments.counts, arguments.workers)
    print_table(["Time", "CPU time", "Largest process", "Recall", "Precision"], rows)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    directories = {"type": Path, "nargs": "+", "default": []}
    for name, function in (("tune", tune_threshold), ("report", report_accuracy)):
        command = commands.add_parser(name)
        command.add_argument("--tiles", type=Path, help="the Magnetic Tile Defect set")
        command.add_argument("--edited", **directories, help="images to make edited copies of")
        command.add_argument("--reoriented", **directories, help="the same, with mirrored or turned copies")
        command.add_argument("--objects", **directories, help="sets with a subdirectory for each object or shot")
        command.add_argument("--distinct", **directories, help="sets that are taken to have no copies")
        command.add_argument("--max-images", type=int, default=5000, help="of each edited or distinct set")
        command.set_defaults(function=function)
    command = commands.add_parser("cost")
    command.add_argument("source", type=Path, help="a directory for each class")
    command.add_argument("--presets", nargs="+", default=["default", "fast"])
    command.add_argument("--max-images", type=int, default=1000)
    command.add_argument("--set", action="append", metavar="KEY=VALUE")
    command.set_defaults(function=measure_cost)
    command = commands.add_parser("growth")
    command.add_argument("directory", type=Path, help="for the images and their indexes: 2.5 GB a million")
    command.add_argument("--workers", type=int, default=2)
    command.add_argument("--counts", type=int, nargs="+", default=[100_000, 1_000_000])
    command.set_defaults(function=measure_growth)
    options = parser.parse_args(arguments)
    options.function(options)


if __name__ == "__main__":
    main()
