"""Read the labels of a source: find a table, join it to the images, choose its columns, and build the matrix."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyarrow as pa

from hopool.data.labels.columns import choose_columns
from hopool.data.labels.discovery import read_requested_tables
from hopool.data.labels.formats.registry import COMPANION_FILES
from hopool.data.labels.images import SourceImages
from hopool.data.labels.implicit import read_implicit_table
from hopool.data.labels.rows import Labels, build_labels
from hopool.data.labels.summary import add_summary
from hopool.data.labels.tables import NONE, NoLabelsError
from hopool.data.labels.unlabelled import find_unlabelled_images
from hopool.errors import RequestError
from hopool.files import Location
from hopool.job.section import parse_list
from hopool.job.settings import DataSettings

__all__ = ["Labels", "NoLabelsError", "find_companion_files", "find_labels", "read_labels"]


def find_labels(root: Location, data: DataSettings) -> list[Location]:
    """Return the files or the directory that `data.labels` names, looking in the source at `root` too."""
    if data.labels is None or data.labels == NONE:
        return []
    if isinstance(data.labels, str):
        with suppress(RequestError):  # A file's name may contain a comma.
            return [_find_label_file(root, data.labels)]
    return list(dict.fromkeys(_find_label_file(root, name) for name in parse_list(data.labels)))


def _find_label_file(root: Location, name: str) -> Location:
    locations = [Location.parse(name, endpoint=root.endpoint, profile=root.profile, anonymous=root.anonymous)]
    if "://" not in name:
        locations.append((root.parent if root.get_version() else root) / name)
    for location in locations:
        if location.get_version() or location.list_children():
            return location
    raise RequestError(f"data.labels: there is no file {' or '.join(map(str, locations))}")


def find_companion_files(table: Location) -> list[Location]:
    """Return the files that are read together with `table`. A copy of `table` needs copies of them beside it."""
    locations = [table.parent / path for prefix, path in COMPANION_FILES if table.name.lower().startswith(prefix)]
    return [location for location in locations if location.get_version()]


def read_labels(root: Location, images: pa.Table, data: DataSettings, files: Sequence[Location]) -> Labels:
    """Return the labels of the catalogue `images`, from the label `files` or else from the source itself.

    Raises `NoLabelsError` if the source has no labels, and `RequestError` if they are invalid or ambiguous.
    """
    source = SourceImages(root, images, data)
    joined = read_requested_tables(files, source, data) if files else read_implicit_table(source, data)
    data = joined.resolve_settings(data)
    if samples := source.samples:
        joined = joined.take(np.flatnonzero((joined.images < 0) | (samples.file_samples[joined.images] >= 0)))
    matched = joined.take(np.flatnonzero(joined.images >= 0))
    columns = choose_columns(matched, source, data)
    if data.boxes and not columns.box:
        raise RequestError(f"data.boxes is true, but {joined.name} has no boxes: set data.box_columns")
    if samples:
        matched = replace(matched, images=samples.first_files[samples.file_samples[matched.images]])
    labels = build_labels(matched, columns, source, data)
    labels = replace(labels, unlabelled=find_unlabelled_images(labels.images, matched, columns, source))
    labels = add_summary(labels, joined, columns, source)
    if samples:
        unlabelled = labels.unlabelled
        unlabelled = unlabelled and replace(unlabelled, images=samples.file_samples[unlabelled.images])
        labels = replace(labels, images=samples.file_samples[labels.images], unlabelled=unlabelled)
        labels = labels.take(np.argsort(labels.images, kind="stable"))
    return labels
