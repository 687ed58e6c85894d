"""CSV, TSV, and lists whose cells are separated by spaces."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice

from hopool.data.labels.formats.files import LabelFile
from hopool.data.labels.formats.headers import HEAD_ROWS, KNOWN_NAMES, Line, build_table, has_image_name
from hopool.data.labels.layouts import SPLIT_ALIASES
from hopool.data.labels.matching import MISSING
from hopool.data.labels.tables import LabelTable, build_column, normalize_name
from hopool.data.sources.catalogue import IMAGE_SUFFIXES
from hopool.errors import RequestError


def read_delimited(file: LabelFile) -> LabelTable:
    text = file.text
    head = text[:100_000].splitlines()[:1000]
    delimiter = max("\t,;| ", key=lambda delimiter: _rank_delimiter(head, delimiter))
    if delimiter == " ":
        text = re.sub(r"(?m)^#(?=\D).*$|[ \t]+(?=\r|\n|\Z)", "", text)
    if "NA" in text and len(head) > 1 and re.fullmatch(rf'("[^"]*"[{delimiter}]?)+', head[0]) and '"' in head[1]:
        # R quotes every text cell, and writes a missing value as a bare NA.
        text = re.sub(rf'("[^"]*")|(?<=[{delimiter}\n])NA(?=[{delimiter}\r\n]|\Z)', lambda m: m[1] or '""', text)
    lines = iter_lines(file.name, text, delimiter)
    return build_table(file, _join_words(file, lines) if delimiter == " " else lines)


def iter_lines(name: str, text: str, delimiter: str) -> Iterator[Line]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            yield reader.line_num, cells
    except csv.Error as error:
        raise RequestError(f"line {reader.line_num} of {name} has a stray or unclosed quote ({error})") from None


def _rank_delimiter(head: list[str], delimiter: str) -> tuple[bool, bool, bool, int]:
    """Tags inside cells may be joined by another separator, but only the delimiter splits the header too."""
    all_rows = list(islice(filter(None, csv.reader(head, delimiter=delimiter)), HEAD_ROWS))
    rows = [row for row in all_rows if len(row) > 1]
    is_named = any(normalize_name(cell) in KNOWN_NAMES for row in rows for cell in row)
    widths = [len(row) for row in rows]
    is_frequent = 2 * len(rows) >= len(all_rows) or is_named
    return bool(rows) and is_frequent, delimiter != " ", is_named, max(map(widths.count, widths), default=0)


def _join_words(file: LabelFile, lines: Iterator[Line]) -> Iterator[Line]:
    """In a list of `path label`, rejoin the words of a path or a label that contains spaces."""
    head = list(islice(lines, 20 * HEAD_ROWS))
    lines, rows = chain(head, lines), [list(cells) for _, cells in head if cells]
    if spaced := [row for row in rows if _count_path_words(row) > 1]:
        # The words before an image's name may be other columns instead.
        paths = [" ".join(row[: _count_path_words(row)]) for row in spaced]
        if (file.source.matcher.match(build_column(paths)) == MISSING).all():
            yield from lines
            return
    has_columns = _has_columns(rows)
    for number, cells in lines:
        if len(cells) > 2:
            count = _count_path_words(cells)
            cells = [" ".join(cells[:count]), *(cells[count:] if has_columns else [" ".join(cells[count:])])]
        yield number, cells


def _count_path_words(words: Sequence[str]) -> int:
    return next((count for count, word in enumerate(words, 1) if word.lower().endswith(IMAGE_SUFFIXES)), 1)


def _has_columns(rows: list[list[str]]) -> bool:
    """Return whether the words after each path are columns: a header names them, or one is a number, id or split."""
    if any(
        len(row) > 2 and not has_image_name(row) and KNOWN_NAMES & set(map(normalize_name, row)) for row in rows[:3]
    ):
        return True
    rows = [row[_count_path_words(row) :] for row in rows[len(rows) // 2 :]]  # below any title
    if len(set(map(len, rows))) != 1 or len(rows[0]) < 2:
        return False
    columns = zip(*rows, strict=True)
    return any(all(re.search(r"\d", word) or word.lower() in SPLIT_ALIASES for word in column) for column in columns)
