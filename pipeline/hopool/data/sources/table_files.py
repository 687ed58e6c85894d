"""Read columns of a CSV, TSV or Parquet table as text. Errors quote no cell, since a cell may contain credentials."""

__lazy_modules__ = ["pyarrow.csv"]

import codecs
import csv
import io
import mmap
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.csv

from hopool.data.sources.columns import format_column
from hopool.data.sources.listing import IMAGE_SUFFIXES
from hopool.data.sources.parquet import PARQUET_SUFFIXES, open_parquet
from hopool.data.sources.parquet_columns import list_text_columns, read_text_columns
from hopool.errors import RequestError
from hopool.files import Location

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", *PARQUET_SUFFIXES)
SAMPLE_ROWS = 1000
_IMAGE_REFERENCE = re.compile(rf"^\w+://|({'|'.join(map(re.escape, IMAGE_SUFFIXES))})$", re.IGNORECASE)


def is_image_reference(cell: str) -> bool:
    """Return whether `cell` is a URL, or a path with an image's suffix."""
    return bool(_IMAGE_REFERENCE.search(cell.strip()))


class ParquetTable:
    first_line = 1

    def __init__(self, file: Any, name: str) -> None:
        self.parquet, self.name = open_parquet(file), name
        self.column_names = list_text_columns(self.parquet)
        self.class_columns: tuple[str, ...] = ()

    def read_sample(self) -> dict[str, list[Any]]:
        batches = self.parquet.iter_batches(SAMPLE_ROWS, columns=self.column_names, use_threads=False)
        return next((pa.table(batch).flatten().to_pydict() for batch in batches), {})

    def read_columns(self, names: list[str]) -> dict[str, pa.Array]:
        columns, self.class_columns = read_text_columns(self.parquet, self.name, names)
        return columns


class DelimitedTable:
    """A first line that contains an image reference is data. The columns are then named `column 1` and so on."""

    class_columns: tuple[str, ...] = ()

    def __init__(self, file: Any, name: str, encoding: str) -> None:
        self.name = name
        # PyArrow reads ahead in a thread, so two readers must not share a file position.
        self.content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self.encoding = codecs.lookup(encoding).name.removesuffix("-sig")  # PyArrow skips a byte-order mark.
        text = self.content[: 2**20].decode(self.encoding, "ignore").removeprefix("\ufeff").lstrip("\r\n")
        first_line = io.StringIO(text, newline=None).readline()
        delimiters = "\t,;" if name.lower().endswith(".csv") else "\t"
        self.delimiter = max(delimiters, key=re.sub(r'"[^"]*"', "", first_line).count)
        cells = [cell.strip() for cell in next(csv.reader([first_line], delimiter=self.delimiter), [])]
        self.has_header = not any(map(is_image_reference, cells))
        self.first_line = 1 + self.has_header
        self.column_names = [
            cell if self.has_header and cell and cell not in cells[:index] else f"column {index + 1}"
            for index, cell in enumerate(cells)
        ]

    def _iter_batches(self, names: list[str]) -> Iterator[pa.RecordBatch]:
        invalid_rows = []

        def record_invalid_row(row: Any) -> str:
            invalid_rows.append(f"line {row.number} has {row.actual_columns} cells, expected {row.expected_columns}")
            return "error"

        try:
            reader = pyarrow.csv.open_csv(
                pa.BufferReader(self.content),
                pyarrow.csv.ReadOptions(column_names=self.column_names, encoding=self.encoding, use_threads=False),
                pyarrow.csv.ParseOptions(
                    delimiter=self.delimiter, newlines_in_values=True, invalid_row_handler=record_invalid_row
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), include_columns=names),
            )
            for index, batch in enumerate(reader):
                yield batch.slice(1) if self.has_header and not index else batch
        except (pa.ArrowInvalid, UnicodeError):
            problem = (
                invalid_rows[0] if invalid_rows else f"it is empty or not {self.encoding} text (see data.encoding)"
            )
            raise RequestError(f"{self.name} is not a readable table: {problem}") from None

    def read_sample(self) -> dict[str, list[Any]]:
        sample: dict[str, list[Any]] = {}
        for batch in self._iter_batches(self.column_names):  # Reading to the end validates every line.
            sample = sample or batch[:SAMPLE_ROWS].to_pydict()
        return sample

    def read_columns(self, names: list[str]) -> dict[str, pa.Array]:
        table = pa.Table.from_batches(self._iter_batches(names), pa.schema(dict.fromkeys(names, pa.string())))
        return {name: format_column(table[name]) for name in names}


@contextmanager
def open_table(location: Location, encoding: str) -> Iterator[ParquetTable | DelimitedTable]:
    with location.translate_errors("read"), location.open_local_copy() as file:
        try:
            is_parquet = location.name.lower().endswith(PARQUET_SUFFIXES)
            table = ParquetTable(file, location.name) if is_parquet else DelimitedTable(file, location.name, encoding)
        except (LookupError, ValueError, csv.Error) as error:
            raise RequestError(f"{location} is not a readable table: {error}") from None
        yield table
