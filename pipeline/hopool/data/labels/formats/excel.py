"""Excel workbooks."""

__lazy_modules__ = ["openpyxl"]

import io
import re
import zipfile
from collections.abc import Iterator
from itertools import islice
from typing import Any

import openpyxl

from hopool.data.labels.formats.files import LabelFile
from hopool.data.labels.formats.headers import HEAD_ROWS, Line, build_table
from hopool.data.labels.tables import LabelTable, format_list, normalize_name
from hopool.data.sources.columns import format_cell
from hopool.errors import RequestError


def read_workbook(file: LabelFile) -> LabelTable:
    if not file.location.name.lower().endswith((".xlsx", ".xlsm")):
        raise RequestError(f"the format of {file.name} is not supported: save it as .xlsx or .csv")
    content = io.BytesIO(file.read_bytes())
    try:
        # The streaming mode is faster, but does not report merged cells.
        is_streamed = not _has_merged_cells(content)
        workbook = openpyxl.load_workbook(content, read_only=is_streamed, data_only=True)
    except Exception as error:  # openpyxl propagates the errors of its zip and XML readers.
        raise RequestError(f"{file.name} is not a readable Excel file: {error}") from None
    for sheet in workbook.worksheets if is_streamed else ():
        sheet.reset_dimensions()  # Other programs often record them incorrectly.
    sheets = [sheet for sheet in workbook.worksheets if any(map(any, islice(sheet.values, HEAD_ROWS)))]
    requested = file.data.sheet
    chosen = [
        sheet for sheet in sheets if requested is None or normalize_name(sheet.title) == normalize_name(requested)
    ]
    if len(chosen) != 1:
        titles = format_list(repr(sheet.title) for sheet in sheets) or "none"
        raise RequestError(f"set data.sheet to a sheet of {file.name}; those with cells are {titles}")
    return build_table(file, _iter_lines(chosen[0], [] if is_streamed else chosen[0].merged_cells.ranges))


def _has_merged_cells(content: io.BytesIO) -> bool:
    with zipfile.ZipFile(content) as archive:
        sheets = [name for name in archive.namelist() if "worksheets/" in name]
        return any(re.search(rb"mergeCell\s", archive.read(name)) for name in sheets)


def _iter_lines(sheet: Any, merged_ranges: Any) -> Iterator[Line]:
    """A merged cell's value applies to each of its rows. One that spans columns, such as a title, stays one cell."""
    merged_cells: dict[int, list[tuple[int, Any]]] = {}
    for cells in merged_ranges:
        value = sheet.cell(cells.min_row, cells.min_col).value
        for number in range(cells.min_row + 1, min(cells.max_row, sheet.max_row) + 1):
            merged_cells.setdefault(number, []).append((cells.min_col - 1, value))
    for number, values in enumerate(map(list, sheet.values), 1):
        for column, value in merged_cells.get(number, ()):
            values[column] = value
        yield number, list(map(format_cell, values))
