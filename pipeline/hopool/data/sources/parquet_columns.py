"""Interpret the columns of a Parquet file: which holds the images, and what the others say about them."""

import re
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from hopool.data.sources.columns import (
    SourceColumns,
    find_column,
    format_cell,
    format_column,
    get_requested_columns,
    is_text_type,
    normalize_name,
    remove_column_credentials,
)
from hopool.errors import RequestError
from hopool.files import parse_json
from hopool.job.settings import DataSettings

# Prefixes of the catalogue's columns that come from the file
TEXT_PREFIX = "column:"
CLASS_PREFIX = "class:"
IMAGE_COLUMN_NAMES = ("image", "img", "imagebytes", "jpg", "jpeg", "png", "webp")
MIN_MEAN_IMAGE_BYTES = 100  # Shorter binary values are hashes or keys.
UNLABELLED_INDEX = -1
# The catalogue is held in memory, so it omits these columns unless a setting names them.
_OMITTED_NAME = re.compile(r"caption|description|prompt|exif|embedding|pixel|inputids|sha\d|md5|url$|^text$|indexlevel")


def _is_binary_type(data_type: pa.DataType) -> bool:
    if pa.types.is_dictionary(data_type):
        return _is_binary_type(data_type.value_type)
    return data_type in (pa.binary(), pa.large_binary(), pa.binary_view())


def get_leaf_index(parquet: pq.ParquetFile, path: str) -> int:
    return [parquet.schema.column(index).path for index in range(len(parquet.schema))].index(path)


def find_image_columns(parquet: pq.ParquetFile, data: DataSettings) -> dict[str, str]:
    """Return the path of the binary leaf of each column that may be the images, by the column's name."""
    leaves, likely_names = {}, []
    for field in parquet.schema_arrow:
        is_struct = pa.types.is_struct(field.type) and field.type.get_field_index("bytes") >= 0
        if not _is_binary_type(field.type.field("bytes").type if is_struct else field.type):
            continue
        path = f"{field.name}.bytes" if is_struct else field.name
        index = get_leaf_index(parquet, path)
        chunks = [parquet.metadata.row_group(group).column(index) for group in range(parquet.num_row_groups)]
        if all(chunk.statistics and chunk.statistics.null_count == chunk.num_values for chunk in chunks):
            continue
        leaves[field.name] = path
        byte_count = sum(chunk.total_uncompressed_size for chunk in chunks)
        if is_struct or byte_count >= MIN_MEAN_IMAGE_BYTES * (parquet.metadata.num_rows + 2 * len(chunks)):
            likely_names.append(field.name)
    if data.image_column and (requested := find_column(parquet.schema_arrow.names, data.image_column)):
        return {name: path for name, path in leaves.items() if name == requested}
    names = [name for name in leaves if normalize_name(name) in IMAGE_COLUMN_NAMES] or likely_names
    return {name: leaves[name] for name in names}


def list_text_columns(parquet: pq.ParquetFile) -> list[str]:
    """Return the names of the columns and struct fields that hold scalars, or lists of text or integers."""

    def is_scalar(data_type: pa.DataType) -> bool:
        checks = is_text_type, pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_temporal
        return any(check(data_type) for check in checks)

    def is_convertible(data_type: pa.DataType) -> bool:
        if (item_type := getattr(data_type, "value_type", None)) is None:
            return is_scalar(data_type)
        return is_scalar(item_type) and not pa.types.is_floating(item_type)

    return [field.name for column in parquet.schema_arrow for field in column.flatten() if is_convertible(field.type)]


def read_text_columns(
    parquet: pq.ParquetFile, name: str, names: list[str]
) -> tuple[dict[str, pa.Array], tuple[str, ...]]:
    """Return the columns `names` as text, and the names of those that are ClassLabels. `name` is for messages."""
    table = parquet.read(names, use_threads=False).flatten()
    metadata = parse_json((parquet.schema_arrow.metadata or {}).get(b"huggingface"))
    features = metadata.get("info", metadata).get("features") if isinstance(metadata, dict) else None
    columns, class_columns = {}, []
    for column_name in names:
        class_names = _find_class_names(features, [column_name]) or _find_class_names(features, column_name.split("."))
        if class_names:
            columns[column_name] = _decode_class_indices(table[column_name], class_names, f"{column_name!r} of {name}")
            class_columns.append(column_name)
        else:
            columns[column_name] = format_column(table[column_name])
    return columns, tuple(class_columns)


def _find_class_names(feature: Any, path: list[str]) -> list[str] | None:
    """Return the names of the Hugging Face ClassLabel at `path` below `feature`, inside any list features."""
    if isinstance(feature, list) and feature:
        return _find_class_names(feature[0], path)
    if not isinstance(feature, dict):
        return None
    if "_type" in feature and "feature" in feature:
        return _find_class_names(feature["feature"], path)
    if path:
        return _find_class_names(feature.get(path[0]), path[1:])
    if feature.get("_type") != "ClassLabel":
        return None
    return list(map(str, feature.get("names") or range(feature.get("num_classes") or 0)))


def _decode_class_indices(column: pa.ChunkedArray, class_names: list[str], description: str) -> pa.Array:
    def decode(value: Any) -> Any:
        if isinstance(value, list):
            return [class_name for class_name in map(decode, value) if class_name is not None]
        if value is None or value == UNLABELLED_INDEX or value != value:
            return None
        if isinstance(value, str):
            return value
        if value not in range(len(class_names)):
            raise RequestError(f"the column {description} has the class index {value}, but {len(class_names)} names")
        return class_names[int(value)]

    return pa.array((format_cell(decode(value)) for value in column.to_pylist()), pa.string())


def read_annotation_columns(
    parquet: pq.ParquetFile, path: str, excluded_names: list[str], data: DataSettings
) -> dict[str, pa.Array]:
    """Return prefixed columns for the catalogue, including the Hive partitions in `path`, such as `split=train/`."""
    requested = get_requested_columns(data)
    names = [
        name
        for name in list_text_columns(parquet)
        if normalize_name(name) in requested
        or not (name in excluded_names or _OMITTED_NAME.search(normalize_name(name)))
    ]
    columns, class_columns = read_text_columns(parquet, path or "the source", names)
    for name, value in re.findall(r"([^/=]+)=([^/]*)/", path):
        text = "" if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
        columns.setdefault(name, pa.repeat(pa.scalar(text), parquet.metadata.num_rows))
    return {
        (CLASS_PREFIX if name in class_columns else TEXT_PREFIX) + name: remove_column_credentials(column)
        for name, column in columns.items()
    }


def is_annotation_column(name: str) -> bool:
    return name.startswith((TEXT_PREFIX, CLASS_PREFIX))


def get_annotation_columns(name: str, images: pa.Table) -> SourceColumns:
    """Return the columns that `read_annotation_columns` added to the catalogue `images`."""
    columns, class_columns = {}, []
    for prefixed_name in filter(is_annotation_column, images.column_names):
        column_name = prefixed_name.partition(":")[2]
        if column_name in columns:
            raise RequestError(f"only some Parquet files in {name} have class names for the column {column_name!r}")
        cells = images[prefixed_name].combine_chunks().fill_null("")
        if prefixed_name.startswith(CLASS_PREFIX):
            class_columns.append(column_name)
        elif column_name == "label" and pc.any(pc.equal(cells, "0")).as_py():  # class indices without their names
            cells = pc.if_else(pc.equal(cells, str(UNLABELLED_INDEX)), "", cells)
        columns[column_name] = cells
    indices = np.arange(len(images))
    return SourceColumns(name, indices, indices + 1, columns, tuple(class_columns))
