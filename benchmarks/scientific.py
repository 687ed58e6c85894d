"""Measure channels, groups, tiles and regression. docs/scientific.md names each data set's home.

python benchmarks/scientific.py baseline RUN                  a guide's run, beside a baseline on the same splits
python benchmarks/scientific.py defects DIRECTORY             tiles against shrinking, with a defect in one cell of 64
python benchmarks/scientific.py tile-cost DIRECTORY           one image's tiles against the same pixels as files
python benchmarks/scientific.py gigapixels DIRECTORY          memory and time for a mostly empty slide
python benchmarks/scientific.py scaling DIRECTORY             groups, channels and regression at two sizes
"""

import timing  # isort: skip

import argparse
import json
import resource
import time
from pathlib import Path

import imagecodecs
import numpy as np
import tifffile
from PIL import Image, ImageDraw
from scipy.ndimage import gaussian_filter
from sklearn.linear_model import RidgeCV
from sklearn.metrics import mean_absolute_error, r2_score, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import hopool
from hopool.data.labels.loading import find_labels, read_labels
from hopool.data.sources.catalogue import list_source
from hopool.data.sources.samples import index_samples
from hopool.files import Location

OPTIONS = {"workers": 0, "quiet": True}
QUANTILES = (0.1, 0.5, 0.9, 0.99)


def measure_cpu_time(function, *arguments, **options):
    start_time = time.process_time()
    function(*arguments, **options)
    return time.process_time() - start_time


def compute_intensity_features(files):
    """Return each channel's quantiles, mean, deviation and mean gradient, and the correlations between channels."""
    images = [Image.open(file) for file in files]
    for image in images:
        image.draft(None, (400, 400))
    planes = np.dstack([np.asarray(image.convert("RGB" if len(files) == 1 else "F"), float) for image in images])
    values = planes.reshape(-1, planes.shape[2])
    correlations = np.corrcoef(values.T)[np.triu_indices(planes.shape[2], 1)]
    gradients = np.abs(np.diff(planes, axis=0)).mean(axis=(0, 1))
    return np.r_[np.quantile(values[::7], QUANTILES, 0).ravel(), values.mean(0), values.std(0), gradients, correlations]


def compare_with_baseline(directory, _):
    """The baseline is ridge regression on `compute_intensity_features`, averaged over each group's images."""
    run, data = hopool.load(directory), hopool.load_job(json.loads((directory / "job.json").read_text())).data
    root = Location(json.loads((directory / "run.json").read_text())["source"])
    catalogue = list_source(root, data=data).images
    labels = read_labels(root, catalogue, data, find_labels(root, data))
    samples = index_samples(catalogue["id"].combine_chunks(), data)
    paths = np.array([f"{root}/{name}" for name in catalogue["id"].to_pylist()])[samples.files]
    features = []
    for sample in labels.images:
        span = slice(*samples.offsets[sample : sample + 2])
        images = [paths[span][samples.images[span] == image] for image in np.unique(samples.images[span])]
        features.append(np.mean(list(map(compute_intensity_features, images)), axis=0))
    features, values = np.nan_to_num(features), labels.matrix.toarray()[:, -1].astype(float)
    table, ids = run.predictions(), samples.ids.take(labels.images).to_pylist()
    rows = np.array([ids.index(name) for name in table["id"].to_pylist()])
    folds = np.array(table["split"]) if "split" in table.column_names else np.zeros(len(rows))
    predictions = {name: np.zeros(len(rows)) for name in ("intensity statistics", "constant")}
    for is_test in (folds == fold for fold in np.unique(folds)):
        train = np.setdiff1d(np.arange(len(ids)), rows[is_test])
        model = make_pipeline(StandardScaler(), RidgeCV(np.logspace(-2, 4, 13))).fit(features[train], values[train])
        predictions["intensity statistics"][is_test] = model.predict(features[rows[is_test]])
        predictions["constant"][is_test] = values[train].mean()
    if labels.is_regression:
        predictions["hopool"] = np.array(table["prediction"])
    else:  # The decision between two classes follows the difference of their scores.
        predictions["hopool"] = np.subtract(table[labels.classes[1]], table[labels.classes[0]])
    metrics = {"MAE": mean_absolute_error, "R2": r2_score} if labels.is_regression else {"ROC AUC": roc_auc_score}

    def average_folds(metric, scores):
        return np.mean([metric(values[rows[folds == fold]], scores[folds == fold]) for fold in np.unique(folds)])

    timing.print_table(
        metrics,
        (
            (name, [f"{average_folds(m, scores):,.2f}" for m in metrics.values()])
            for name, scores in predictions.items()
        ),
    )
    print(f"\n{len(rows)} tested groups; interval coverage: {run.metrics.get('coverage')}")


def make_surface(rng, shape):
    """Return blurred noise, whose grain and brightness vary between calls."""
    noise = gaussian_filter(rng.standard_normal(shape, np.float32), rng.uniform(1.5, 2.5))
    return (rng.uniform(110, 150) + 20 * noise / noise.std()).clip(0, 255).astype(np.uint8)


def add_weave(rng, cell):
    """Add a grating of 4 to 7 pixels, with half the deviation of the surface."""
    angle, period = rng.uniform(0, np.pi), rng.uniform(4, 7)
    phases = np.tensordot([np.cos(angle), np.sin(angle)], np.indices(cell.shape), 1) * 2 * np.pi / period
    return (cell + 14 * np.sin(phases)).clip(0, 255)


def add_scratches(rng, cell):
    """Draw three dark lines, one pixel wide."""
    image = Image.fromarray(cell)
    for ends in rng.uniform(0.3, 0.7, (3, 4)) * len(cell):
        ImageDraw.Draw(image).line(ends.tolist(), fill=70)
    return np.asarray(image)


DEFECTS = {"weave": add_weave, "scratches": add_scratches}


def write_surfaces(directory, count, side, add_defect=add_weave):
    """Write `count` images. Half have a defect in one of 8 x 8 cells; return the top left corners of those."""
    rng, corners = np.random.default_rng(0), {}
    for index in range(count):
        name = f"{('good', 'defect')[index % 2]}/{index}.tif"
        pixels = make_surface(rng, (side, side))
        if index % 2:
            left, top = corners[name] = rng.integers(0, 8, 2) * side // 8
            cell = pixels[top : top + side // 8, left : left + side // 8]
            cell[:] = add_defect(rng, cell)
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(directory / name, pixels, tile=(256, 256))
    return corners


def measure_defects(directory, arguments):
    source, settings = directory / "images", {"split.test_fraction": 0.4}
    corners = write_surfaces(source, arguments.count, arguments.side, DEFECTS[arguments.defect])
    shrunk = hopool.run("fast", source, directory / "shrunk", settings | {"adapt.tiles": False}, **OPTIONS)
    tiled = hopool.run("fast", source, directory / "adapted", settings, **OPTIONS)
    print(f"shrunk: {shrunk.metrics['accuracy']:.1%} of {shrunk.metrics['n_test']}")
    print(f"adapted, image.tile_size = {tiled.job.image.tile_size}: {tiled.metrics['accuracy']:.1%}")
    if tiled.job.image.tile_size:
        tested = tiled.predictions()["id"].to_pylist()
        names, hit_count = [name for name in tested if name in corners][:10], 0
        for name in names:
            hopool.predict(tiled, source / name, directory / "p.csv", tiles=directory / "t.csv", **OPTIONS)
            tiles = np.loadtxt(directory / "t.csv", delimiter=",", skiprows=1, usecols=range(1, 6))
            box = tiles[tiles[:, 4].argmax(), :4]
            hit_count += (box[:2] < corners[name] + arguments.side // 8).all() and (corners[name] < box[2:]).all()
        print(f"the highest-scoring tile overlaps the defect in {hit_count} of {len(names)} images")


def train_small_model(directory, settings):
    write_surfaces(directory / "training", 8, 256)
    small = {"adapt.layout": False, "split.test_fraction": 0}
    return hopool.run("fast", directory / "training", directory / "run", small | settings, **OPTIONS)


def measure_tile_cost(directory, arguments):
    run, rng = train_small_model(directory, {}), np.random.default_rng(0)
    for index, rows in enumerate([arguments.side // 256 * factor for factor in (1, 1, 10)]):
        pixels, source = make_surface(rng, (256 * rows, 2048)), directory / str(index)
        (source / "files").mkdir(parents=True)
        tifffile.imwrite(source / "image.tif", pixels, tile=(256, 256), compression="zlib")
        for number, tile in enumerate(pixels.reshape(-1, 256, 8, 256).swapaxes(1, 2).reshape(-1, 256, 256)):
            tifffile.imwrite(source / f"files/{number}.tif", tile, compression="zlib")
        files = measure_cpu_time(hopool.predict, run, source / "files", source / "files.csv", **OPTIONS)
        tiling = {"image.tile_size": 256}
        tiles = measure_cpu_time(hopool.predict, run, source / "image.tif", source / "image.csv", tiling, **OPTIONS)
        if index:  # The first round loads the kernels.
            print(f"{8 * rows} tiles: {tiles:.1f} s; as files: {files:.1f} s; ratio {tiles / files:.2f}")


def measure_gigapixels(directory, arguments):
    """One in 1,000 of the slide's JPEG tiles has texture, and the others are noisy glass."""
    run, rng = train_small_model(directory, {"image.tile_size": 512}), np.random.default_rng(0)
    count = round((arguments.gigapixels * 1e9) ** 0.5 / 512)
    glass, tissue = rng.normal(240, 1.5, (512, 512)).astype(np.uint8), make_surface(rng, (512, 512))
    encoded = [imagecodecs.jpeg_encode(np.dstack([tile] * 3), level=70) for tile in (glass, tissue)]
    tiles = (encoded[index % 1000 == 0] for index in range(count**2))
    layout = {"shape": (512 * count, 512 * count, 3), "dtype": "u1", "tile": (512, 512), "compression": "jpeg"}
    tifffile.imwrite(directory / "slide.tif", tiles, bigtiff=True, **layout)
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    outputs = directory / "slide.tif", directory / "p.csv"
    hopool.predict(run, *outputs, tiles=directory / "t.csv", workers=2, memory="2GB", quiet=True)
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    scored_count = len((directory / "t.csv").read_text().splitlines()) - 1
    print(f"{(512 * count) ** 2 / 1e9:.2f} gigapixels: {scored_count} of {count**2:,} tiles scored")
    seconds = usage.ru_utime + usage.ru_stime - before.ru_utime - before.ru_stime
    print(f"workers: {seconds:.0f} CPU-seconds, at most {usage.ru_maxrss / 1024:.0f} MiB each")


def measure_scaling(directory, arguments):
    """Each well has two sites of three channels, and a number."""
    rng = np.random.default_rng(0)
    settings = {"data.path_pattern": r"(?P<group>\d+)_s\d_w(?P<channel>\d)", "data.label_level": "group"}
    settings |= {"data.labels": "wells.csv", "data.task": "regression", "adapt.layout": False}
    for index, count in enumerate([16, arguments.count, 10 * arguments.count]):
        (source := directory / str(index)).mkdir(parents=True)
        for well, site, channel in np.ndindex(count, 2, 3):
            tifffile.imwrite(source / f"{well}_s{site}_w{channel}.tif", make_surface(rng, (64, 64)) * np.uint16(9))
        (source / "wells.csv").write_text("well,dose\n" + "".join(f"{well},{rng.random()}\n" for well in range(count)))
        seconds = measure_cpu_time(hopool.run, "fast", source, directory / f"run-{index}", settings, **OPTIONS)
        if index:
            print(f"{count:,} wells, {6 * count:,} files: {seconds:.1f} CPU-seconds")


MEASUREMENTS = {
    "baseline": compare_with_baseline,
    "defects": measure_defects,
    "tile-cost": measure_tile_cost,
    "gigapixels": measure_gigapixels,
    "scaling": measure_scaling,
}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measurement", choices=MEASUREMENTS)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--count", type=int, default=100, help="images or wells")
    parser.add_argument("--defect", choices=DEFECTS, default="weave")
    parser.add_argument("--side", type=int, default=1600)
    parser.add_argument("--gigapixels", type=float, default=10)
    arguments = parser.parse_args(argv)
    MEASUREMENTS[arguments.measurement](arguments.directory, arguments)


if __name__ == "__main__":
    main()
