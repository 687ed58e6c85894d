"""The images that labels refer to."""

import io
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property

import numpy as np
import pyarrow as pa
from PIL import ExifTags, Image

from hopool.data.labels.group_matching import GroupMatcher
from hopool.data.labels.layouts import Layout
from hopool.data.labels.matching import ImageMatcher
from hopool.data.sources.catalogue import select_read_columns
from hopool.data.sources.reading import iter_contents
from hopool.data.sources.samples import index_samples
from hopool.errors import RequestError
from hopool.files import Location
from hopool.job.settings import DataSettings
from hopool.methods.numerics.arrays import Array, split_range

ROWS_PER_BATCH = 4096


class SourceImages:
    """A source's catalogue, with the structures that are derived from its ids on demand.

    Labels are read for files. A sample of several files is represented by its first.
    """

    def __init__(self, root: Location, catalogue: pa.Table, data: DataSettings) -> None:
        self.root = root
        self.catalogue = catalogue
        self.ids = catalogue["id"].combine_chunks()
        self.layout = Layout(self.ids)
        self.samples = index_samples(self.ids, data)
        self.is_group_level = data.label_level == "group"

    @cached_property
    def is_sample(self) -> Array:
        """Whether each file is, or represents, a sample."""
        if self.samples is None:
            return np.ones(len(self.ids), bool)
        return np.bincount(self.samples.first_files, minlength=len(self.ids)) > 0

    @cached_property
    def matcher(self) -> ImageMatcher:
        return GroupMatcher(self.ids, self.samples) if self.samples and self.is_group_level else ImageMatcher(self.ids)

    def read_sizes(self, indices: Array) -> Array:
        """Return the width and height of the upright images at `indices`, with shape (n, 2)."""
        distinct, inverse = np.unique(indices, return_inverse=True)
        return np.array(list(self._iter_sizes(distinct))).reshape(-1, 2)[inverse]

    def _iter_sizes(self, indices: Array) -> Iterator[tuple[int, int]]:
        for span in split_range(0, len(indices), ROWS_PER_BATCH):
            rows = select_read_columns(self.catalogue).take(indices[span]).to_pylist()
            for row, content in zip(rows, iter_contents(self.root, rows), strict=True):
                yield _parse_size(row["id"], content)


def _parse_size(image_id: str, content: object) -> tuple[int, int]:
    if isinstance(content, bytes):
        with suppress(OSError, Image.DecompressionBombError), Image.open(io.BytesIO(content)) as image:
            is_transposed = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            return (image.height, image.width) if is_transposed else image.size
    raise RequestError(f"data.boxes needs the size of {image_id}, which cannot be read: replace or remove the file")
