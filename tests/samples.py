"""Small image collections cropped from scikit-image's photographs, and helpers that run jobs and read results."""

import csv
import io
import subprocess
import sys
import tarfile
from functools import cache

import numpy as np
import zarr
from PIL import Image
from skimage import data
from typer.testing import CliRunner

import hopool
from hopool.cli import app

CLASSES = ("brick", "grass", "moon")
TILE_ORDER = np.random.default_rng(0).permutation(64)
TINY_JOB = {
    "grid.steps": [6, 8],
    "grid.radii": [8, 12],
    "vocabulary.size": 24,
    "vocabulary.sample": 6000,
    "vocabulary.steps": 6,
    "adapt.layout": False,
    "adapt.companions": False,
}


def format_set_options(settings):
    return [argument for key, value in settings.items() for argument in ("--set", f"{key}={value}")]


@cache
def load_photograph(name):
    return getattr(data, name)()


def crop_texture(name, seed, side=64):
    top, left = np.random.default_rng([seed, len(name)]).integers(0, 300 - side, 2)
    return load_photograph(name)[top : top + side, left : left + side].copy()


def cut_texture_tile(name, index):
    """Return one of the 64 disjoint 64-pixel tiles of a 512-pixel photograph, so that no two are near-duplicates."""
    row, column = divmod(TILE_ORDER[index], 8)
    return load_photograph(name)[64 * row : 64 * (row + 1), 64 * column : 64 * (column + 1)].copy()


def encode_image(pixels, image_format="PNG", **options):
    buffer = io.BytesIO()
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(buffer, image_format, **options)
    return buffer.getvalue()


def save_image(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    return path


def write_textures(directory, count=12, classes=CLASSES, first=0):
    for name in classes:
        for index in range(first, first + count):
            save_image(directory / name / f"{name}{index:02}.png", cut_texture_tile(name, index))
    return directory


def write_tar(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as tar:
        for name, content in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content))


def run_tiny_job(source, output, settings=None, **options):
    return hopool.run(TINY_JOB, source, output, settings, quiet=True, **(options or {"workers": 0}))


def run_cli(*arguments, **options):
    return subprocess.run(
        [sys.executable, "-m", "hopool", *map(str, arguments)], capture_output=True, text=True, timeout=240, **options
    )


def invoke_cli(*arguments, exit_code=0):
    """Run a hopool command in this process, which is much faster than `run_cli`, and return its stdout."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result.stdout


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_stored_signatures(path):
    """Return the signatures by id, read with plain zarr."""
    group = zarr.open_group(str(path), mode="r")
    return dict(zip(group["id"][:], group["signature"][:], strict=True))


def get_run_signatures(run):
    values, ids = run.signatures()
    return dict(zip(ids, values.compute(scheduler="synchronous"), strict=True))


def get_stage_names(run):
    """Return the stages that the run's last command executed. Stages with cached results are absent."""
    return set(run.metrics["seconds"])


def get_test_ids(run):
    return set(run.predictions()["id"].to_pylist())


def assert_same_result(run, expected, tolerance=1e-4):
    actual_signatures = get_run_signatures(run)
    expected_signatures = get_run_signatures(expected)
    assert actual_signatures.keys() == expected_signatures.keys()
    for image_id, signature in expected_signatures.items():
        np.testing.assert_allclose(actual_signatures[image_id], signature, atol=tolerance, err_msg=image_id)
    actual_table = run.predictions()
    expected_table = expected.predictions()
    assert actual_table.select(["id", "prediction"]) == expected_table.select(["id", "prediction"])
    for name in expected.classes:
        np.testing.assert_allclose(actual_table[name], expected_table[name], atol=10 * tolerance, err_msg=name)


def start_cli(*arguments, **options):
    """Start a hopool command in a subprocess, with stderr piped."""
    return subprocess.Popen(
        [sys.executable, "-m", "hopool", *map(str, arguments)], stderr=subprocess.PIPE, text=True, **options
    )
