"""The demo, and its collection: patches of the photographs that scikit-image ships."""

__lazy_modules__ = ["hopool.api.collection", "hopool.api.training", "hopool.reports.terminal"]

import os
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Unpack

import numpy as np
from PIL import Image
from skimage import data

from hopool.api.collection import duplicates, suggest
from hopool.api.training import index, run
from hopool.errors import raise_as_request_error
from hopool.execution.dispatch import ExecutionOptions
from hopool.files import Location
from hopool.reports.terminal import format_counts, format_duplicates, format_run
from hopool.store.directories import OutputDirectory

PHOTOGRAPHS = {
    "brick": data.brick,
    "cat": data.chelsea,
    "coins": data.coins,
    "galaxies": data.hubble_deep_field,
    "grass": data.grass,
    "gravel": data.gravel,
    "moon": data.moon,
    "tissue": data.immunohistochemistry,
}
PATCH_SIDE = 64
DEMO_IMAGES_PER_CLASS = 24
ROUNDS = ("labels.csv", 24, False), ("more.csv", 8, False), ("test.csv", 64, True)  # table, count, is_test


def write_patches(directory: str | os.PathLike[str], per_class: int = 30) -> Path:
    """Write `<directory>/{train,test}/<class>/000.png` and so on, and return the directory.

    Training patches come from the left half of each photograph and test patches from the right, so they never overlap.
    """
    rng = np.random.default_rng(0)
    for class_name, load_photograph in PHOTOGRAPHS.items():
        photograph = Image.fromarray(load_photograph()).convert("RGB")
        half_width = photograph.width // 2
        for split, offset in (("train", 0), ("test", half_width)):
            class_directory = Path(directory, split, class_name)
            class_directory.mkdir(parents=True, exist_ok=True)
            for number in range(per_class):
                left = offset + int(rng.integers(half_width - PATCH_SIDE + 1))
                top = int(rng.integers(photograph.height - PATCH_SIDE + 1))
                patch = photograph.crop((left, top, left + PATCH_SIDE, top + PATCH_SIDE))
                patch.save(class_directory / f"{number:03}.png")
    return Path(directory)


def run_demo(out: str, **options: Unpack[ExecutionOptions]) -> Iterator[str]:
    """Run the loop of index, suggest and run in the directory `out`, and yield lines that describe each step."""
    directory = Location.parse(out)
    source = str(_copy_patches_into_run(directory))
    attached: ExecutionOptions = {**options, "detach": False}
    yield from ("index:", *format_counts(index("default", source, out, **attached)))
    attached["quiet"] = True
    if not options.get("scheduler"):  # Only encoding is worth the start of a local cluster.
        attached |= {"workers": 0, "memory": None}
    yield from ("duplicates:", *format_duplicates(duplicates(out, str(directory / "groups.csv"), **attached)))
    tables = []
    for name, count, is_test in ROUNDS:
        tables.append(table := directory / name)
        if not table.get_version():
            fill_in_labels(table, suggest(out, count, str(table), random=is_test, **attached)["ids"])
        yield f"suggest{' --random' * is_test}: {count} images in {table}, labelled by their directories; run:"
        attached["detach"] = is_test and options.get("detach", False)
        if result := run("default", source, out, {"data.labels": list(map(str, tables))}, **attached):
            yield from format_run(result)[: None if is_test else 1]


def _copy_patches_into_run(run_directory: Location) -> Location:
    """Write the demo's collection into its run directory, where workers and later commands can read it."""
    output, collection = OutputDirectory(run_directory, "run"), run_directory / "cache/demo"
    with raise_as_request_error(), TemporaryDirectory(prefix="hopool-demo-") as directory:
        output.check_usable()
        output.ensure_marker()
        patches = write_patches(directory, DEMO_IMAGES_PER_CLASS) / "train"
        for path in sorted(patches.rglob("*.png")):
            file = collection / path.relative_to(patches).as_posix()
            if file.read_bytes() != path.read_bytes():
                file.write_bytes(path.read_bytes())
    return collection


def fill_in_labels(table: Location, ids: list[str]) -> None:
    """Label each image with the name of its directory, as a person would on the table's page."""
    table.write_bytes("".join(["id,label\n", *(f"{name},{name.partition('/')[0]}\n" for name in ids)]).encode())
