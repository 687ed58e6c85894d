"""Build a table from the rows of a text file or a worksheet: skip titles, and find the header if there is one."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hopool.data.labels.formats.files import LabelFile
from hopool.data.labels.matching import MISSING
from hopool.data.labels.tables import ID_NAMES, LABEL_NAMES, LabelTable, build_column, is_filled, normalize_name
from hopool.data.sources.catalogue import IMAGE_SUFFIXES
from hopool.errors import RequestError

HEAD_ROWS = 50
CHUNK_ROWS = 1000  # Larger chunks of Python lists make garbage collection slow.
MAX_COLUMNS = 20_000
LINE_NUMBER = "#"  # a value of data.id_column, for a table without a header or names
KNOWN_NAMES = frozenset((*ID_NAMES, *LABEL_NAMES))

type Line = tuple[int, Sequence[str]]  # its number and its cells


def has_image_name(cells: Sequence[str]) -> bool:
    return any(cell.strip().lower().endswith(IMAGE_SUFFIXES) for cell in cells)


def build_table(file: LabelFile, lines: Iterator[Line]) -> LabelTable:
    lines = (line for line in lines if "".join(line[1]).strip())
    if not (head := list(islice(lines, HEAD_ROWS))):
        raise RequestError(f"{file.name} is empty")
    head_rows = [[cell.strip() for cell in cells] for _, cells in head]
    has_no_ids = file.data.id_column == LINE_NUMBER and LINE_NUMBER not in head_rows[0]
    header_cells, start = ([""] * len(head_rows[0]), 0) if has_no_ids else _find_header(head_rows, file)
    header = [cell or f"column {number}" for number, cell in enumerate(header_cells, 1)]
    width = len(header)
    if width > MAX_COLUMNS:
        raise RequestError(f"{file.name} has {width:,} columns; the limit is {MAX_COLUMNS:,}")
    if len(set(header)) < width:
        raise RequestError(f"{file.name} has two columns named {max(header, key=header.count)!r}")
    # Concatenated files repeat the header.
    repeated_header = head[start - 1][1] if any(header_cells) else None
    body = (line for line in chain(head[start:], lines) if line[1] != repeated_header)
    numbers, chunks = [np.zeros(0, int)], [[build_column([])] for _ in header]
    while chunk := list(islice(body, CHUNK_ROWS)):
        numbers.append(np.array([number for number, _ in chunk]))
        rows = (cells if len(cells) == width else _resize_row(file, number, cells, width) for number, cells in chunk)
        flat_cells = list(chain.from_iterable(rows))
        for index, column_chunks in enumerate(chunks):
            column_chunks.append(pc.utf8_trim_whitespace(build_column(flat_cells[index::width])))
    columns = dict(zip(header, map(pa.concat_arrays, chunks), strict=True))
    columns = {name: cells for name, cells in columns.items() if name in header_cells or is_filled(cells).any()}
    if has_no_ids:
        columns[LINE_NUMBER] = pa.array(np.concatenate(numbers)).cast(pa.string())
    return LabelTable(file.name, columns, np.concatenate(numbers))


def _find_header(rows: list[list[str]], file: LabelFile) -> tuple[list[str], int]:
    """Return the column names, "" where there is none, and the index of the first row of data."""
    data = file.data
    requested = {normalize_name(name) for name in (data.id_column, data.label_column, *data.concept_columns) if name}
    names = [set(map(normalize_name, row)) for row in rows]
    widths = [sum(map(bool, row)) for row in rows]
    common_width = max(widths, key=widths.count)
    first_data = next((index for index, row in enumerate(rows) if has_image_name(row)), None)
    if first_data is None and not any(row_names & (requested | KNOWN_NAMES) for row_names in names):
        first_data = _find_first_match(rows, file)

    def get_rank(index: int) -> tuple[bool | int, ...]:
        # The column of row numbers or image names may have no name.
        name_counts = len(names[index] & requested), len(names[index] & KNOWN_NAMES)
        is_full = widths[index] >= common_width or (widths[index] == common_width - 1 and index + 1 == first_data)
        is_named = any(name_counts) and widths[index] == common_width - 1
        return widths[index] > 1, is_full or is_named, *name_counts, -index

    index = max(range(len(rows) if first_data is None else first_data + 1), key=get_rank)
    if index == first_data:
        return [""] * len(rows[index]), index
    header, body = rows[index], rows[index + 1 :]
    # R and CelebA omit the first column's name. An unquoted separator in a label also adds a cell, but after the image.
    has_extra_cell = all(len(row) == len(header) + 1 for row in body) and any(row[-1] for row in body)
    if has_extra_cell and (normalize_name(header[0]) not in ID_NAMES or has_image_name(body[0][1:2])):
        header = ["", *header]
    return header, index + 1


def _find_first_match(rows: list[list[str]], file: LabelFile) -> int | None:
    """Return the first row whose first or second cell is in a column of distinct images, named without a suffix."""
    for column in range(2):
        cells = [row[column] if len(row) > max(column, 1) else "" for row in rows]
        is_match = file.source.matcher.match(build_column(cells)) != MISSING
        if len({cell for cell, flag in zip(cells, is_match, strict=True) if flag}) > len(rows) / 2:
            return int(is_match.argmax())
    return None


def _resize_row(file: LabelFile, number: int, cells: Sequence[str], width: int) -> list[str]:
    if "".join(cells[width:]).strip():
        raise RequestError(
            f"line {number} of {file.name} has {len(cells)} cells, but the table has {width} columns: "
            "quote each cell that contains the separator"
        )
    return [*cells[:width], *[""] * (width - len(cells))]
