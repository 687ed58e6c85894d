"""Describe how a source's labels were read."""

from dataclasses import replace

import numpy as np

from hopool.data.labels.columns import Columns
from hopool.data.labels.images import SourceImages
from hopool.data.labels.rows import Labels
from hopool.data.labels.tables import LabelTable, factorize_column, format_list
from hopool.methods.classifiers.regression import format_number


def add_summary(labels: Labels, table: LabelTable, columns: Columns, source: SourceImages) -> Labels:
    """Return `labels` with its `summary`, and with notes on the join. `table` still has its unmatched rows."""
    unmatched_lines = table.lines[table.images < 0]
    notes = list(table.notes)
    if table.has_labels:
        notes.append(f"{table.name}: {(table.images >= 0).sum():,} rows match an image")
    if len(unmatched_lines):
        notes.append(f"{len(unmatched_lines):,} rows match no image (lines {format_list(unmatched_lines)})")

    unit = "labelled" if labels.boxes is None else "labelled boxes"
    kind = f"in {len(labels.classes):,} {'concepts (any number for each)' if labels.multi_label else 'classes'}"
    if labels.is_regression:
        kind = f"with numbers between {format_number(labels.matrix.min())} and {format_number(labels.matrix.max())}"
    origin = columns.label.origin if columns.label else f"the concept columns of {table.name}"
    summary = [
        f"{_describe_samples(source)}: {len(labels.images):,} {unit}, {kind}, from {origin}",
        f"{_describe_groups(labels, columns)}; {_describe_split(labels, columns)}",
    ]
    if omissions := _list_omissions(labels, source, len(unmatched_lines)):
        summary.append(f"left out: {'; '.join(omissions)}")
    return replace(labels, summary=tuple(summary), notes=(*notes, *labels.notes))


def _describe_samples(source: SourceImages) -> str:
    description = f"{source.is_sample.sum():,} {'groups' if source.is_group_level else 'images'}"
    return f"{description} of {len(source.samples.files):,} files" if source.samples else description


def _describe_groups(labels: Labels, columns: Columns) -> str:
    if labels.groups is None or columns.group is None:
        return "no groups"
    is_grouped = labels.groups >= 0
    description = f"{np.count_nonzero(np.bincount(labels.groups[is_grouped])):,} groups, from {columns.group.origin}"
    return description if is_grouped.all() else f"{description} ({(~is_grouped).sum():,} images have none)"


def _describe_split(labels: Labels, columns: Columns) -> str:
    if labels.sets is None or columns.split is None:
        return "no given split"
    names, indices = factorize_column(labels.sets)
    sizes = (f"{name or 'blank'} ({count:,})" for name, count in zip(names, np.bincount(indices), strict=True))
    return f"given split: {format_list(sizes)}, from {columns.split.origin}"


def _list_omissions(labels: Labels, source: SourceImages, unmatched_count: int) -> list[str]:
    is_omitted = source.is_sample & (np.bincount(labels.images, minlength=len(source.ids)) == 0)
    omissions = []
    if is_omitted.any():
        for description, is_excluded in ("masks", source.layout.is_mask), ("copies", source.layout.is_copy):
            if len(indices := np.flatnonzero(is_omitted & is_excluded)):
                omissions.append(f"{len(indices):,} {description}, such as {source.ids[indices[0]].as_py()}")
                is_omitted[indices] = False
    if is_omitted.any():
        omissions.append(f"{is_omitted.sum():,} of {_describe_samples(source)} have no label")
    if unmatched_count:
        omissions.append(f"{unmatched_count:,} rows match no image")
    return omissions
