"""The table of a source when `data.labels` names none: its own columns, a file at a standard path, or its paths."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from hopool.data.labels.discovery import iter_standard_files, read_and_join
from hopool.data.labels.groups import SUBDIRECTORY, list_group_columns
from hopool.data.labels.images import SourceImages
from hopool.data.labels.tables import LABEL_NAMES, NONE, SPLIT_NAMES, LabelTable, factorize_column, is_filled
from hopool.data.sources.catalogue import read_sidecars, read_source_columns
from hopool.errors import RequestError
from hopool.job.settings import DataSettings
from hopool.methods.numerics.arrays import Array

_CAPTION_NAMES = ("text", "caption", "prompt")
_ROLES = ("label", "group", "split")


def read_implicit_table(source: SourceImages, data: DataSettings) -> LabelTable:
    """Return the first of these that exists. With `data.labels = none`, only the paths count."""
    readers = (_read_own_columns, _read_indexed_sidecars, _read_standard_files, _read_loose_sidecars)
    for read in readers if data.labels is None else ():
        if table := read(source, data):
            return table
    if keys := _list_column_keys(data):
        raise RequestError(f"data.{keys[0]} names a column, but no table or sidecar file has it: set data.labels")
    return _build_path_table(source, "the source", {})


def _list_column_keys(data: DataSettings) -> list[str]:
    """Return the settings that name a column which the paths cannot supply."""
    keys = [key for key in ("id_column", "concept_columns", "box_columns") if getattr(data, key)]
    for role in _ROLES:
        requested = getattr(data, f"{role}_column")
        is_in_pattern = requested == role and f"<{role}>" in (data.path_pattern or "")
        if requested not in (None, NONE, SUBDIRECTORY) and not is_in_pattern:
            keys.append(f"{role}_column")
    return keys


def _build_path_table(source: SourceImages, name: str, columns: dict[str, pa.Array]) -> LabelTable:
    """Return a row for each sample, to be labelled by its path. `columns` have a cell for each image."""
    images = np.arange(len(source.ids))
    table = LabelTable(name, columns, images + 1, has_labels=False, images=images)
    return table.take(np.flatnonzero(~(source.layout.is_mask | source.layout.is_copy)))


def _read_own_columns(source: SourceImages, data: DataSettings) -> LabelTable | None:
    """Parquet files with images inside, and tables of paths, are already joined."""
    if (own := read_source_columns(source.root, source.catalogue, data)) is None:
        return None
    table = LabelTable(own.name, own.columns, own.lines, images=own.image_indices)
    if len(own.class_columns) == 1 and not (data.label_column or data.concept_columns):
        return replace(table, settings={"label_column": own.class_columns[0]})
    return _select_label_source(table, source, data, prefers_directories=False)


def _read_indexed_sidecars(source: SourceImages, data: DataSettings) -> LabelTable | None:
    return _build_sidecar_table(source.catalogue, source, data)


def _read_loose_sidecars(source: SourceImages, data: DataSettings) -> LabelTable | None:
    catalogue = read_sidecars(source.root, source.catalogue, data)
    labels = catalogue["label"].combine_chunks().fill_null("")
    # Class directories take precedence over labels that restate them, or that few images have.
    if not data.label_column and source.layout.class_count > 1:
        is_sparse = 2 * is_filled(labels).sum() < len(labels)
        if is_sparse or _restates_directories(labels, np.arange(len(labels)), source):
            catalogue = catalogue.drop_columns("label")
    return _build_sidecar_table(catalogue, source, data)


def _build_sidecar_table(catalogue: pa.Table, source: SourceImages, data: DataSettings) -> LabelTable | None:
    """The catalogue's `label`, `group` and `split` are the values of the keys that `data` selects."""
    roles = [role for role in _ROLES if role in catalogue.column_names and catalogue[role].null_count < len(catalogue)]
    if not roles:
        return None
    for key in _list_column_keys(data):
        if key.removesuffix("_column") not in roles:
            raise RequestError(f"data.{key} = {getattr(data, key)!r}, but no sidecar file or array has that key")
    columns = {f"/{role}": catalogue[role].combine_chunks().fill_null("") for role in roles}
    settings = {f"{role}_column": f"/{role}" for role in roles if getattr(data, f"{role}_column") != SUBDIRECTORY}
    return replace(_build_path_table(source, "the values stored with the images", columns), settings=settings)


def _read_standard_files(source: SourceImages, data: DataSettings) -> LabelTable | None:
    for files, label_format in iter_standard_files(source, data):
        # Collections in class directories may have a file of this name for any other purpose.
        is_metadata = files[0].location.name.startswith("metadata.")
        try:
            table = read_and_join(files, [label_format])
        except RequestError as error:
            if not is_metadata or source.layout.class_count < 2 or _list_column_keys(data):
                raise RequestError(f"{error}; to ignore this file, set data.labels = none") from None
            return replace(_build_path_table(source, "the source", {}), notes=(f"{files[0].name} is ignored: {error}",))
        if table and is_metadata and not table.settings:
            return _select_label_source(table, source, data, prefers_directories=source.layout.class_count > 1)
        if table:
            return table
    return None


def _select_label_source(
    table: LabelTable, source: SourceImages, data: DataSettings, prefers_directories: bool
) -> LabelTable:
    """Return `table` if it gives the labels. Otherwise return the paths, with only its groups and its split."""
    if data.label_column or data.concept_columns:
        return table
    keys = [key for key in _list_column_keys(data) if key in ("group_column", "split_column")]
    kept = [table.get_column_name(getattr(data, key), f"data.{key}") for key in keys]
    kept += [*list_group_columns(table, list(table.columns), needs_label=False), *table.find_columns(SPLIT_NAMES)]
    candidates = [name for name in table.columns if name not in (*kept, *table.find_columns(_CAPTION_NAMES))]
    if candidates and not prefers_directories:
        return replace(table, columns={name: table.columns[name] for name in (*candidates, *kept)})
    matched = table.take(np.flatnonzero(table.images >= 0))
    for name in table.find_columns(LABEL_NAMES):
        if not _restates_directories(matched.columns[name], matched.images, source):
            if name in table.find_columns(("label", "labels")):
                return table
            raise RequestError(
                f"the column {name!r} of {table.name} and the class directories give different labels: "
                f"set data.label_column = {name} for the first, or data.labels = none for the second"
            )
    rows = np.zeros(len(source.ids), int)
    rows[matched.images] = np.arange(len(matched.images)) + 1
    columns = {name: pa.concat_arrays([pa.array([""]), matched.columns[name]]).take(rows) for name in kept}
    return _build_path_table(source, table.name, columns)


def _restates_directories(labels: pa.Array, images: Array, source: SourceImages) -> bool:
    """Return whether the labels of `images` correspond one to one to their class directories."""
    has_label = is_filled(labels)
    classes = source.layout.classes.take(images[has_label])
    return np.array_equal(factorize_column(labels.filter(has_label))[1], factorize_column(classes)[1])
