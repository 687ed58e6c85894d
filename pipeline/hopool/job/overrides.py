"""Overrides: dotted keys with values, given as a mapping or as KEY=VALUE strings, and merged into nested tables."""

import copy
import os
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from hopool.errors import RequestError

type Overrides = Mapping[str, Any] | Iterable[str] | None
# (dotted key, value) in the order of application. The value None resets the key or table to its default.
type Assignments = tuple[tuple[str, Any], ...]


def parse_overrides(overrides: Overrides) -> Assignments:
    """Normalize every form of `overrides` to assignments. None and the empty string both become a reset.

    >>> parse_overrides(["Coder.Kind=llc", "seed="]) == parse_overrides({"coder": {"kind": "llc"}, "seed": None})
    True
    """
    if isinstance(overrides, Mapping):
        return tuple(_iter_assignments(overrides))
    return tuple(assignment for text in overrides or () for assignment in _iter_assignments(_parse_assignment(text)))


def _iter_assignments(tables: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tables.items():
        key = prefix + str(name).strip().lower().replace("-", "_")
        if isinstance(value, Mapping) and value:
            yield from _iter_assignments(value, f"{key}.")
        elif isinstance(value, str) and not value:
            yield key, None
        else:
            yield key, os.fspath(value) if isinstance(value, os.PathLike) else copy.deepcopy(value)


def _parse_assignment(text: str) -> dict[str, Any]:
    key, separator, value = text.partition("=")
    if not separator:
        raise RequestError(f"--set expects KEY=VALUE, such as coder.alpha=0.1; got {text!r}")
    return {key: parse_value(value)}


def parse_value(text: str) -> Any:
    """Parse a TOML list, table or quoted string. The key's type converts any other text, so 007 can stay a string."""
    text = text.strip() or text  # Whitespace alone is a value, such as a label separator.
    if not text.startswith(("[", "{", '"', "'")):
        return text
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text


def flatten_tables(tables: Mapping[str, Any]) -> dict[str, Any]:
    """Return nested `tables` as a mapping from dotted keys to values."""
    return dict(_iter_assignments(tables))


def merge_overrides(tables: Mapping[str, Any], overrides: Overrides) -> dict[str, Any]:
    """Return a copy of the nested `tables` with `overrides` applied. A reset removes its key."""
    return apply_assignments(tables, parse_overrides(overrides))


def apply_assignments(tables: Mapping[str, Any], assignments: Assignments, keep_resets: bool = False) -> dict[str, Any]:
    """Return a copy of `tables` with `assignments` applied. With `keep_resets`, a reset is stored as None."""
    merged = copy.deepcopy(dict(tables))
    for key, value in assignments:
        *table_names, name = key.split(".")
        is_removal = value is None and not keep_resets
        table = merged
        for depth, table_name in enumerate(table_names, 1):
            # A reset must not create its table: an empty `late` table would add a part to the signature.
            table = table.get(table_name, {}) if is_removal else table.setdefault(table_name, {})
            if not isinstance(table, dict):
                raise RequestError(f"cannot set {key}: {'.'.join(table_names[:depth])} is a value, not a table")
        if is_removal:
            table.pop(name, None)
        elif isinstance(value, Mapping):  # Only an empty table is left unflattened.
            table.setdefault(name, {})
        else:
            table[name] = value
    return merged
