"""Validate tables, and report the first error in one line that names the key."""

import difflib
from collections.abc import Iterator, Mapping
from typing import Any, get_args, get_origin

from pydantic import ValidationError

from hopool.errors import RequestError
from hopool.job.overrides import Assignments, flatten_tables
from hopool.job.section import Section
from hopool.job.settings import Job


def validate_section[S: Section](section_type: type[S], tables: Mapping[str, Any], prefix: str = "") -> S:
    """Return `tables` as a `section_type`, or raise `RequestError`. `prefix` is the section's key in the job."""
    try:
        return section_type.model_validate(tables)
    except ValidationError as exception:
        # A misspelled key can cause other errors, so it is reported first.
        error = min(exception.errors(), key=lambda error: error["type"] != "extra_forbidden")
    key = ".".join(name for name in (prefix, *error["loc"]) if name and isinstance(name, str) and name != "[key]")
    if error["type"] == "extra_forbidden":
        raise _make_unknown_key_error(next(iter(flatten_tables({key: error["input"]}))))
    if error["type"] == "value_error":
        message = str(error["ctx"]["error"])
        raise RequestError(f"{key}: {message}" if key else message)
    reason = "it is a table of keys" if error["type"] in ("model_type", "dict_type") else error["msg"]
    raise RequestError(f"{key} cannot be {error['input']!r}: {reason[0].lower()}{reason[1:]}")


def check_reset_keys(assignments: Assignments) -> None:
    """Raise `RequestError` for a reset of an unknown key, which leaves nothing for `validate_section` to reject."""
    for key, value in assignments:
        if value is None and not _is_known_key(key):
            raise _make_unknown_key_error(key)


def _is_section_type(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, Section)


def _is_known_key(key: str) -> bool:
    annotation: Any = Job
    for name in key.split("."):
        if get_origin(annotation) is dict:
            annotation = get_args(annotation)[1]
        elif _is_section_type(annotation) and name in annotation.model_fields:
            annotation = annotation.model_fields[name].annotation
        else:
            return False
    return True


def iter_keys(section_type: type[Section] = Job) -> Iterator[str]:
    """Yield every dotted key of `section_type`, with NAME in place of the name of a modality or part."""
    for name, field in section_type.model_fields.items():
        annotation: Any = field.annotation
        prefix = name
        if get_origin(annotation) is dict:
            annotation = get_args(annotation)[1]
            prefix = f"{name}.NAME"
        if _is_section_type(annotation):
            yield from (f"{prefix}.{key}" for key in iter_keys(annotation))
        else:
            yield name


def _make_unknown_key_error(key: str) -> RequestError:
    def compute_similarity(candidate: str) -> float:
        pairs = [(key, candidate), (key.rpartition(".")[2], candidate.rpartition(".")[2])]
        return sum(difflib.SequenceMatcher(None, *pair).ratio() for pair in pairs)

    table_name = [*key.split("."), "NAME"][1]
    candidates = (
        candidate.replace("NAME", table_name, 1)
        for candidate in iter_keys()
        if "NAME" not in candidate or key[:3] == candidate[:3]
    )
    return RequestError(f"unknown key {key}; did you mean {max(candidates, key=compute_similarity)}?")
