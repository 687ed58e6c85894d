"""Build `Labels` from a joined table and its chosen columns: one row for each labelled image or box."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from hopool.data.labels.columns import DIRECTORIES, Columns
from hopool.data.labels.flags import build_matrix_from_flags
from hopool.data.labels.groups import encode_groups
from hopool.data.labels.images import SourceImages
from hopool.data.labels.names import build_matrix_from_names, find_labelled_cells
from hopool.data.labels.numbers import is_numeric_target, parse_targets
from hopool.data.labels.tables import LabelTable, NoLabelsError, factorize_column, format_list, is_filled, match_cells
from hopool.data.labels.unlabelled import UnlabelledImages
from hopool.errors import RequestError
from hopool.job.fingerprints import combine_hashes
from hopool.job.settings import DataSettings
from hopool.methods.classifiers.metrics import Interpolation
from hopool.methods.classifiers.targets import POSITIVE, UNKNOWN, Task
from hopool.methods.numerics.arrays import Array

MAX_UNKNOWN_CELLS = 100_000_000


@dataclass(frozen=True)
class Labels:
    """A row for each labelled image, or for each labelled box. An image with no row is unknown, never negative."""

    images: Array  # indices into the catalogue
    matrix: sparse.csr_matrix  # (rows, classes), or for regression float (rows, 1)
    classes: list[str]
    boxes: Array | None = None  # (rows, 4): left, top, right, bottom
    groups: Array | None = None  # group indices; -1 for none
    sets: pa.Array | None = None  # each row's name in a given split
    multi_label: bool = False
    notes: tuple[str, ...] = ()  # details that `summary` omits
    ap: Interpolation = "step"  # the average precision that the format's benchmark uses
    group_hashes: Array | None = None  # uint64 hash of the normalized group name; 0 for none
    summary: tuple[str, ...] = ()  # how the source was read, in two or three lines
    unlabelled: UnlabelledImages | None = None

    @property
    def is_regression(self) -> bool:
        return self.matrix.dtype.kind == "f"

    @property
    def task(self) -> Task:
        return "regression" if self.is_regression else "multi_label" if self.multi_label else "multi_class"

    def take(self, rows: Array) -> Self:
        """Return the labels of the rows at the indices `rows`."""
        arrays = {name: getattr(self, name) for name in ("images", "boxes", "groups", "group_hashes")}
        taken = {name: array[rows] for name, array in arrays.items() if array is not None}
        sets = None if self.sets is None else self.sets.take(rows)
        return replace(self, matrix=self.matrix[rows], sets=sets, **taken)


def build_labels(table: LabelTable, columns: Columns, source: SourceImages, data: DataSettings) -> Labels:
    """Return the labels in catalogue order, without the rows that have no label or that conflict."""
    rows, notes = np.arange(len(table.lines)), []
    is_literal = columns.label is not None and columns.label.origin == DIRECTORIES
    numbers = None
    if data.task == "regression" and (data.multi_label or not columns.label):
        raise RequestError("data.task = regression predicts one column of numbers: set data.label_column")
    if columns.label:
        cells = columns.label.cells
        is_labelled = ~match_cells(cells, "^(unlabell?ed)?$")
        if is_numeric_target(cells, data, is_literal):
            numbers = parse_targets(pc.if_else(is_labelled, cells, ""), table, data)
            is_labelled = ~np.isnan(numbers)
        elif not is_literal:
            is_labelled = find_labelled_cells(cells, data)
        rows = rows[is_labelled]
        if not is_literal and (markers := cells.filter(~is_labelled & is_filled(cells))):
            values = format_list(map(repr, markers.unique().to_pylist()))
            notes.append(f"{len(markers):,} rows have a missing value ({values}); data.unknown_labels overrides this")
    boxes = _parse_boxes(table.take(rows), columns.box, source) if columns.box else None
    if boxes is not None and (is_empty := (boxes[:, 2:] <= np.maximum(boxes[:, :2], 1)).any(axis=1)).any():
        if "box_columns" not in table.settings:
            raise RequestError(
                f"line {table.lines[rows[is_empty][0]]}: the box is empty; "
                "data.box_columns are left, top, right, bottom in pixels"
            )
        notes.append(f"{is_empty.sum():,} boxes are under one pixel wide or high, and are left out")
        rows, boxes = rows[~is_empty], boxes[~is_empty]
    if not len(rows) and is_literal:
        raise NoLabelsError(
            f"{source.root} has no labels: use class directories (<class>/<image>), set data.labels to a label file, "
            "or set data.path_pattern to take labels from the paths; to start with no labels, use hopool index"
        )
    if not len(rows):
        raise RequestError(f"no row of {table.name} has both an image and a label")

    table, images = table.take(rows), table.images[rows]
    has_repeated_images = bool(np.bincount(images).max() > 1)
    if columns.label and numbers is not None:
        matrix, classes = sparse.csr_matrix(numbers[rows, None]), [columns.label.name or "value"]
    elif columns.label:
        cells = columns.label.cells.take(rows)
        matrix, classes = build_matrix_from_names(cells, data, is_literal, has_repeated_images)
    else:
        classes = columns.concepts
        matrix = build_matrix_from_flags({name: table.columns[name] for name in classes}, table.lines, data)
    labels = Labels(images, matrix, classes, boxes, sets=columns.split and columns.split.cells.take(rows), ap=table.ap)
    if columns.group and is_filled(cells := columns.group.cells.take(rows)).any():
        groups, hashes = encode_groups(cells)
        labels = replace(labels, groups=groups, group_hashes=hashes)
    if has_repeated_images or table.presence_column:
        labels, is_conflicting = _merge_repeated_rows(labels, table, data)
        notes += _report_conflicts(table, is_conflicting)
    return _finalize_labels(replace(labels, notes=tuple(notes)), data)


def _parse_numbers(table: LabelTable, name: str) -> Array:
    cells = table.columns[name]
    # 1,200 may be 1200 or 1.2.
    is_valid = match_cells(cells, r"^-?\d{1,8}([.,]\d*)?(e-\d+|e\+?0?[0-4])?$")
    is_valid &= ~match_cells(cells, r"^[1-9]\d?,\d{3}$")
    if not is_valid.all():
        row = is_valid.argmin()
        raise RequestError(f"line {table.lines[row]}: {name} is {cells[row].as_py()!r}, not a plain number")
    return np.array(pc.replace_substring(cells, ",", ".").cast(pa.float64()))


def _parse_boxes(table: LabelTable, names: list[str], source: SourceImages) -> Array:
    edges = np.stack([_parse_numbers(table, name) for name in names], axis=1)
    scales = np.tile(source.read_sizes(table.images), 2) if table.has_relative_boxes else 1
    return (edges * scales).round().astype(np.int32)


def _merge_repeated_rows(labels: Labels, table: LabelTable, data: DataSettings) -> tuple[Labels, Array]:
    """Return one row for each image and box, and a mask of the input rows that were dropped for conflicting."""
    keys = combine_hashes(labels.images.astype(np.uint64), 0, *(() if labels.boxes is None else labels.boxes.T))
    _, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
    differs = np.zeros(len(keys), bool)
    for values in (labels.groups, None if labels.sets is None else factorize_column(labels.sets)[1]):
        if values is not None:
            differs |= values != values[firsts][inverse]
    merged = labels.take(firsts)
    if (
        (data.multi_label or table.has_tag_rows)
        and not labels.is_regression
        and not (labels.matrix.data == UNKNOWN).any()
    ):
        members = sparse.csr_matrix((np.ones(len(keys), np.int32), (inverse, np.arange(len(keys)))))
        merged = replace(merged, matrix=_combine_tags(members, labels.matrix, table, data))
    else:
        differs |= (labels.matrix != merged.matrix[inverse]).getnnz(axis=1) > 0
    is_consistent = np.bincount(inverse, differs) == 0
    return merged.take(np.flatnonzero(is_consistent)), ~is_consistent[inverse]


def _combine_tags(
    members: sparse.csr_matrix, tags: sparse.csr_matrix, table: LabelTable, data: DataSettings
) -> sparse.csr_matrix:
    """Return the union of each image's tags. Where the table lists negatives, the tags that it omits are unknown."""
    is_present = _parse_numbers(table, table.presence_column) > 0 if table.presence_column else None
    if is_present is None or is_present.all():
        return (members @ tags > 0).astype(np.int8)
    positives = (members[:, is_present] @ tags[is_present] > 0).astype(np.int8)
    if data.blank == "negative":
        return positives
    if np.prod(positives.shape) > MAX_UNKNOWN_CELLS:
        raise RequestError(
            f"{table.name} has {positives.shape[0]:,} images and {positives.shape[1]:,} tags, over the limit of "
            f"{MAX_UNKNOWN_CELLS:,} pairs that may be unknown: keep fewer tags, or set data.blank = negative"
        )
    return positives + UNKNOWN * sparse.csr_matrix(~(members @ tags > 0).toarray(), dtype=np.int8)


def _report_conflicts(table: LabelTable, is_conflicting: Array) -> list[str]:
    lines = table.lines[is_conflicting]
    if len(lines) > max(10, len(table.lines) // 5) or is_conflicting.all():
        raise RequestError(
            f"{len(lines):,} rows of {table.name} give one image different labels (lines {format_list(lines, 6)}): "
            "set data.multi_label = true if each row is one tag, or data.box_columns if each is a box"
        )
    return [f"{len(lines):,} rows conflict and are left out (lines {format_list(lines)})"] if len(lines) else []


def _finalize_labels(labels: Labels, data: DataSettings) -> Labels:
    """Sort the rows, drop rows with no known value and classes with no positive row, and set `multi_label`."""
    known = np.flatnonzero(((labels.matrix == UNKNOWN).getnnz(axis=1) < len(labels.classes)) | labels.is_regression)
    edges = () if labels.boxes is None else tuple(labels.boxes[known].T)
    labels = labels.take(known[np.lexsort((*edges, labels.images[known]))])
    if labels.is_regression:
        return labels
    is_single = bool((labels.matrix.getnnz(axis=1) == 1).all() and (labels.matrix.data == POSITIVE).all())
    if data.multi_label is False and not is_single:
        raise RequestError("data.multi_label is false, but some images have no class or several")
    is_used = (labels.matrix == POSITIVE).getnnz(axis=0) > 0
    names = np.array(labels.classes, object)
    notes = [] if is_used.all() else [f"left out for having no positive image: {format_list(names[~is_used])}"]
    return replace(
        labels,
        matrix=labels.matrix[:, np.flatnonzero(is_used)],
        classes=names[is_used].tolist(),
        multi_label=bool(data.multi_label) or not is_single,
        notes=(*labels.notes, *notes),
    )
