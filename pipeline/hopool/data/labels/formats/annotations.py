"""Build a table from annotated images, as annotation tools export them: tags by default, boxes on request."""

import cmath
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hopool.data.labels.formats.files import LabelFile
from hopool.data.labels.tables import LabelTable, build_column, format_list
from hopool.data.sources.columns import format_cell
from hopool.errors import RequestError

type Box = Sequence[float]  # left, top, right, bottom
BOX_COLUMNS = ("/left", "/top", "/right", "/bottom")


class Annotation(NamedTuple):
    label: str
    box: Box | None = None


class AnnotatedImage(NamedTuple):
    line: int
    name: str
    annotations: Sequence[Annotation] | None  # None if it is unlabelled; empty if it is negative for every class
    fields: Mapping[str, Any] = {}  # other columns, such as the split


def format_value(value: Any) -> str:
    """Return a JSON or Parquet value as a cell. Objects, and lists of them, stay JSON."""
    if isinstance(value, dict) or (isinstance(value, list) and value and isinstance(value[0], dict)):
        return json.dumps(value, default=str)
    return format_cell(value)


def build_record_table(
    name: str, records: Sequence[Mapping[str, Any]], lines: Iterable[int], **options: Any
) -> LabelTable:
    """Return a table with a column for each key of `records`. `options` are fields of `LabelTable`."""
    keys = dict.fromkeys(key for record in records for key in record)
    columns = {key: build_column([format_value(record.get(key)) for record in records]) for key in keys}
    return LabelTable(name, columns, np.fromiter(lines, int), **options)


def build_annotation_table(file: LabelFile, images: Iterable[AnnotatedImage], is_relative: bool = False) -> LabelTable:
    """Return a row for each image, or with `data.boxes` for each box. `is_relative` boxes are fractions of the size."""
    rows: list[dict[str, Any]] = []
    lines: list[int] = []
    for line, name, annotations, fields in images:
        if any(not format_cell(label) for label, _ in annotations or ()):
            raise RequestError(f"{file.name}: an annotation of {name!r} has an empty class name")
        row = {**fields, "/image": name}
        if file.data.boxes:
            boxes = [(label, box) for label, box in annotations or () if box is not None]
            rows += [row | {"/label": [label]} | dict(zip(BOX_COLUMNS, box, strict=True)) for label, box in boxes]
        else:
            rows.append(row | {"/label": None if annotations is None else [label for label, _ in annotations]})
        lines += [line] * (len(rows) - len(lines))
    if file.data.boxes and not rows:
        raise RequestError(f"data.boxes is true, but {file.name} has no boxes")
    settings = {
        "id_column": "/image",
        "label_column": "/label",
        "box_columns": BOX_COLUMNS if file.data.boxes else None,
    }
    options = {"settings": settings, "has_tag_rows": file.data.boxes, "has_relative_boxes": is_relative}
    return build_record_table(file.name, rows, lines, **options)


def choose_field(file: LabelFile, names: Iterable[str]) -> str:
    """Return the one of a file's label fields to use: `data.label_column`, or the only one."""
    names, requested = list(dict.fromkeys(names)), file.data.label_column
    if requested in names or (requested is None and len(names) == 1):
        return requested or names[0]
    if not names:
        raise RequestError(f"{file.name} has no annotations")
    raise RequestError(
        f"set data.label_column to one of the label fields of {file.name}: {format_list(map(repr, names))}"
    )


def convert_extent(left: float, top: float, width: float, height: float) -> Box:
    return left, top, left + width, top + height


def bound_points(coordinates: Sequence[float]) -> Box:
    """Return the box around the points x1, y1, x2, y2 ..."""
    return min(coordinates[::2]), min(coordinates[1::2]), max(coordinates[::2]), max(coordinates[1::2])


def rotate_box(box: Box, degrees: float, centre: complex) -> Box:
    """Return the box around `box` after a clockwise rotation about `centre`, which is x + iy."""
    rotation = cmath.rect(1, math.radians(degrees))
    corners = [(complex(x, y) - centre) * rotation + centre for x in box[::2] for y in box[1::2]]
    return bound_points([part for corner in corners for part in (corner.real, corner.imag)])
