"""Tables of records: JSON, JSON Lines and Parquet."""

import numpy as np
import pyarrow as pa

from hopool.data.labels.formats.annotations import build_record_table, format_value
from hopool.data.labels.formats.files import LabelFile
from hopool.data.labels.tables import LabelTable, build_column
from hopool.data.sources.catalogue import parse_parquet
from hopool.data.sources.columns import format_column
from hopool.errors import RequestError


def read_json(file: LabelFile) -> LabelTable:
    """Read an object for each row, or one object that maps image names to labels."""
    records = file.records
    if len(records) == 1 and file.location.name.lower().endswith(".json"):
        items = file.first_record.items()
        rows = [{**(value if isinstance(value, dict) else {"label": value}), "/image": key} for key, value in items]
        if rows and (file.source.matcher.match(build_column(list(file.first_record)[:100])) >= 0).any():
            return build_record_table(file.name, rows, range(1, len(rows) + 1), settings={"id_column": "/image"})
    return build_record_table(file.name, list(records.values()), records)


def read_parquet(file: LabelFile) -> LabelTable:
    if (table := parse_parquet(file.read_bytes())) is None:
        raise RequestError(f"{file.name} is not a readable Parquet file")
    columns = {name: _convert_to_text(table[name]) for name in table.column_names}
    return LabelTable(file.name, columns, np.arange(1, len(table) + 1))


def _convert_to_text(column: pa.ChunkedArray) -> pa.Array:
    if pa.types.is_nested(column.type):
        return build_column(map(format_value, column.to_pylist()))
    return format_column(column)
