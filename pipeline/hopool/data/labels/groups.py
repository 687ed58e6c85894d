"""Find the groups, such as patients, whose images must stay on one side of a split."""

import re
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hopool.data.labels.flags import contains_flags
from hopool.data.labels.layouts import Layout
from hopool.data.labels.tables import (
    Column,
    LabelTable,
    factorize_column,
    format_list,
    is_filled,
    match_cells,
    normalize_name,
    normalize_unicode,
)
from hopool.errors import RequestError
from hopool.job.fingerprints import compute_digest
from hopool.methods.numerics.arrays import Array

SUBDIRECTORY = "subdirectory"  # a value of data.group_column

# Nouns that name a group, in order of precedence: a patient has several lesions or slides.
PERSON_NOUNS = ("patient", "subject", "donor", "participant")
_OTHER_NOUNS = "mrn person individual animal mouse case study exam lesion specimen slide wsi scan series video clip"
_NOUNS = (*PERSON_NOUNS, *_OTHER_NOUNS.split(), "sequence", "group")
_ID_WORD = r"(?:id|uid|instanceuid|identifier|no|nr|num|number|code)"
_GROUP_COLUMN = re.compile(rf"(?:id)?({'|'.join(_NOUNS)})(?:{_ID_WORD}|name)?|.*({'|'.join(PERSON_NOUNS)}){_ID_WORD}")
_ID_COLUMN = re.compile(rf"(?i:[\W_]{_ID_WORD}\W*|^id[\W_].*)$|[a-z]I[Dd]$")
# The first matches a directory such as `case_12/`, and the second a file such as `patient3_left.png`.
_GROUP_PATHS = (
    rf"(?i)(?:^|/)(?P<group>(?:{'|'.join(_NOUNS[:-1])}|sub)[-_ ]?\d+)/",
    rf"(?i)(?:^|[^a-z])(?P<group>(?:{'|'.join(PERSON_NOUNS)})[-_ ]?\d+)",
)


def list_group_columns(table: LabelTable, names: list[str], needs_label: bool) -> list[str]:
    """Return those of the columns `names` that identify groups by their name, in order of precedence."""
    precedence = {}
    may_be_label = needs_label and len(names) == 1
    for name in names:
        if match := _GROUP_COLUMN.fullmatch(normalize_name(name)):
            noun, cells = match[1] or match[2], table.columns[name]
            # `lesion` and `animal` may be labels, unless their values look like ids.
            if noun in PERSON_NOUNS or (not may_be_label and (noun == "group" or _contains_ids(cells, match))):
                precedence[name] = _NOUNS.index(noun)
    return sorted(precedence, key=precedence.__getitem__)


def _contains_ids(cells: pa.Array, name_match: re.Match[str]) -> bool:
    values = cells.unique()
    is_bare_noun = name_match[0] in _NOUNS
    return not contains_flags(values) and (not is_bare_noun or bool(match_cells(values, r"\d|^$").all()))


def combine_group_columns(table: LabelTable, names: list[str]) -> Column | None:
    """Return the first of the columns `names` that groups images, with its empty cells filled from the others."""
    image_count = len(np.unique(table.images)) if names else 0
    names = [
        name
        for name in names
        if re.search("|".join((*PERSON_NOUNS, "group")), normalize_name(name))
        or len(table.columns[name].unique()) < image_count
    ]
    if not names:
        return None
    origin, cells, *_ = table.get_column(names[0])
    _reject_unfilled_cells(table, names[0])
    for name in names[1:]:
        is_replaced = ~is_filled(cells) & is_filled(table.columns[name])
        cells = pc.if_else(is_replaced, pc.binary_join_element_wise(name, table.columns[name], " "), cells)
    return Column(origin, cells)


def _reject_unfilled_cells(table: LabelTable, name: str) -> None:
    """A spreadsheet saves merged cells as text with only their first row filled."""
    has_value = is_filled(table.columns[name])
    if not has_value[0] or not 2 < has_value.sum() <= len(has_value) * 2 / 3:
        return
    if len(table.columns[name].unique()) == has_value.sum() + 1:
        raise RequestError(
            f"line {table.lines[has_value.argmin()]} of {table.name}: {name!r} is empty and no value in it "
            "repeats, as when merged cells are saved as text; fill every row, or set data.group_column = none"
        )


def reject_ambiguous_columns(table: LabelTable, names: list[str], labels: pa.Array | None) -> None:
    """Raise if one of the columns `names` may identify groups, by its name or by its values."""
    if not names:
        return
    rows = np.sort(np.unique(table.images, return_index=True)[1])
    classes = np.zeros(len(rows), int) if labels is None else factorize_column(labels.take(rows))[1]
    for name in names:
        cells = table.columns[name].take(rows)
        has_value = is_filled(cells)
        encoded = cells.filter(has_value).dictionary_encode()
        value_count, row_count = len(encoded.dictionary), has_value.sum()
        pairs = np.unique(np.array(encoded.indices, np.int64) * (classes.max() + 1) + classes[has_value])
        # A column with one value for each class, such as `category_id`, restates the label.
        if not 2 < value_count < row_count or len(pairs) == len(np.unique(classes[has_value])):
            continue
        determines_label = labels is not None and len(pairs) == value_count <= row_count / 2
        if _ID_COLUMN.search(name) or (determines_label and match_cells(encoded.dictionary, r"^[^.:]*\d[^.:]*$").all()):
            raise RequestError(
                f"{row_count:,} images of {table.name} share {value_count:,} values of {name!r}, which may be groups: "
                f"set data.group_column = {name} to keep each on one side of the split, or data.group_column = none"
            )


def find_named_groups(all_ids: pa.Array, images: Array, class_count: int) -> Column | None:
    """Return the groups that the paths of `images` name, as in `patient12/`, unless they may be the classes."""
    ids = all_ids.take(images)
    if match_cells(ids, rf"(?:{'|'.join(_NOUNS[:-1])}|sub)[-_ ]?\d").any():
        for pattern in _GROUP_PATHS:
            cells = _extract_groups(ids, pattern)
            if len(names := cells.filter(is_filled(cells)).unique()) > class_count:
                origin = f"names such as {names[0].as_py()!r} in the paths"
                return Column(origin, cells, partial(_extract_groups, all_ids, pattern))
    return None


def _extract_groups(ids: pa.Array, pattern: str) -> pa.Array:
    return pc.struct_field(pc.extract_regex(ids, pattern), "group").fill_null("")


def has_group_subdirectories(layout: Layout) -> bool:
    """Return whether `<class>/<subdirectory>/` shows groups: numbered names, most of which occur in one class."""
    subdirectories = layout.list_subdirectories()
    names = [name for names in subdirectories.values() for name in names]
    # With one subdirectory each, the first level may still be groups, if the second has a few shared names.
    pairs = {(class_name, name) for (_, class_name), names in subdirectories.items() for name in names}
    if len(names) == len(subdirectories) and not (all(names) and 1 < len(set(names)) < len(pairs)):
        return False
    is_numbered = all(re.search(r"\d", name) for name in names)
    if is_numbered and len(set(names)) > 0.75 * len(names) and len(names) >= 2 * len(subdirectories):
        return True
    (_, class_name), examples = max(subdirectories.items(), key=lambda item: len(item[1]))
    raise RequestError(
        f"the class directory {class_name!r} has the subdirectories {format_list(sorted(examples - {''}), 3)}: "
        f"set data.group_column = {SUBDIRECTORY} if each is a group, such as a patient, that must stay on one side "
        "of the split, or data.group_column = none if not; if the classes are at another level, set data.path_pattern"
    )


def encode_groups(cells: pa.Array) -> tuple[Array, Array]:
    """Return each cell's group index (-1 for none) and a stable hash of its name (0 for none).

    Names that differ only in case, character width or leading zeros are one group, which cannot cause a leak.

    >>> encode_groups(pa.array(["P1", "007", "p1", "7.0", ""]))[0].tolist()
    [0, 1, 0, 1, -1]
    """
    encoded = cells.dictionary_encode()
    keys = pc.utf8_lower(normalize_unicode(encoded.dictionary, "NFKC"))
    names, indices = factorize_column(pc.replace_substring_regex(keys, r"^0*(\d+)(\.0)?$", r"\1"))
    hashes = np.array([compute_digest(name.encode()) if name else 0 for name in names], np.uint64)
    indices = indices[np.array(encoded.indices)]
    return np.where(is_filled(cells), indices, -1), hashes[indices]
