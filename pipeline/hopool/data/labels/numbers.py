"""Read a label column as the numeric target of a regression."""

import re
from collections.abc import Collection

import numpy as np
import pyarrow as pa

from hopool.data.labels.names import ERROR_VALUE, MISSING_WORDS, has_decimal_commas
from hopool.data.labels.tables import LabelTable, factorize_column, normalize_text
from hopool.errors import RequestError
from hopool.job.settings import DataSettings
from hopool.methods.numerics.arrays import Array

MIN_DISTINCT_DECIMALS = 10  # Fewer may be grades.
MIN_NUMERIC_FRACTION = 0.8  # of the distinct values
MAX_DISTINCT_INTEGERS = 20  # More, if they seldom repeat, may be measurements.
MAX_MAGNITUDE = 1e30  # Scores are stored as float32.
_DECORATION = re.compile(r"[$€£¥%]|(?<=\d)[ '\u2019](?=\d{3}(?!\d))")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?")


def is_numeric_target(cells: pa.Array, data: DataSettings, is_literal: bool) -> bool:
    """Return whether `data.task` is regression or, where it is not set, whether `cells` leave no doubt of that."""
    if data.task or is_literal or data.multi_label or data.label_separator:
        return data.task == "regression"
    values = [value for value in cells.unique().to_pylist() if not _is_missing(value, data)]
    numbers = [text for text in map(_remove_decoration, values) if _NUMBER.fullmatch(text.replace(",", "."))]
    # A few other cells, such as `<0.1`, do not make numbers classes. `parse_targets` reports them.
    has_tag_lists = any(re.fullmatch(r"\d+([,;|] ?\d+){2,}", value) for value in values)
    if len(numbers) < max(MIN_DISTINCT_DECIMALS, MIN_NUMERIC_FRACTION * len(values)) or has_tag_lists:
        return False
    if any(re.search(r"[.,]\d*[1-9]|e-", text) for text in numbers):
        return not any("," in text for text in numbers) or has_decimal_commas(numbers, data)
    span = np.ptp([float(text.replace(",", ".")) for text in numbers])
    if len(values) > max(MAX_DISTINCT_INTEGERS, len(cells) / 2) and span > 2 * len(values):
        raise RequestError(
            f"{len(cells):,} labels have {len(values):,} different numbers, such as {values[0]}: "
            "set data.task = regression to predict the number, or data.task = classification if each is a class"
        )
    return False


def parse_targets(cells: pa.Array, table: LabelTable, data: DataSettings) -> Array:
    """Return each cell's number, or NaN if it is missing.

    >>> cells = pa.array(["0,5", "1.250,5 €", "NA", "-1"])
    >>> parse_targets(cells, LabelTable("t.csv", {}, np.arange(4)), DataSettings()).tolist()
    [0.5, 1250.5, nan, -1.0]
    """
    values, indices = factorize_column(cells)
    texts = {index: _remove_decoration(value) for index, value in enumerate(values) if not _is_missing(value, data)}
    separator = _find_thousands_separator(texts.values(), table.name)
    numbers = np.full(len(values), np.nan)
    for index, text in texts.items():
        if separator and re.fullmatch(_build_grouped_pattern(separator), text):
            text = text.replace(separator, "")
        is_valid = not (separator and separator in text) and _NUMBER.fullmatch(text := text.replace(",", "."))
        if not is_valid or abs(float(text)) > MAX_MAGNITUDE:
            raise RequestError(
                f"line {table.lines[(indices == index).argmax()]} of {table.name}: the target {values[index]!r} is not "
                "a number like the others; fix it, list it in data.unknown_labels, or set data.task = classification"
            )
        numbers[index] = float(text)
    return numbers[indices]


def _is_missing(value: str, data: DataSettings) -> bool:
    is_marker = ERROR_VALUE.fullmatch(value) or value.lower() in (*MISSING_WORDS, "na", "-", "")
    return bool(is_marker or {value, value.removesuffix(".0")} & {*data.unknown_labels})


def _remove_decoration(value: str) -> str:
    """Remove currency and percent signs, and spaces or apostrophes between thousands."""
    return _DECORATION.sub("", normalize_text(value).replace("\N{MINUS SIGN}", "-")).strip()


def _build_grouped_pattern(separator: str) -> str:
    return rf"[-+]?[1-9]\d{{0,2}}([{separator}]\d{{3}})+((?![{separator}])[.,]\d+)?"


def _find_thousands_separator(texts: Collection[str], table_name: str) -> str | None:
    """Return the separator that some number shows to be one. Raise if `1,200` may be 1200 or 1.2."""
    grouped = {mark: [text for text in texts if re.fullmatch(_build_grouped_pattern(mark), text)] for mark in ",."}
    for mark, numbers in grouped.items():
        if any(text.count(",") + text.count(".") > 1 for text in numbers):
            return mark
    counts = {mark: sum(mark in text for text in texts) for mark in grouped}
    for mark, numbers in grouped.items():
        if counts[","] and 0 < len(numbers) == counts[mark]:
            raise RequestError(
                f"in {table_name}, the {mark!r} of {numbers[0]!r} may separate thousands or decimals: "
                "save the column without thousands separators, or with another number of decimals"
            )
    return None
