"""The table type that every label reader returns, and operations on columns of text."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hopool.errors import RequestError
from hopool.job.settings import DataSettings
from hopool.methods.classifiers.metrics import Interpolation
from hopool.methods.numerics.arrays import Array

# Column names, as `normalize_name` returns them.
IMAGE_NAMES = ("image", "imageid", "imagename", "imagepath", "file", "filename", "filepath", "path", "img")
ID_NAMES = (*IMAGE_NAMES, "id", "name")
LABEL_NAMES = ("label", "labels", "class", "classes", "classname", "category", "tag", "tags", "target", "concepts")
SPLIT_NAMES = ("split", "set", "subset", "partition")
NONE = "none"  # the value of a setting that disables detection


class NoLabelsError(RequestError):
    """The source has no labels at all."""


class Column(NamedTuple):
    """A cell for each row of a table."""

    origin: str  # where the cells come from, for messages
    cells: pa.Array
    read_all: Callable[[], pa.Array] | None = None  # if the paths give them: returns a cell for every image
    name: str = ""  # in the table's header


@dataclass(frozen=True)
class LabelTable:
    """Columns of trimmed text, with "" for an empty cell, and what the file's format implies about them."""

    name: str
    columns: dict[str, pa.Array]
    lines: Array  # each row's line or record number in the file
    settings: Mapping[str, Any] = field(default_factory=dict)  # data settings that the format determines
    has_labels: bool = True  # False if the labels are in the paths
    has_tag_rows: bool = False  # whether the rows of one image add tags, instead of repeating its label
    presence_column: str | None = None  # 0 in this column makes the row's tag negative
    has_relative_boxes: bool = False  # whether box edges are fractions of the image's width and height
    ap: Interpolation = "step"  # the average precision that the format's benchmark uses
    images: Array = field(default_factory=lambda: np.zeros(0, int))  # catalogue indices, set by the join
    notes: tuple[str, ...] = ()

    def resolve_settings(self, data: DataSettings) -> DataSettings:
        """Return `data` with the format's settings, except those that the user set to `none`."""
        return data.model_copy(update={key: v for key, v in self.settings.items() if getattr(data, key) != NONE})

    def get_column_name(self, requested: str, key: str) -> str:
        """Return the column that the setting `key` names, ignoring case and punctuation."""
        for normalize in (str.strip, normalize_name):
            if names := [name for name in self.columns if normalize(name) == normalize(requested)]:
                return names[0]
        columns = format_list(map(repr, self.columns))
        raise RequestError(f"{key} = {requested!r}, but the columns of {self.name} are {columns}")

    def get_column(self, name: str) -> Column:
        """A reader starts a column's name with a slash if the file has no such column."""
        if name.startswith("/"):
            return Column(self.name, self.columns[name])
        return Column(f"column {name!r} of {self.name}", self.columns[name], name=name)

    def take(self, rows: Array) -> Self:
        """Return the rows of a joined table at the increasing indices `rows`."""
        if len(rows) == len(self.lines):
            return self
        columns = {name: cells.take(rows) for name, cells in self.columns.items()}
        return replace(self, columns=columns, lines=self.lines[rows], images=self.images[rows])

    def find_columns(self, normalized_names: Sequence[str]) -> list[str]:
        """Return the columns that have one of `normalized_names`, in the order of those names."""
        return [column for name in normalized_names for column in self.columns if normalize_name(column) == name]


def normalize_name(name: str) -> str:
    """Remove case, spaces and punctuation from a column name.

    >>> normalize_name(" Patient_ID ")
    'patientid'
    """
    return re.sub(r"[\W_]+", "", normalize_text(name))


def normalize_text(text: str) -> str:
    """Remove differences of case and character width."""
    return unicodedata.normalize("NFKC", text).casefold()


def normalize_unicode(cells: pa.Array, form: Any = "NFC") -> pa.Array:
    """Apply a Unicode normalization form. macOS and Windows store accented letters differently."""
    if pc.all(pc.string_is_ascii(cells)).as_py() is not False:
        return cells
    return pa.array([cell and unicodedata.normalize(form, cell) for cell in cells.to_pylist()], pa.string())


def factorize_column(cells: pa.Array) -> tuple[list[str], Array]:
    """Return the distinct values in order of first occurrence, and each cell's index among them."""
    encoded = cells.dictionary_encode()
    return normalize_unicode(encoded.dictionary).to_pylist(), np.array(encoded.indices)


def build_column(values: Iterable[str]) -> pa.Array:
    return pa.array(values, pa.string())


def is_filled(cells: pa.Array) -> Array:
    return np.array(pc.not_equal(cells, ""))


def match_cells(cells: pa.Array, pattern: str) -> Array:
    """Return whether each cell contains the regular expression `pattern`, ignoring case."""
    return np.array(pc.match_substring_regex(cells, pattern, ignore_case=True).fill_null(False))


def get_directories(paths: pa.Array) -> pa.Array:
    """Return the text before the last slash of each path, or "" if it has none."""
    parts = pc.split_pattern(pc.binary_join_element_wise("/", paths, ""), "/", max_splits=1, reverse=True)
    return pc.utf8_slice_codeunits(pc.list_element(parts, 0), 1)


def format_list(items: Iterable[Any], max_count: int = 12) -> str:
    first = [str(item) for item in islice(items, max_count + 1)]
    return ", ".join(first[:max_count]) + (" ..." if len(first) > max_count else "")
