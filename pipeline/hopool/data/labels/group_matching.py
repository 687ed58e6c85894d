"""Match the names in a label file to groups, such as wells."""

import re

import numpy as np
import pyarrow as pa

from hopool.data.labels.matching import IMAGE_SUFFIX, MISSING, ImageMatcher, look_up_names
from hopool.data.labels.tables import build_column, match_cells, normalize_text
from hopool.data.sources.samples import SampleIndex
from hopool.methods.numerics.arrays import Array


class GroupMatcher(ImageMatcher):
    """Matches a group's name to its first file, and a name with an image suffix to that file."""

    def __init__(self, ids: pa.Array, samples: SampleIndex) -> None:
        super().__init__(ids)
        self.samples = samples
        self._normalized_names = _normalize_names(samples.ids)

    def match(self, names: pa.Array) -> Array:
        indices = look_up_names(names, self.samples.ids, self.samples.first_files)
        rows = np.flatnonzero(indices == MISSING)
        normalized = _normalize_names(names.take(rows))
        indices[rows] = look_up_names(normalized, self._normalized_names, self.samples.first_files)
        if len(rows := np.flatnonzero((indices == MISSING) & match_cells(names, IMAGE_SUFFIX))):
            indices[rows] = super().match(names.take(rows))
        return indices


def _normalize_names(names: pa.Array) -> pa.Array:
    """Ignore case, leading zeros, separators before a number, and what spreadsheets add.

    >>> _normalize_names(pa.array(["B03", "b - 3", "007", "7.0", "Plate 1/B03", "1_2"])).to_pylist()
    ['b3', 'b3', '7', '7', 'plate1/b3', '1/2']
    """
    encoded = names.dictionary_encode()
    texts = (re.sub(r"^'|(?<=\d)\.0$", "", normalize_text(name)) for name in encoded.dictionary.to_pylist())
    texts = (re.sub(r"(?<=[^\W\d_])[\W_]+(?=\d)|(?<![\d.])0+(?=\d)", "", text) for text in texts)
    return build_column([re.sub(r"[\s/\\_:-]+", "/", text) for text in texts]).take(encoded.indices)
