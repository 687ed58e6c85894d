"""Read labels for a list of image ids, without writing the images."""

import json

import numpy as np

from hopool.data.labels.loading import find_labels, read_labels
from hopool.data.sources.catalogue import build_catalogue
from hopool.files import Location
from hopool.job.settings import DataSettings
from hopool.methods.classifiers.targets import to_dense_targets


def load_labels(directory, ids, files=None, **settings):
    """Write `files`, {path: bytes, text or JSON value}, and read the labels of a source with these ids."""
    for name, content in (files or {}).items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        text = content if isinstance(content, str | bytes) else json.dumps(content)
        (directory / name).write_bytes(text.encode() if isinstance(text, str) else text)
    root, data = Location.parse(directory), DataSettings(**settings)
    catalogue = build_catalogue(len(ids), id=ids, size=[1] * len(ids))
    return read_labels(root, catalogue, data, find_labels(root, data))


def load_table(directory, ids, content, name="t.csv", **settings):
    return load_labels(directory, ids, {name: content}, labels=str(directory / name), **settings)


def list_tags(labels):
    """Return the positive classes of each row, joined by semicolons."""
    return [";".join(np.array(labels.classes)[row > 0]) for row in to_dense_targets(labels.matrix)]


def map_tags(labels, ids):
    return dict(zip((ids[index] for index in labels.images), list_tags(labels), strict=True))


def list_splits(labels):
    return None if labels.sets is None else labels.sets.to_pylist()


def list_groups(labels):
    return None if labels.groups is None else labels.groups.tolist()
