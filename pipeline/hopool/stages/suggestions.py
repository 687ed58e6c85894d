"""The run's records of which images have a label, and which `hopool suggest` has offered."""

import numpy as np
import pyarrow as pa

from hopool.data.sources.catalogue import find_indices, parse_parquet, serialize_parquet
from hopool.errors import RequestError
from hopool.files import Location
from hopool.methods.numerics.arrays import Array

# How an image came to be labelled. One that was offered in both ways counts as RANDOM.
NOT_OFFERED, CHOSEN, RANDOM = range(3)
CHOSEN_CAVEAT = "chosen images are no random sample: to measure the collection, label one from hopool suggest --random"
SCHEMA = pa.schema({"id": pa.string(), "digest": pa.uint64(), "origin": pa.int8(), "table": pa.string()})


def read_suggestions(run_directory: Location) -> pa.Table:
    """Return a row for each image and each table that offered it."""
    file = run_directory / "cache/suggestions.parquet"
    if (content := file.read_bytes()) is None:
        return SCHEMA.empty_table()
    if (table := parse_parquet(content)) is None:
        raise RequestError(
            f"{file} is corrupt: restore it, or delete it and evaluate the model only on a new random sample"
        )
    return table


def record_suggestions(run_directory: Location, ids: pa.Array, digests: Array, origin: int, table_url: str) -> None:
    previous = read_suggestions(run_directory)
    added = pa.table([ids, digests, [origin] * len(ids), [table_url] * len(ids)], schema=SCHEMA)
    rows = pa.concat_tables([previous, added]).group_by(SCHEMA.names, use_threads=False).aggregate([])
    (run_directory / "cache/suggestions.parquet").write_bytes(serialize_parquet(rows))


def find_origins(suggestions: pa.Table, ids: pa.Array, digests: Array) -> Array:
    """Return NOT_OFFERED, CHOSEN or RANDOM for each image. It is recognized after a rename or an edit."""
    ranked = suggestions.sort_by([("origin", "descending")])
    origins = np.append(ranked["origin"], NOT_OFFERED)
    return np.maximum(origins[find_indices(ids, ranked["id"])], origins[find_indices(digests, ranked["digest"])])


def record_labelled_ids(run_directory: Location, ids: pa.Array) -> None:
    (run_directory / "cache/labelled.parquet").write_bytes(serialize_parquet(pa.table({"id": ids})))


def read_labelled_ids(run_directory: Location) -> pa.ChunkedArray:
    file = run_directory / "cache/labelled.parquet"
    if (table := parse_parquet(file.read_bytes())) is None:
        raise RequestError(f"{file} is missing or corrupt: repeat the run's command, which encodes nothing again")
    return table["id"]
