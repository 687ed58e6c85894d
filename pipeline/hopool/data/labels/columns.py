"""Choose the label, group and split of each row: from a setting, else from the table, else from the image's path."""

import re
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hopool.data.labels import groups
from hopool.data.labels.flags import contains_flags
from hopool.data.labels.images import SourceImages
from hopool.data.labels.layouts import SPLIT_ALIASES, extract_pattern_columns
from hopool.data.labels.tables import (
    LABEL_NAMES,
    NONE,
    SPLIT_NAMES,
    Column,
    LabelTable,
    build_column,
    factorize_column,
    format_list,
    is_filled,
    match_cells,
)
from hopool.errors import RequestError
from hopool.job.settings import DataSettings

DIRECTORIES, PATH_PATTERN = "the directory names", "data.path_pattern"
_ROW_INDEX = re.compile(r"column 1|Unnamed: 0(\.\d)?|index|__index_level_0__|\.\.\.1")


@dataclass(frozen=True)
class Columns:
    label: Column | None  # None if there is a column for each concept
    concepts: list[str]
    group: Column | None
    split: Column | None
    box: list[str]


def choose_columns(table: LabelTable, source: SourceImages, data: DataSettings) -> Columns:
    """Choose the columns of a joined table whose rows all have an image."""
    chosen = _extract_pattern_columns(table, source, data)
    free = [name for name in table.columns if not name.startswith("/") and name != table.presence_column]
    free = [name for name in free if is_filled(table.columns[name]).any() and not _is_row_index(table, name)]

    def reserve_column(requested: str, key: str) -> str:
        name = table.get_column_name(requested, f"data.{key}")
        if name in free:
            free.remove(name)
        return name

    for role in ("label", "group", "split"):
        requested = getattr(data, f"{role}_column")
        uses_pattern = role in chosen and (requested == role or f"{role}_column" in table.settings)
        if requested not in (None, NONE, groups.SUBDIRECTORY) and not uses_pattern:
            chosen[role] = table.get_column(reserve_column(requested, f"{role}_column"))
    concepts = [reserve_column(name, "concept_columns") for name in data.concept_columns]
    box = [reserve_column(name, "box_columns") for name in data.box_columns or ()]
    needs_label = table.has_labels and "label" not in chosen and not concepts

    if (split_name := _find_split_column(table, free)) and (len(free) > 1 or not needs_label):
        chosen.setdefault("split", table.get_column(reserve_column(split_name, "split_column")))
    group_names = groups.list_group_columns(table, free, needs_label)
    if needs_label:
        label_name, concepts = _find_label_columns(
            table, [name for name in free if name not in group_names], free, data
        )
        free = [name for name in free if name not in concepts]
        if label_name:
            chosen["label"] = table.get_column(reserve_column(label_name, "label_column"))
    elif not concepts and "label" not in chosen:
        chosen["label"] = Column(DIRECTORIES, source.layout.classes.take(table.images))

    label = chosen.get("label")
    group = None if data.group_column == NONE else chosen.get("group")
    if data.group_column == groups.SUBDIRECTORY:
        group = _get_subdirectories(table, source, label)
    elif data.group_column is None and source.is_group_level:  # A patient may have several labelled slides.
        group = groups.combine_group_columns(table, [name for name in group_names if name in free]) or group
    elif data.group_column is None and not group:
        group = _find_groups(table, source, label, [name for name in group_names if name in free], free)
    split = None if data.split_column == NONE else _resolve_split(table, source, chosen.get("split"))
    return Columns(label, concepts, group, split, box)


def _extract_pattern_columns(table: LabelTable, source: SourceImages, data: DataSettings) -> dict[str, Column]:
    columns = {}
    ids = source.ids.take(table.images) if data.path_pattern else source.ids

    def read_all(name: str) -> pa.Array:
        return extract_pattern_columns(source.ids, data.path_pattern)[name]

    for name, cells in extract_pattern_columns(ids, data.path_pattern).items():
        if len(ids) and not is_filled(cells).any():
            raise RequestError(
                f"the group {name!r} of data.path_pattern matches no id; ids look like {ids[0].as_py()!r}"
            )
        columns[name] = Column(PATH_PATTERN, cells, partial(read_all, name))
    return columns


def _is_row_index(table: LabelTable, name: str) -> bool:
    """pandas and R write each row's number in a first column."""
    cells = table.columns[name]
    return bool(_ROW_INDEX.fullmatch(name) and match_cells(cells, r"^\d+$").all() and len(cells.unique()) == len(cells))


def _find_split_column(table: LabelTable, free: list[str]) -> str | None:
    """Return a column that is named for the split and holds one, or that holds only splits."""
    named = [name for name in table.find_columns(SPLIT_NAMES) if name in free]
    labels = table.find_columns(LABEL_NAMES)
    others = [name for name in free if name not in labels and table.columns[name][0].as_py().lower() in SPLIT_ALIASES]
    for name in [*named, *others]:
        splits = {SPLIT_ALIASES.get(value.lower()) for value in table.columns[name].unique().to_pylist()}
        if any(splits) if name in named else all(splits):
            return name
    return None


def _resolve_split(table: LabelTable, source: SourceImages, column: Column | None) -> Column | None:
    if column:
        values, indices = factorize_column(pc.utf8_lower(column.cells))
        return column._replace(cells=build_column([SPLIT_ALIASES.get(value, value) for value in values]).take(indices))
    splits = source.layout.splits
    return None if splits is None else Column(DIRECTORIES, splits.take(table.images), lambda: splits)


def _find_label_columns(
    table: LabelTable, candidates: list[str], free: list[str], data: DataSettings
) -> tuple[str | None, list[str]]:
    """Return the label column, or the concept columns."""
    if data.group_column == NONE:
        candidates = candidates or free
    named = [name for name in table.find_columns(LABEL_NAMES) if name in candidates]
    if len(named or candidates) == 1:
        return (named or candidates)[0], []
    if candidates and not named and all(contains_flags(table.columns[name]) for name in candidates):
        return None, candidates
    raise RequestError(
        f"cannot tell which column of {table.name} holds the labels: set data.label_column or data.concept_columns; "
        f"the candidates are {format_list(map(repr, named or candidates or table.columns)) or 'none'}"
    )


def _find_groups(
    table: LabelTable, source: SourceImages, label: Column | None, group_names: list[str], free: list[str]
) -> Column | None:
    if group := groups.combine_group_columns(table, group_names):
        return group
    labels = label.cells if label else None
    class_count = len(labels.unique()) if labels else 1
    if group := groups.find_named_groups(source.ids, table.images, class_count):
        return group
    groups.reject_ambiguous_columns(table, free, labels)
    if _has_class_directories(table, source, label) and groups.has_group_subdirectories(source.layout):
        return _get_subdirectories(table, source, label)
    return None


def _has_class_directories(table: LabelTable, source: SourceImages, label: Column | None) -> bool:
    """Return whether the labels are the names of the first directory level."""
    if label is None or label.origin == DIRECTORIES:
        return label is not None
    # The first row settles it for most tables, without the cost of parsing the layout.
    if f"/{label.cells[0].as_py()}/".lower() not in f"/{source.ids[table.images[0]].as_py()}".lower():
        return False
    classes = source.layout.classes.take(table.images)
    return bool(np.all(pc.equal(pc.utf8_lower(classes), pc.utf8_lower(label.cells))))


def _get_subdirectories(table: LabelTable, source: SourceImages, label: Column | None) -> Column:
    """Return the first directory level that is neither the split nor the class."""
    layout = source.layout
    cells = layout.subdirectories if _has_class_directories(table, source, label) else layout.classes
    return Column("subdirectory", cells.take(table.images), lambda: cells)
