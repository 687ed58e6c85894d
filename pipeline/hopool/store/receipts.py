"""Output files outside a run. A command replaces one only if that loses nothing that a user wrote."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

import pyarrow as pa

from hopool.errors import RequestError, RunError, raise_as_request_error
from hopool.files import Location
from hopool.store.exports import TABLE_SUFFIXES, write_tables


@dataclass(frozen=True)
class OutputFile:
    location: Location
    run_directory: Location | None
    overwrite: bool = False

    @property
    def _receipt(self) -> Location | None:
        """The file in the run that holds the version of the output file as this run last wrote it."""
        key = hashlib.sha256(str(self.location).encode()).hexdigest()[:20]
        return self.run_directory and self.run_directory / f"cache/wrote-{key}"

    def with_suffix(self, suffix: str) -> "OutputFile":
        name = self.location.name.rpartition(".")[0] + suffix
        return OutputFile(self.location.parent / name, self.run_directory, self.overwrite)

    def check_writable(self, suffixes: tuple[str, ...] = TABLE_SUFFIXES) -> None:
        file = self.location
        if not file.name.lower().endswith(suffixes):
            raise RequestError(f"the output file must end in {' or '.join(suffixes)}; got {file}")
        with raise_as_request_error():
            if file.list_children():
                raise RequestError(f"{file} is a directory")
            if self.overwrite or not (version := file.get_version()):
                return
            if not (self._receipt and self._receipt.read_bytes() == version.encode()):
                raise RequestError(
                    f"{file} exists, and is not as this run last wrote it: choose another name, or pass --overwrite"
                )

    def write_tables(self, tables: Iterable[pa.Table]) -> None:
        with self.location.open_atomic() as stream:
            write_tables(stream, self.location.name, tables)
        self._write_receipt()

    def write_bytes(self, content: bytes) -> None:
        self.location.write_bytes(content)
        self._write_receipt()

    def _write_receipt(self) -> None:
        if self._receipt:
            with suppress(RunError):  # The run is read-only.
                self._receipt.write_bytes((self.location.get_version() or "").encode())
