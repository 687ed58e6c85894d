"""Match the image names in a label file to the ids of a source."""

import re
from collections.abc import Iterator
from functools import cached_property
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hopool.data.labels.tables import build_column, match_cells, normalize_unicode
from hopool.data.sources.catalogue import IMAGE_SUFFIXES, find_indices
from hopool.methods.numerics.arrays import Array

MISSING, AMBIGUOUS = -1, -2
IMAGE_SUFFIX = rf"\.(?:{'|'.join(suffix[1:] for suffix in IMAGE_SUFFIXES)})"


def _normalize_separators(paths: pa.Array) -> pa.Array:
    return pc.replace_substring(normalize_unicode(paths), "\\", "/")


def _normalize_case(paths: pa.Array) -> pa.Array:
    """Upload forms also replace spaces with underscores."""
    return pc.replace_substring(pc.utf8_lower(paths), " ", "_")


def _remove_suffix(paths: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(paths, f"{IMAGE_SUFFIX}$", "")


def _remove_leading_zeros(paths: pa.Array) -> pa.Array:
    """Spreadsheets save 000123 as 123, or 123.0."""
    return pc.replace_substring_regex(paths, r"(^|/)0*(\d+)(\.0)?$", r"\1\2")


_NORMALIZERS = (_normalize_separators, _normalize_case, _remove_suffix, _remove_leading_zeros)


class ImageMatcher:
    """Looks up names among `ids`, caching each normalized form of the ids."""

    def __init__(self, ids: pa.Array) -> None:
        self.ids = ids
        self._normalized_ids: list[pa.Array] = [ids]

    @cached_property
    def _all_indices(self) -> Array:
        return np.arange(len(self.ids))

    def match(self, names: pa.Array) -> Array:
        """Return each name's index among the ids, or MISSING, or AMBIGUOUS if it matches several.

        >>> matcher = ImageMatcher(pa.array(["a/007.jpg", "a/x y.png", "b/007.jpg"]))
        >>> matcher.match(pa.array(["https://host/a/x%20y.png?v=2", "b/7", "7", "c/007.jpg"])).tolist()
        [1, 2, -2, -1]
        """
        indices = self._match_paths(names)
        rows = np.flatnonzero(indices == MISSING)
        rows = rows[match_cells(names.take(rows), r"[%?]|/upload/|^'")]
        for decode in (_remove_formula_escape, _decode_url, _remove_upload_prefix):
            if len(rows := rows[indices[rows] == MISSING]):
                indices[rows] = self._match_paths(build_column(map(decode, names.take(rows).to_pylist())))
        return indices

    def _match_paths(self, names: pa.Array) -> Array:
        """Match exactly, then after each normalizer. One path may have more leading directories than the other."""
        indices = look_up_names(names, self.ids, self._all_indices)
        rows = np.arange(len(names))
        for stage, normalize in enumerate(_NORMALIZERS, 1):
            is_pending = indices[rows] == MISSING
            if not is_pending.any():
                break
            rows, names = rows[is_pending], names.filter(is_pending)
            if stage == len(self._normalized_ids):
                self._normalized_ids.append(normalize(self._normalized_ids[-1]))
            # A name that has a suffix means that file, so only the ids lose theirs.
            names = names if normalize is _remove_suffix else normalize(names)
            indices[rows] = self._match_tails(names, self._normalized_ids[stage])
        return indices

    def _match_tails(self, names: pa.Array, ids: pa.Array) -> Array:
        indices = np.full(len(names), MISSING)
        for tails in _iter_tails(names):
            if len(rows := np.flatnonzero(indices == MISSING)):
                indices[rows] = look_up_names(tails.take(rows), ids, self._all_indices)
        if len(rows := np.flatnonzero(indices == MISSING)) and (id_tails := list(_iter_tails(ids))[1:]):
            owners = np.tile(self._all_indices, len(id_tails))
            indices[rows] = look_up_names(names.take(rows), pa.concat_arrays(id_tails), owners)
        return indices


def _remove_formula_escape(name: str) -> str:
    """hopool's own tables put an apostrophe before an id that a spreadsheet would run as a formula."""
    return name.removeprefix("'")


def _decode_url(url: str) -> str:
    """Return the path in a URL. Label Studio's local storage puts it in the parameter `d`."""
    return unquote(re.sub(r"^.*/local-files/\?d=", "", url).partition("?")[0])


def _remove_upload_prefix(url: str) -> str:
    """Label Studio stores an uploaded file as `upload/PROJECT/HEX-NAME`."""
    return re.sub(r"^.*/upload/(\d+/)?[0-9a-f]{8}-", "", _decode_url(url))


def _iter_tails(paths: pa.Array) -> Iterator[pa.Array]:
    """Yield `paths`, then `paths` with one more leading directory removed each time; null once none is left."""
    while paths.null_count < len(paths):
        yield paths
        parts = pc.list_slice(pc.split_pattern(paths, "/", max_splits=1), 1, 2, return_fixed_size_list=True)
        paths = pc.list_element(parts, 0)


def look_up_names(names: pa.Array, keys: pa.Array, values: Array) -> Array:
    """Return the value of each name's key, MISSING if there is no such key, or AMBIGUOUS if there are several."""
    # Hashing the names, not the keys, keeps a small table fast beside millions of images.
    encoded = names.dictionary_encode()
    hits = find_indices(keys, encoded.dictionary)
    results = np.full(len(encoded.dictionary) + 1, MISSING)
    results[hits[hits >= 0]] = values[hits >= 0]
    results[:-1][np.bincount(hits[hits >= 0], minlength=len(encoded.dictionary)) > 1] = AMBIGUOUS
    return results[np.array(encoded.indices.fill_null(-1))]
