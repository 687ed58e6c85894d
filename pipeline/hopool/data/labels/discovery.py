"""Find, read and join the label files of a source: those that `data.labels` names, or those at standard paths."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatch
from functools import partial

import pyarrow as pa

from hopool.data.labels.formats.files import LabelFile
from hopool.data.labels.formats.registry import FORMATS, Format, read_label_file
from hopool.data.labels.images import SourceImages
from hopool.data.labels.joining import concatenate_tables, join_table
from hopool.data.labels.layouts import parse_split_name
from hopool.data.labels.tables import LABEL_NAMES, SPLIT_NAMES, LabelTable, format_list, normalize_name
from hopool.errors import RequestError
from hopool.files import Location, map_in_threads
from hopool.job.settings import DataSettings

MAX_DEPTH = 3  # of the directories in which standard paths are looked for


def read_requested_tables(locations: Sequence[Location], source: SourceImages, data: DataSettings) -> LabelTable:
    """Return the rows of all `locations` as one joined table."""
    first, *others = tables = [_read_requested_table(location, source, data) for location in locations]
    if not others:
        return first
    # Concatenation would leave the rows of a table whose labels are in another column without a label.
    names = {_get_column_key(name): name for table in reversed(tables) for name in table.columns}
    tables = [
        replace(table, columns={names[_get_column_key(name)]: cells for name, cells in table.columns.items()})
        for table in tables
    ]
    for table in tables[1:]:
        keys, first_keys = (set(map(_get_column_key, item.columns)) for item in (table, first))
        if table.settings != first.settings or not (keys == first_keys or LABEL_NAMES[0] in keys & first_keys):
            raise RequestError(
                f"data.labels: {first.name} has the columns {format_list(map(repr, first.columns))} and {table.name} "
                f"has {format_list(map(repr, table.columns)) or 'none'}; they need one format and one label column"
            )
    return concatenate_tables(tables)


def _get_column_key(name: str) -> str:
    return LABEL_NAMES[0] if normalize_name(name) in ("label", "labels", "class") else normalize_name(name)


def _read_requested_table(location: Location, source: SourceImages, data: DataSettings) -> LabelTable:
    """Read a label file, a directory with a label file for each split, or a directory of VOC lists."""
    names = _list_split_files(location) if location.get_version() is None else []
    files = [LabelFile(location / name, name, source, data) for name in names]
    table = read_and_join(files or [LabelFile(location, location.name, source, data)], FORMATS)
    if table is None:
        raise RequestError(f"data.labels: {location} has no supported format, or its per-image label files are missing")
    return table


def _list_split_files(directory: Location) -> list[str]:
    """Return files such as `train.csv` and `test.csv`, whose names differ only in the split."""
    families: dict[str, list[str]] = {}
    for name in sorted(directory.list_children()):
        split, other_letters = parse_split_name(name)
        if split and re.fullmatch(r"[^.].*\.\w+", name):
            families.setdefault(other_letters, []).append(name)
    # COCO's directory has a family for each task, and VOC's has one for each class.
    names = families.get("instancesjson") or (next(iter(families.values())) if len(families) == 1 else [])
    if directory.parent.name == "ImageSets":
        return []
    return [name for name in names if "trainval" not in name or len(names) < 3]


def iter_standard_files(source: SourceImages, data: DataSettings) -> Iterator[tuple[list[LabelFile], Format]]:
    """Yield the files at each format's standard path, in the source's root or in all directories of one depth."""
    ids = [source.ids[index].as_py() for index in (0, len(source.ids) // 2, -1)]
    directories = sorted({_get_prefix(image_id, depth) for image_id in ids for depth in range(MAX_DEPTH + 1)})
    probes = [(entry, path, name) for entry in FORMATS for path in entry.standard_paths for name in directories]
    hits = map_in_threads(lambda probe: _find_files(source.root, *probe[1:]), probes)
    depths = [(entry, path, name.count("/")) for (entry, path, name), hit in zip(probes, hits, strict=True) if hit]
    for entry, path, depth in dict.fromkeys(depths):
        directories = sorted({_get_prefix(f"{name}/", depth) for name in source.layout.directory_names})
        hits = map_in_threads(partial(_find_files, source.root, path), directories)
        pairs = [(directory, name) for directory, names in zip(directories, hits, strict=True) for name in names]
        yield [LabelFile(source.root / name, name, source, data, directory) for directory, name in pairs], entry


def _get_prefix(path: str, depth: int) -> str:
    return "".join(f"{name}/" for name in path.split("/")[:-1][:depth] if name)


def _find_files(root: Location, path: str, directory: str) -> list[str]:
    """Return the paths from `root` of the files or directories that match `path` in `directory`."""
    parent, name = posixpath.split(directory + path)
    if "*" in name:
        return [f"{parent}/{child}" for child in sorted((root / parent).list_children()) if fnmatch(child, name)]
    location = root / (directory + path)
    return [directory + path] if (location.get_version() if "." in name else location.list_children()) else []


def read_and_join(files: Sequence[LabelFile], formats: Sequence[Format]) -> LabelTable | None:
    """Return one joined table, or None if no file has a matching row. Files named for splits give the split."""
    tables = []
    splits = [parse_split_name(file.location.name)[0] for file in files]
    for file, split in zip(files, splits, strict=True):
        if table := read_label_file(file, formats):
            table = join_table(table, file.source, file.data, file.directory)
            if all(splits) and len(set(splits)) > 1 and not table.find_columns(SPLIT_NAMES):
                table = replace(table, columns=table.columns | {"split": pa.repeat(split, len(table.lines))})
            if (table.images >= 0).any():
                tables.append(table)
    return concatenate_tables(tables) if tables else None
