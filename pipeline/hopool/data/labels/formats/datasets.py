"""The label files of four public data sets, each with its published split."""

__lazy_modules__ = ["scipy.io"]

import io
import re

import numpy as np
import pyarrow.compute as pc
from scipy.io import loadmat

from hopool.data.labels.formats.annotations import build_record_table
from hopool.data.labels.formats.files import LabelFile
from hopool.data.labels.tables import LabelTable
from hopool.errors import RequestError
from hopool.methods.numerics.arrays import Array

_SETTINGS = {"id_column": "/image", "label_column": "/label", "split_column": "/split"}


def _build_table(file: LabelFile, rows: list[tuple[str, str, str]]) -> LabelTable:
    records = [{"/image": image, "/label": label, "/split": split} for image, label, split in rows]
    return build_record_table(file.name, records, range(1, len(rows) + 1), settings=_SETTINGS)


def _read_words(file: LabelFile) -> list[list[str]]:
    return [line.split() for line in file.text.splitlines() if line.strip()] if file.version else []


def read_flowers(file: LabelFile) -> LabelTable:
    """Flowers-102: `imagelabels.mat`, and `setid.mat` beside it."""
    (labels,) = _read_variables(file, ["labels"])
    members = _read_variables(file.get_sibling("setid.mat"), ["trnid", "valid", "tstid"])
    with file.expect_format("Flowers-102 data"):
        splits = zip(("train", "val", "test"), members, strict=True)
        rows = [(f"image_{n:05}.jpg", str(labels[n - 1]), split) for split, numbers in splits for n in numbers]
    return _build_table(file, rows)


def _read_variables(file: LabelFile, names: list[str]) -> list[Array]:
    content = file.location.read_bytes()
    try:
        variables = loadmat(io.BytesIO(content or b""))
        return [variables[name].ravel().astype(int) for name in names]
    except Exception:  # SciPy raises many types of error for other files.
        raise RequestError(f"{file.location} is missing, or lacks Flowers-102's {', '.join(names)}") from None


def read_pets(file: LabelFile) -> LabelTable | None:
    """Oxford-IIIT Pets: `trainval.txt` and `test.txt`, with lines of `<breed>_<number>` and three class numbers."""
    train, test = _read_words(file), _read_words(file.get_sibling("test.txt"))
    if not (train and test and all(re.fullmatch(r"\w+_\d+( \d+){3}", " ".join(words)) for words in train + test)):
        return None
    names = [(words[0], split) for split, lines in (("train", train), ("test", test)) for words in lines]
    return _build_table(file, [(f"{name}.jpg", name.rpartition("_")[0], split) for name, split in names])


def read_cub(file: LabelFile) -> LabelTable | None:
    """CUB-200-2011: `train_test_split.txt` flags the training images among the `<class>/<image>` of `images.txt`."""
    paths = {words[0]: " ".join(words[1:]) for words in _read_words(file.get_sibling("images.txt"))}
    if not paths:
        return None
    with file.expect_format("CUB-200-2011 data"):
        flags = [(paths[number], {"1": "train", "0": "test"}[flag]) for number, flag in _read_words(file)]
    return _build_table(file, [(path, path.partition("/")[0], split) for path, split in flags])


def read_tiny_imagenet(file: LabelFile) -> LabelTable | None:
    """Tiny ImageNet: `val_annotations.txt` labels `val/images/`, and `train/` has class directories."""
    layout = file.source.layout
    if layout.splits is None:
        return None
    with file.expect_format("Tiny ImageNet data"):
        rows = [(words[0], words[1], "val") for words in _read_words(file)]
    train = np.flatnonzero(pc.equal(layout.splits, "train"))
    labelled = zip(layout.ids.take(train).to_pylist(), layout.classes.take(train).to_pylist(), strict=True)
    return _build_table(file, rows + [(image, label, "train") for image, label in labelled])
