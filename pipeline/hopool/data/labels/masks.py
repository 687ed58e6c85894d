"""Find the images of a source that are not samples: segmentation masks, and a nested copy of the collection."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hopool.data.labels.tables import factorize_column, get_directories, match_cells
from hopool.data.sources.catalogue import find_indices
from hopool.methods.numerics.arrays import Array

_WORD = r"(?:masks?|(?:tri)?maps?|segs?|segmentations?(?:class|object)?|gt|ground[-_ ]?truths?|labels?|annotations?)"
# Each pattern's groups are the text that remains without the word. `face_mask/` is a plausible class, so it differs.
_DIRECTORY = rf"/(?:{_WORD}(?:/{_WORD})*|([^/]+)[-_ ](?:masks|gt|labels))/"
_FILE = rf"[-_. ]{_WORD}(?:[-_ ]\d)?(\.\w+)$|(/){_WORD}[-_ ]([^/]+)$"
_IMAGE_WORD = r" (?:(?:jpeg)?images?|imgs?|train|test|val)\b"


def find_masks(ids: pa.Array) -> Array:
    """Return whether each image is a mask: without a word such as `mask`, its path is that of another image.

    >>> find_masks(pa.array(["a/1.jpg", "a/1_mask.png", "a/masks/1.png", "mask/1.png"])).tolist()
    [False, True, True, False]
    """
    is_mask = match_cells(ids, _WORD)
    rows = np.flatnonzero(is_mask)
    paths = _get_rooted_paths(ids.take(rows))
    # Masks are seldom lossy, so a JPEG file needs the least ambiguous word.
    is_plausible = ~match_cells(paths, r"\.jpe?g$") | match_cells(paths, "mask")
    is_mask[rows] = is_plausible & match_cells(paths, f"{_DIRECTORY}|{_FILE}")
    if not is_mask.any():
        return is_mask
    paths = paths.filter(is_mask[rows])
    originals = pc.replace_substring_regex(pc.replace_substring_regex(paths, _FILE, r"\1\2\3"), _DIRECTORY, r"/\1/")
    is_paired = find_indices(_get_words(originals), _get_words(_get_rooted_paths(ids.filter(~is_mask)))) >= 0
    directories = factorize_column(get_directories(paths))[1]
    is_mostly_paired = 2 * np.bincount(directories, is_paired) > np.bincount(directories)
    is_mask[is_mask] = is_paired | is_mostly_paired[directories]
    return is_mask


def find_nested_copies(ids: pa.Array, directories: list[str]) -> Array:
    """Return whether each image is in `PARENT/COPY/`, a directory that repeats the other directories of `PARENT/`."""
    is_copy, known = np.zeros(len(ids), bool), set(directories)
    children: dict[str, list[str]] = {}
    for directory in directories:
        parent, _, name = directory.rpartition("/")
        children.setdefault(parent, []).append(name)
    for copy, names in children.items():
        parent = copy[: copy.rfind("/") + 1]
        if copy and len(names) > 1 and all(parent + name in known for name in names):
            rows = np.flatnonzero(pc.starts_with(ids, f"{copy}/"))
            originals = pc.replace_substring(ids.take(rows), f"{copy}/", parent, max_replacements=1)
            is_copy[rows] = (find_indices(originals, ids) >= 0).all()
            break
    return is_copy


def _get_rooted_paths(ids: pa.Array) -> pa.Array:
    return pc.binary_join_element_wise("/", pc.utf8_lower(ids), "")


def _get_words(paths: pa.Array) -> pa.Array:
    """Remove the suffix, the punctuation, and words that an image's path has and its mask's path may lack."""
    words = pc.replace_substring_regex(paths, r"\.\w+$|[-_. /]+", " ")
    return pc.replace_substring_regex(words, _IMAGE_WORD, "")
