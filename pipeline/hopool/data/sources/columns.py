"""Convert the values that accompany images, in sidecars and table columns, to the text that labels are read from."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from hopool.errors import RequestError
from hopool.files.urls import remove_url_credentials
from hopool.job.settings import DataSettings
from hopool.methods.numerics.arrays import Array

LIST_SEPARATOR = "\x1f"  # precedes each item of a cell that is a list in its file, as in JSON


@dataclass(frozen=True)
class SourceColumns:
    """A source's own columns: a label table that is already joined to the catalogue."""

    name: str  # for messages
    image_indices: Array  # each row's index in the catalogue
    lines: Array  # each row's number in the source
    columns: dict[str, pa.Array]  # trimmed text; empty for null
    class_columns: tuple[str, ...] = ()  # those that the file's schema declares to hold classes


def format_cell(value: Any) -> str:
    """Return a table cell or a JSON value as text.

    >>> format_cell(3.0), format_cell(None), format_cell(" cat ")
    ('3', '', 'cat')
    """
    if isinstance(value, list | tuple):
        return LIST_SEPARATOR + LIST_SEPARATOR.join(map(format_cell, value))
    if isinstance(value, float) and value != value:
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return "" if value is None else str(value).strip()


def is_text_type(data_type: pa.DataType) -> bool:
    if pa.types.is_dictionary(data_type):
        return is_text_type(data_type.value_type)
    return data_type in (pa.string(), pa.large_string(), pa.string_view())


def format_column(column: pa.ChunkedArray) -> pa.Array:
    """Apply `format_cell` to each value."""
    if is_text_type(column.type) or pa.types.is_integer(column.type) or pa.types.is_temporal(column.type):
        return pc.utf8_trim_whitespace(column.cast(pa.string()).fill_null("")).combine_chunks()
    return pa.array(map(format_cell, column.to_pylist()), pa.string())


def remove_column_credentials(cells: pa.Array) -> pa.Array:
    """Apply `remove_url_credentials` to each cell."""
    is_suspect = pc.match_substring_regex(cells, "(?s)://.*[@=]")
    cleaned = (remove_url_credentials(cell.as_py()) for cell in cells.filter(is_suspect))
    return pc.replace_with_mask(cells, is_suspect, pa.array(cleaned, pa.string()))


def normalize_name(name: str) -> str:
    """Return a column's name without case, spaces and punctuation.

    >>> normalize_name(" Patient_ID ")
    'patientid'
    """
    return re.sub(r"[\W_]+", "", name.casefold())


def find_column(names: Sequence[str], requested: str | None) -> str | None:
    """Return the name that equals `requested`, or else one that does after `normalize_name`."""
    if requested is None or requested in names:
        return requested
    return next((name for name in names if normalize_name(name) == normalize_name(requested)), None)


def get_requested_columns(data: DataSettings) -> set[str]:
    """Return the normalised names of the label, group, split and box columns that `data` sets."""
    names = data.label_column, data.group_column, data.split_column, *data.concept_columns, *(data.box_columns or ())
    return {normalize_name(name) for name in names if name}


def build_image_column_error(problem: str, choices: Sequence[str]) -> RequestError:
    return RequestError(f"{problem}: set data.image_column to one of {', '.join(map(repr, choices[:20]))}")
