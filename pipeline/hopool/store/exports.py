"""Tables for users and other programs, written one batch at a time as CSV or Parquet."""

__lazy_modules__ = ["pyarrow.csv", "pyarrow.parquet"]

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow.csv import CSVWriter, WriteOptions
from pyarrow.parquet import ParquetWriter

from hopool.errors import BLANK_REASON, get_problem_status
from hopool.files import Location
from hopool.methods.numerics.arrays import Array

TABLE_SUFFIXES = (".csv", ".parquet")
MAX_LOGGED_PROBLEMS = 10
_FORMULA_PATTERN = r"^[\s]*[=+\-@]|^[\t\r]"
_NUMBER_PATTERN = r"^[+\-]?\d+(\.\d+)?$"
logger = logging.getLogger(__name__)


class Problem(NamedTuple):
    """An image that is blank or failed."""

    id: str
    reason: str


def escape_formulas(cells: Any) -> Any:
    """Prefix an apostrophe to text that a spreadsheet would run as a formula.

    >>> escape_formulas(pa.array(["=1+1", "-1", "cat"])).to_pylist()
    ["'=1+1", '-1', 'cat']
    """
    is_number = pc.match_substring_regex(cells, _NUMBER_PATTERN)
    is_formula = pc.and_not(pc.match_substring_regex(cells, _FORMULA_PATTERN), is_number)
    return pc.if_else(is_formula, pc.binary_join_element_wise("'", cells, ""), cells)


def join_class_names(mask: Array, classes: Sequence[str]) -> pa.Array:
    """Return the classes selected in each row of `mask`, joined by semicolons."""
    offsets = np.concatenate([[0], mask.sum(axis=1).cumsum()]).astype(np.int32)
    return pc.binary_join(pa.ListArray.from_arrays(offsets, pa.array(classes).take(mask.nonzero()[1])), ";")


def build_score_table(
    leading_columns: dict[str, Any], scores: Array, classes: Sequence[str], trailing_columns: Mapping[str, Any] = {}
) -> pa.Table:
    """Insert a column for each class between the other columns. NaN scores become empty cells."""
    names = [f"{name} (score)" if name in leading_columns or name in trailing_columns else name for name in classes]
    columns = np.ascontiguousarray(scores.T, np.float32)
    if np.isnan(scores[:, 0]).any():
        columns = [pa.array(column, mask=np.isnan(column)) for column in columns]  # type: ignore[assignment]
    return pa.table(leading_columns | dict(zip(names, columns, strict=True)) | dict(trailing_columns))


def write_tables(file: IO[bytes], name: str, tables: Iterable[pa.Table]) -> None:
    """Write `tables`, which share a schema, in the format of the suffix of `name`."""
    is_csv, writer = name.lower().endswith(".csv"), None
    for table in tables:
        if is_csv:
            columns = [escape_formulas(column) if column.type == pa.string() else column for column in table.columns]
            table = pa.table(columns, escape_formulas(pa.array(table.column_names)).to_pylist())
        if writer is None and is_csv:
            file.write(",".join(map(_quote_header, table.column_names)).encode() + b"\n")
            writer = CSVWriter(file, table.schema, write_options=WriteOptions(include_header=False))
        writer = writer or ParquetWriter(file, table.schema)
        writer.write_table(table)
    if writer:
        writer.close()


def _quote_header(name: str) -> str:
    return '"' + name.replace('"', '""') + '"' if set(name) & set(',;"\r\n\t') else name


def count_problems(problems: Sequence[Problem]) -> dict[str, int]:
    n_blank = sum(problem.reason == BLANK_REASON for problem in problems)
    return {"n_failed": len(problems) - n_blank, "n_blank": n_blank}


def report_problems(problems: Sequence[Problem], file: Location | None) -> None:
    """Write all problems to `file` and log the first few. Without a file, log them all."""
    for name, reason in problems[: MAX_LOGGED_PROBLEMS if file else None]:
        logger.info("%s: %s: %s", get_problem_status(reason), name, reason)
    if file is None:
        return
    rows = [{"id": name, "status": get_problem_status(reason), "reason": reason} for name, reason in problems]
    schema = pa.schema(dict.fromkeys(("id", "status", "reason"), pa.string()))
    with file.open_atomic() as stream:
        write_tables(stream, file.name, [pa.Table.from_pylist(rows, schema)])
    if len(problems) > MAX_LOGGED_PROBLEMS:
        logger.info("%s more are listed in %s", f"{len(problems) - MAX_LOGGED_PROBLEMS:,}", file)
