"""What a source and its label tables say about the images that have no label."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from hopool.data.labels.columns import Columns
from hopool.data.labels.groups import encode_groups
from hopool.data.labels.images import SourceImages
from hopool.data.labels.tables import Column, LabelTable
from hopool.methods.numerics.arrays import Array


@dataclass(frozen=True)
class UnlabelledImages:
    images: Array  # indices into the catalogue, without masks and nested copies
    group_hashes: Array | None  # as in `Labels`
    sets: pa.Array | None  # each image's name in a given split, or ""


def find_unlabelled_images(
    labelled: Array, table: LabelTable, columns: Columns, source: SourceImages
) -> UnlabelledImages | None:
    """Return the images that are not among the indices `labelled`. `table` includes its rows without a label."""
    is_unlabelled = source.is_sample & (np.bincount(labelled, minlength=len(source.ids)) == 0)
    if not is_unlabelled.any():
        return None
    images = np.flatnonzero(is_unlabelled & ~source.layout.is_mask & ~source.layout.is_copy)
    table_rows = np.full(len(source.ids), len(table.images))
    table_rows[table.images] = np.arange(len(table.images))

    def select_cells(column: Column) -> pa.Array:
        if column.read_all:
            return column.read_all().take(images)
        return pa.concat_arrays([column.cells, pa.array([""], column.cells.type)]).take(table_rows[images])

    group_hashes = encode_groups(select_cells(columns.group))[1] if columns.group and len(images) else None
    return UnlabelledImages(images, group_hashes, columns.split and select_cells(columns.split))
