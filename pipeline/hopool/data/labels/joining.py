"""The one join: find the column that names the images, and give each row of a table its image."""

import posixpath
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hopool.data.labels.images import SourceImages
from hopool.data.labels.layouts import parse_split_name
from hopool.data.labels.matching import AMBIGUOUS, IMAGE_SUFFIX, MISSING, ImageMatcher
from hopool.data.labels.tables import (
    ID_NAMES,
    IMAGE_NAMES,
    LABEL_NAMES,
    SPLIT_NAMES,
    LabelTable,
    factorize_column,
    format_list,
    get_directories,
    match_cells,
    normalize_name,
)
from hopool.errors import RequestError
from hopool.job.settings import DataSettings
from hopool.methods.numerics.arrays import Array

SAMPLE_ROWS = 2000
MAX_CANDIDATES = 12

type Match = Callable[[pa.Array], Array]  # from names to catalogue indices


class Rank(NamedTuple):
    """Evidence that a column names the images, strongest first. Row numbers match files named 1.jpg too."""

    is_text: bool
    is_named_for_images: bool
    is_named_for_ids: bool
    has_suffix: bool


def join_table(table: LabelTable, source: SourceImages, data: DataSettings, directory: str | None) -> LabelTable:
    """Return `table` with `images` set and without its id column.

    `directory` is the prefix of the ids that the table can match. If it is None, any can, and at least one must.
    """
    data = table.resolve_settings(data)
    if not table.columns or not len(table.lines):
        if directory is not None:
            return table
        raise RequestError(
            f"{table.name} needs rows with an image name and a label; its header is {format_list(table.columns)}"
        )
    match = _build_scoped_matcher(source, directory) if directory else source.matcher.match
    if data.id_column and "+" in data.id_column and data.id_column not in table.columns:
        parts = [table.columns[table.get_column_name(name, "data.id_column")] for name in data.id_column.split("+")]
        table = replace(table, columns={data.id_column: pc.binary_join_element_wise(*parts, "/")} | table.columns)
    id_column, images = _match_id_column(table, match, data)
    names = table.columns[id_column]
    if (images == AMBIGUOUS).any():
        _resolve_ambiguous_names(table, names, images, source, data, directory or "")
    if (images == MISSING).all() and directory is None:
        if source.samples and source.is_group_level:
            raise RequestError(
                f"no row of {table.name} matches a group: its column {id_column!r} has {names[0].as_py()!r}, "
                f"and data.path_pattern gives names like {source.samples.ids[0].as_py()!r}; check data.id_column"
            )
        raise RequestError(
            f"no row of {table.name} matches an image: its column {id_column!r} has {names[0].as_py()!r}, "
            f"and ids look like {source.ids[0].as_py()!r}; check data.id_column, "
            "or set data.label_level = group if the rows are groups of images"
        )
    if not source.is_group_level:
        _resolve_colliding_names(table, names, images, source)
    return replace(table, columns={key: c for key, c in table.columns.items() if key != id_column}, images=images)


def concatenate_tables(tables: Sequence[LabelTable]) -> LabelTable:
    """Concatenate joined tables of one format. A column that a table lacks is empty in its rows."""
    columns = {
        name: pa.concat_arrays([table.columns.get(name, pa.repeat("", len(table.lines))) for table in tables])
        for name in dict.fromkeys(name for table in tables for name in table.columns)
    }
    return replace(
        max(tables, key=lambda table: len(table.lines)),
        name=format_list((table.name for table in tables), 3),
        columns=columns,
        lines=np.concatenate([table.lines for table in tables]),
        images=np.concatenate([table.images for table in tables]),
    )


def _build_scoped_matcher(source: SourceImages, directory: str) -> Match:
    indices = np.flatnonzero(pc.starts_with(source.ids, directory))
    matcher = ImageMatcher(pc.utf8_slice_codeunits(source.ids.take(indices), len(directory)))
    return partial(_match_subset, matcher=matcher, indices=indices)


def _match_id_column(table: LabelTable, match: Match, data: DataSettings) -> tuple[str, Array]:
    """Return the column that names the images, and its matches."""
    if data.id_column:
        name = table.get_column_name(data.id_column, "data.id_column")
        return name, match(table.columns[name])
    reserved = {data.label_column, *data.concept_columns, *(data.box_columns or ()), *table.find_columns(LABEL_NAMES)}
    step = len(table.lines) // SAMPLE_ROWS + 1
    samples = {name: cells[::step] for name, cells in table.columns.items() if name not in reserved}
    samples = samples or {name: cells[::step] for name, cells in table.columns.items()}
    ranks = {name: _rank_column(name, cells) for name, cells in samples.items()}
    candidates = sorted(samples, key=ranks.__getitem__, reverse=True)[:MAX_CANDIDATES]
    first, *others = candidates
    images = match(table.columns[first])
    is_evident = 2 * (images != MISSING).sum() > len(images) and (
        ranks[first].is_named_for_ids or ranks[first].has_suffix
    )
    if not others or (is_evident and ranks[first] > ranks[others[0]]):
        return first, images
    name = _compare_matches(table, {name: samples[name] for name in candidates}, ranks, match)
    return name, images if name == first else match(table.columns[name])


def _rank_column(name: str, cells: pa.Array) -> Rank:
    name = normalize_name(name)
    is_text = not match_cells(cells, r"^[-\d.]*$").all()
    has_suffix = bool(match_cells(cells, rf"{IMAGE_SUFFIX}(\?|$)").any())
    return Rank(is_text, name in IMAGE_NAMES, name in ID_NAMES, has_suffix)


def _compare_matches(table: LabelTable, samples: dict[str, pa.Array], ranks: dict[str, Rank], match: Match) -> str:
    """Return the column of highest rank among those that match many images. Raise if another is as plausible."""
    all_matches = match(pa.concat_arrays(list(samples.values()))).reshape(len(samples), -1)
    matches = dict(zip(samples, all_matches, strict=True))
    counts = {name: len(cells.filter(matches[name] != MISSING).unique()) for name, cells in samples.items()}
    min_count = max(counts.values()) // 2 + 1
    eligible = [name for name in samples if counts[name] >= (1 if ranks[name].has_suffix else min_count)]
    best = max(eligible, key=lambda name: (ranks[name], counts[name]), default=next(iter(samples)))
    rivals = [
        name
        for name in eligible
        if ranks[name] == ranks[best] and ((matches[name] != matches[best]) & (matches[name] >= 0)).any()
    ]
    if eligible and not ranks[best].is_text:
        rivals += [name for name in samples if ranks[name].has_suffix and ranks[name].is_named_for_images]
    if rivals:
        raise RequestError(
            f"the columns {best!r} and {rivals[0]!r} of {table.name} name different images "
            f"({samples[best][0].as_py()!r} and {samples[rivals[0]][0].as_py()!r}): set data.id_column"
        )
    return best


def _match_subset(names: pa.Array, matcher: ImageMatcher, indices: Array) -> Array:
    """Match `names` with a matcher of the images at `indices`, and return catalogue indices."""
    images = matcher.match(names)
    images[images >= 0] = indices[images[images >= 0]]
    return images


def _resolve_ambiguous_names(
    table: LabelTable, names: pa.Array, images: Array, source: SourceImages, data: DataSettings, directory: str
) -> None:
    """Update `images`: a name that matches several means no mask, and an image in the split of its row or file."""
    rows = np.flatnonzero(images == AMBIGUOUS)
    is_candidate = ~source.layout.is_mask & np.array(pc.starts_with(source.ids, directory))
    splits = source.layout.splits
    split_columns = table.find_columns(SPLIT_NAMES)
    # The label file's own directory counts only if it also holds images.
    parent = posixpath.basename(posixpath.dirname(data.labels) if isinstance(data.labels, str) else "")
    is_beside_images = any(parent in name.split("/") for name in source.layout.directory_names)
    path = f"{parent}/{table.name}" if is_beside_images else table.name
    hints = table.columns[split_columns[0]].take(rows) if split_columns else pa.repeat(path, len(rows))
    values, value_indices = factorize_column(hints)
    row_splits = np.array([parse_split_name(value)[0] if splits else "" for value in values])[value_indices]
    for split in np.unique(row_splits):
        indices = np.flatnonzero(is_candidate & np.array(pc.equal(splits, split)) if split else is_candidate)
        split_rows = rows[row_splits == split]
        images[split_rows] = _match_subset(names.take(split_rows), ImageMatcher(source.ids.take(indices)), indices)
    if len(unresolved := rows[images[rows] < 0]):
        raise RequestError(
            f"line {table.lines[unresolved[0]]} of {table.name}: {names[unresolved[0]].as_py()!r} matches several "
            "images; add its directory and suffix"
        )


def _resolve_colliding_names(table: LabelTable, names: pa.Array, images: Array, source: SourceImages) -> None:
    """Update `images` where `a/1.jpg` and `b/1.jpg` both matched `1.jpg`: the source's own name tells which it is."""

    def find_collisions() -> Array:
        rows = np.flatnonzero(images >= 0)
        rows = rows[np.bincount(images[rows])[images[rows]] > 1]
        paths = pc.replace_substring(pc.utf8_lower(names.take(rows)), "\\", "/")
        parents = pc.replace_substring_regex(get_directories(paths), r"^.*/|^\.$", "")
        has_parent = np.array(pc.not_equal(parents, ""))
        rows, parent_indices = rows[has_parent], factorize_column(parents.filter(has_parent))[1]
        _, firsts, inverse = np.unique(images[rows], return_index=True, return_inverse=True)
        return rows[parent_indices != parent_indices[firsts][inverse]]

    if not len(find_collisions()):
        return
    rooted_names = pc.binary_join_element_wise("/", pc.replace_substring(names, "\\", "/"), "")
    is_in_source = np.array(pc.match_substring(rooted_names, f"/{source.root.name}/", ignore_case=True))
    if is_in_source.any():
        images[~is_in_source] = MISSING
    if len(rows := find_collisions()):
        others = names.filter(images == images[rows[0]]).unique().to_pylist()
        raise RequestError(
            f"line {table.lines[rows[0]]} of {table.name}: {format_list(map(repr, others), 3)} all match the image "
            f"{source.ids[images[rows[0]]].as_py()!r}; use the directory that these paths start from as the source"
        )
