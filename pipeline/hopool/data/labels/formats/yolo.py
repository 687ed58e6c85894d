"""YOLO: class names in `data.yaml` or `classes.txt`, and a `.txt` file for each image with a line for each object."""

__lazy_modules__ = ["yaml"]

import re
from collections import defaultdict
from typing import Any

import numpy as np
import pyarrow.compute as pc
import yaml

from hopool.data.labels.formats.annotations import (
    AnnotatedImage,
    Annotation,
    bound_points,
    build_annotation_table,
    convert_extent,
)
from hopool.data.labels.formats.files import LabelFile
from hopool.data.labels.tables import LabelTable, build_column
from hopool.errors import RequestError
from hopool.methods.numerics.arrays import Array

PROBE_COUNT = 100


def read_yolo(file: LabelFile) -> LabelTable | None:
    source, directory = file.source, file.directory or ""
    indices = np.flatnonzero(np.array(pc.starts_with(source.ids, directory)) & ~source.layout.is_mask)
    ids = source.ids.take(indices).to_pylist()
    paths = [_get_label_path(image_id) for image_id in ids]
    is_yaml = file.location.name.lower().endswith((".yaml", ".yml"))
    # Other data sets have files of these names too.
    probes = source.root.read_many(paths[:: len(paths) // PROBE_COUNT + 1])
    if not any(re.match(rb"\W*\d+(\.0)?(\s+[-\d.e]+){4}", content or b"") for content in probes):
        return None
    with file.expect_format("YOLO data"):
        config = _parse_yaml(file) if is_yaml else {"names": file.text.strip().splitlines()}
        names = config["names"]
        names = dict(enumerate(names)) if isinstance(names, list) else {int(key): name for key, name in names.items()}
        splits = _find_splits(file, config)[indices]
    contents = source.root.read_many(paths)
    # An image without a file has no objects, unless most images of its directory lack one: then it is unlabelled.
    balances: defaultdict[str, int] = defaultdict(int)
    for path, content in zip(paths, contents, strict=True):
        balances[path.rpartition("/")[0]] += -1 if content is None else 1
    images: list[AnnotatedImage] = []
    has_splits = any(splits)
    for image_id, path, content, split in zip(ids, paths, contents, splits, strict=True):
        if (split or not has_splits) and (content is not None or balances[path.rpartition("/")[0]] > 0):
            annotations = _parse_objects(path, content or b"", names, config)
            images.append(AnnotatedImage(len(images) + 1, image_id[len(directory) :], annotations, {"split": split}))
    return build_annotation_table(file, images, is_relative=True)


def _parse_yaml(file: LabelFile) -> Any:
    try:
        return yaml.load(file.text, yaml.BaseLoader)  # Every value stays text, so a class may be named `no`.
    except yaml.YAMLError as error:
        raise RequestError(f"{file.name} is not valid YAML: {error}") from None


def _get_label_path(image_id: str) -> str:
    """The last `images` directory becomes `labels`. Without one, the file is beside the image."""
    return re.sub(r"^(.*/)?images/", r"\1labels/", image_id).rpartition(".")[0] + ".txt"


def _find_splits(file: LabelFile, config: dict[str, Any]) -> Array:
    """Return each image's split, or "". An entry is a directory, a text file of paths, or a list of those."""
    source = file.source
    splits = np.full(len(source.ids), "", object)
    for split in ("test", "val", "train"):  # An image that is in several splits counts as trained on.
        entries = config.get(split) or []
        for entry in [entries] if isinstance(entries, str) else entries:
            parts = [part for part in re.split(r"[/\\]", entry) if part.strip(".")]
            # An entry may be an absolute path on another machine, so its longest tail that exists counts.
            for tail in ("/".join(parts[start:]) for start in range(len(parts))):
                if len(indices := _find_entry_images(file, (file.directory or "") + tail)):
                    splits[indices] = split
                    break
    return splits


def _find_entry_images(file: LabelFile, path: str) -> Array:
    source = file.source
    if not path.endswith(".txt"):
        return np.flatnonzero(pc.starts_with(source.ids, f"{path}/"))
    lines = ((source.root / path).read_bytes() or b"").decode("utf-8-sig").splitlines()
    indices = source.matcher.match(build_column([line.strip() for line in lines]))
    return indices[indices >= 0]


def _parse_objects(path: str, content: bytes, names: dict[int, str], config: dict[str, Any]) -> list[Annotation]:
    """A line is a class index, then a box's centre and size (and keypoints or a score), or a polygon's points."""
    annotations = []
    for number, line in enumerate(content.decode("utf-8-sig", "replace").splitlines(), 1):
        if not line.strip():
            continue
        try:
            index, *values = map(float, line.split())
            x, y, width, height = values[:4]
            name = names[int(index)]
        except (ValueError, KeyError, OverflowError):
            raise RequestError(
                f"line {number} of {path} is not one of the {len(names)} class indices followed by coordinates"
            ) from None
        is_polygon = len(values) > 5 and "kpt_shape" not in config
        box = bound_points(values) if is_polygon else convert_extent(x - width / 2, y - height / 2, width, height)
        annotations.append(Annotation(name, box))
    return annotations
