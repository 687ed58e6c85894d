"""Read a label column, whose cells name a class or list tags, into a label matrix."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import sparse

from hopool.data.labels.tables import factorize_column, normalize_text
from hopool.data.sources.columns import LIST_SEPARATOR
from hopool.errors import RequestError
from hopool.job.settings import DataSettings
from hopool.methods.numerics.arrays import Array

MAX_CLASSES = 20_000
_SEPARATORS = r"[;|,\n]"
_NUMBER = re.compile(r"[-+]?[$€£]?(\d+|\d*[.,]\d+)([eE][-+]?\d+)?\s?%?")
_INTEGER = re.compile(r"([-+]?\d+)(\.0+)?")
ERROR_VALUE = re.compile(r"#N/A|#[A-Z/0]+[!?]|<NA>|\\N")  # written by Excel, pandas and databases
MISSING_WORDS = ("nan", "null", "n/a", "?")
_FLAG_VECTOR = re.compile(rf"[\[({LIST_SEPARATOR}]?\s*[01](\.0*)?([\s,;|]+[01](\.0*)?)+\s*[\])]?")


def find_labelled_cells(cells: pa.Array, data: DataSettings) -> Array:
    """Return whether each cell holds a label, as opposed to nothing or a marker of a missing value."""
    values, indices = factorize_column(cells)
    markers = {*data.unknown_labels} - {"none"} if data.unknown_labels else _infer_missing_markers(set(values) - {""})
    return np.array([bool(value) and not {value, value.removesuffix(".0")} & markers for value in values], bool)[
        indices
    ]


def _infer_missing_markers(values: set[str]) -> set[str]:
    markers = set(filter(ERROR_VALUE.fullmatch, values))
    words = {value for value in values if value.lower() in (*MISSING_WORDS, "na", "-")}
    others = values - markers - words
    if others and all(map(_NUMBER.fullmatch, others)):
        negatives = {value for value in others if value.startswith("-")}
        indices = {value.removesuffix(".0") for value in others - negatives}
        # -1 and 1 are two classes. Beside 0 and 1, -1 may be a third.
        is_index = negatives <= {"-1", "-1.0"} and len(indices) > 1 and all(map(str.isdigit, indices))
        markers |= words | (negatives if is_index else set())
        ambiguous = negatives if is_index and indices == {"0", "1"} else set()
    else:
        ambiguous = {word for word in words if word.lower() in MISSING_WORDS}
    if ambiguous:
        value = min(ambiguous)
        raise RequestError(
            f"the label {value!r} may be a class or a missing value: set data.unknown_labels = {value} "
            "to leave its images out, or data.unknown_labels = none to make it a class"
        )
    return markers


def build_matrix_from_names(
    cells: pa.Array, data: DataSettings, is_literal: bool, has_repeated_images: bool
) -> tuple[sparse.csr_matrix, list[str]]:
    """Return a matrix in which the classes that a cell names are positive and all others negative, and the classes.

    With `is_literal`, each cell is exactly one name.
    """
    values, indices = factorize_column(cells)
    tag_lists = [[value] for value in values] if is_literal else _parse_cells(values, data, has_repeated_images)
    counts: Counter[str] = Counter()
    for tags, count in zip(tag_lists, np.bincount(indices, minlength=len(values)), strict=True):
        counts.update(dict.fromkeys(tags, int(count)))
    class_names = _merge_spellings(counts, data)
    classes = sorted(set(class_names.values()), key=_get_natural_key)
    if len(classes) > MAX_CLASSES:
        raise RequestError(
            f"the labels name {len(classes):,} classes, over the limit of {MAX_CLASSES:,}: check data.label_column"
        )
    class_indices = {name: index for index, name in enumerate(classes)}
    rows = [sorted({class_indices[class_names[tag]] for tag in tags}) for tags in tag_lists]
    columns, offsets = [column for row in rows for column in row], np.cumsum([0, *map(len, rows)])
    matrix = sparse.csr_matrix((np.ones(len(columns), np.int8), columns, offsets), (len(values), len(classes)))
    return matrix[indices], classes


def _get_natural_key(name: str) -> list[Any]:
    return [[int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name.casefold())], name]


def _parse_cells(cells: list[str], data: DataSettings, has_repeated_images: bool) -> list[list[str]]:
    if all(map(_FLAG_VECTOR.fullmatch, cells)):
        vectors = [re.findall(r"([01])(?:\.0*)?", cell) for cell in cells]
        if len(cells) > 1 and len(set(map(len, vectors))) == 1 and not all(map(_NUMBER.fullmatch, cells)):
            return [[str(index) for index, flag in enumerate(vector) if flag == "1"] for vector in vectors]
    if has_decimal_commas(cells, data):
        separator = None
    else:
        separator = _choose_separator([cell for cell in cells if _parse_list(cell) is None], data, has_repeated_images)
    tag_lists = [_split_cell(cell, separator) for cell in cells]
    tags = {tag for tags in tag_lists for tag in tags}
    if all(map(_INTEGER.fullmatch, tags)):
        # pandas writes 1 as 1.0 in a column that has missing values, and concatenated tables have both.
        if any("." not in tag for tag in tags):
            return [[tag.partition(".")[0] for tag in tags] for tags in tag_lists]
    elif data.task is None and all(map(_NUMBER.fullmatch, tags)):
        _reject_decimals(tags)
    return tag_lists


def has_decimal_commas(cells: Sequence[str], data: DataSettings) -> bool:
    """`1,2` is two tags if the user says so, or if 1 and 2 also occur alone."""
    if data.multi_label or data.label_separator or not all(map(_NUMBER.fullmatch, cells)):
        return False
    return not {part for cell in cells for part in cell.split(",")} <= set(cells)


def _reject_decimals(values: Collection[str]) -> None:
    if decimals := [value for value in values if re.search(r"[.,]\d*[1-9]|[eE]-", value)]:
        example = min(decimals)
        advice = ", or data.multi_label = true if commas separate tags" if "," in example else ""
        raise RequestError(
            f"the labels are decimal numbers such as {example!r}: set data.task = regression to predict the number, "
            f"or data.task = classification to make each of the {len(values):,} values a class{advice}"
        )


def _parse_list(cell: str) -> list[str] | None:
    """Return the items of a list as JSON, Python, NumPy or R writes it, or None if `cell` is not one."""
    if cell.startswith(LIST_SEPARATOR):
        return cell.split(LIST_SEPARATOR)
    if re.match(r"""(?s)\[?\s*\{\s*(["']).*?\1\s*:""", cell):
        raise RequestError(f"the label {cell[:60]!r} is a JSON object, not a name: check data.label_column")
    if not re.fullmatch(r"""(?s)\[.*\]|c?\(\s*["'].*\)|\{\s*["'].*\}""", cell):
        return None
    quoted = [single or double for single, double in re.findall(r"'([^']*)'|\"([^\"]*)\"", cell)]
    return quoted or re.split(r"[,\s]" if re.fullmatch(r"\[[\d.\s]*\]", cell) else ",", cell[1:-1])


def _split_cell(cell: str, separator: str | None) -> list[str]:
    if (parts := _parse_list(cell)) is None:
        cell = re.sub(r"^'(?=[=+\-@])", "", cell)  # hopool's own tables escape what a spreadsheet would run.
        parts = re.split(separator, cell) if separator else [cell]
    return [" ".join(part.split()) for part in parts if part.strip()]


def _choose_separator(cells: list[str], data: DataSettings, has_repeated_images: bool) -> str | None:
    """Return a regular expression. A separator may be part of a name, so the parts must behave like tags."""
    if data.label_separator or data.multi_label is False:
        return data.label_separator and re.escape(data.label_separator)
    lists = {cell: parts for cell in cells if len(parts := _split_cell(cell, _SEPARATORS)) > 1}
    if not lists:
        return _choose_space_separator(cells, data, has_repeated_images)
    counts = Counter(part.casefold() for parts in lists.values() for part in parts)
    whole_cells = {cell.casefold() for cell in cells}
    is_wrapped = not any(re.search("[;|,]", cell) for cell in lists)  # A line break may only wrap a long name.
    if data.multi_label or (counts.keys() <= whole_cells if is_wrapped else counts.keys() & whole_cells):
        return _SEPARATORS
    if is_wrapped and all(" ".join(cell.casefold().split()) in whole_cells for cell in lists):
        return None
    if max(counts.values()) > 1 or counts.keys() & whole_cells:
        raise RequestError(
            f"the label {next(iter(lists))!r} may be one name or several tags: set data.multi_label to false or true"
        )
    return None


def _choose_space_separator(cells: list[str], data: DataSettings, has_repeated_images: bool) -> str | None:
    """Words are tags if there are fewer words than combinations, and some also occur alone."""
    combinations = {frozenset(cell.casefold().split()) for cell in cells}
    counts = Counter(word for words in combinations for word in words)
    shared_words = {word for word, count in counts.items() if count > 1}
    has_tags = len(counts) < len(combinations) and any(frozenset([word]) in combinations for word in shared_words)
    has_tags |= bool(shared_words) and all(map(str.isdigit, counts))
    if has_tags and data.multi_label and not has_repeated_images:
        return r"\s"
    if has_tags or (data.multi_label and shared_words and not has_repeated_images):
        raise RequestError(
            f"the label {max(cells, key=lambda cell: len(cell.split()))!r} may be one name or several tags: "
            'set data.label_separator to " " if spaces separate tags, or to ";" if they do not'
        )
    return _SEPARATORS if data.multi_label else None


def _merge_spellings(counts: Counter[str], data: DataSettings) -> dict[str, str]:
    """Map each name to the most frequent of those that differ from it only in case, width or a final full stop."""
    spellings = defaultdict(list)
    for name in sorted(counts, key=lambda name: (-counts[name], name)):
        spellings[name if data.match_case else normalize_text(name).rstrip(".")].append(name)
    for names in spellings.values():
        if len(names) > 1 and len(names[0]) < 3 and data.match_case is None:
            raise RequestError(
                f"{names[0]!r} and {names[1]!r} may be two classes or one: set data.match_case to true or false"
            )
    return {name: names[0] for names in spellings.values() for name in names}
