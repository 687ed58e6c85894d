"""A label file, read and parsed at most once however many readers examine it."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from hopool.data.labels.images import SourceImages
from hopool.errors import RequestError
from hopool.files import Location, parse_file_size
from hopool.job.settings import DataSettings

MAX_FILE_BYTES = 1_500_000_000


@dataclass(frozen=True)
class LabelFile:
    location: Location
    name: str  # for messages
    source: SourceImages
    data: DataSettings
    directory: str | None = None  # the prefix of the ids that it labels, if it was found at a standard path

    def get_sibling(self, name: str) -> Self:
        return replace(self, location=self.location.parent / name, name=name)

    @cached_property
    def version(self) -> str | None:
        """None if the location is a directory or does not exist."""
        return self.location.get_version()

    def read_bytes(self) -> bytes:
        if self.version is None:
            raise RequestError(
                f"{self.location} is neither a file, nor a directory of VOC lists or of one file for each split"
            )
        if parse_file_size(self.version) > MAX_FILE_BYTES:
            raise RequestError(f"{self.name} is over {MAX_FILE_BYTES:,} bytes: keep only the columns that are needed")
        return self.location.read_bytes() or b""

    @cached_property
    def text(self) -> str:
        encoding = self.data.encoding
        try:
            text = self.read_bytes().decode(encoding)
        except (UnicodeDecodeError, LookupError) as error:
            raise RequestError(
                f"{self.name} is not {encoding.removesuffix('-sig')} text ({error}): "
                "save it as UTF-8, or set data.encoding, such as cp1252 or utf-16"
            ) from None
        if "\0" in text[:4096]:
            raise RequestError(
                f"{self.name} looks like UTF-16 text: save it as UTF-8, or set data.encoding = utf-16-le"
            )
        return text

    @cached_property
    def records(self) -> dict[int, dict[str, Any]]:
        """The objects of JSON Lines by line number, or those of a JSON array or document by position."""
        text = self.text
        try:
            document = json.loads(text)
            values = dict(enumerate(document if isinstance(document, list) else [document], 1))
        except json.JSONDecodeError as error:
            if error.msg != "Extra data":
                raise RequestError(f"{self.name} is not valid JSON: {error}") from None
            lines = enumerate(io.StringIO(text, newline=None), 1)
            values = {number: _parse_line(line) for number, line in lines if line.strip()}
        if invalid := [number for number, value in values.items() if not isinstance(value, dict)]:
            raise RequestError(f"line or item {invalid[0]} of {self.name} is not a JSON object")
        return values

    @property
    def first_record(self) -> dict[str, Any]:
        return next(iter(self.records.values()), {})

    @contextmanager
    def expect_format(self, format_name: str) -> Iterator[None]:
        """Report a missing key, or a value of the wrong type, as an error in the file."""
        try:
            yield
        except RequestError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            raise RequestError(f"{self.name} is not valid {format_name}: {cause}") from None


def _parse_line(line: str) -> Any:
    with suppress(ValueError):
        return json.loads(line)
    return None
