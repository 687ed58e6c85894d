"""Output directories. hopool writes only into a directory that is empty or has its marker file."""

import secrets
from dataclasses import dataclass
from fnmatch import fnmatch
from typing import Any, Literal

from hopool.errors import RequestError
from hopool.files import PARTIAL_SUFFIX, Location

FORMAT_VERSION = 1
INDEX_FLAG = "indexed"  # an empty file in the cache of a run that `hopool index` has started
IGNORED_NAMES = (".DS_Store", "Thumbs.db", "desktop.ini", "lost+found")


@dataclass(frozen=True)
class OutputDirectory:
    """A run, a store of signatures, or the status of a detached command whose only output is the file `location`."""

    location: Location
    kind: Literal["run", "store", "command"]

    @property
    def records_directory(self) -> Location:
        """The directory of the marker, locks and status. A store keeps them in a Zarr group that readers ignore."""
        if self.kind == "command":
            return self.location.parent / f"{self.location.name}.status"
        return self.location if self.kind == "run" else self.location / "records"

    @property
    def marker(self) -> Location:
        return self.records_directory / f"{self.kind}.json"

    def read_marker(self) -> dict[str, Any] | None:
        """Return the marker's fields, or None if it is missing or corrupt."""
        fields = self.marker.read_json()
        if not isinstance(fields, dict) or "hopool_format" not in fields:
            return None
        check_format(fields, self.location)
        return fields

    def has_corrupt_marker(self) -> bool:
        """Return whether hopool wrote this directory although its marker is missing or unreadable."""
        if self.read_marker() is not None:
            return False
        names = self.records_directory.list_children()
        if self.kind == "store":
            return {"shards", "rows.parquet"} <= set(names)
        cache_names = (self.location / "cache").list_children() if "cache" in names else []
        return any(name == INDEX_FLAG or fnmatch(name, "split-*.parquet") for name in cache_names)

    def require_marker(self) -> dict[str, Any]:
        if (fields := self.read_marker()) is not None:
            return fields
        if self.has_corrupt_marker():
            raise RequestError(f"{self.marker} is missing or corrupt: repeat the command that wrote {self.location}")
        raise RequestError(f"{self.location} is not a hopool {self.kind}")

    def check_usable(self) -> None:
        """Raise `RequestError` unless the directory is new, empty or written by hopool."""
        if not self.location.is_local and set(self.location.path) & set("*?[#"):
            raise RequestError(
                f"an output URL cannot contain * ? [ or #, which storage libraries read as patterns: {self.location}"
            )
        if self.location.get_version():
            raise RequestError(f"{self.location} is a file, and a {self.kind} needs a directory")
        names = {name for name in self.location.list_children() if not _is_ignored(name)}
        if names == {self.records_directory.name} and all(map(_is_ignored, self.records_directory.list_children())):
            return
        if not names or self.read_marker() is not None or self.has_corrupt_marker():
            return
        # Some object stores keep listing directories whose files were deleted.
        if self.location.is_local or self.location.has_files():
            raise RequestError(
                f"{self.location} contains files and is not a hopool {self.kind}: choose a new or empty directory"
            )

    def ensure_marker(self) -> dict[str, Any]:
        """Return the marker, writing a new one if necessary. A user's directory must have passed `check_usable`."""
        if (fields := self.read_marker()) is None:
            fields = {"hopool_format": FORMAT_VERSION, "id": secrets.token_hex(8)}
            self.marker.write_json(fields)
        return fields

    def update_marker(self, **fields: Any) -> None:
        self.marker.write_json(self.ensure_marker() | fields)


def has_index(run_directory: Location) -> bool:
    return (run_directory / "cache" / INDEX_FLAG).get_version() is not None


def _is_ignored(name: str) -> bool:
    return name in IGNORED_NAMES or name.endswith(PARTIAL_SUFFIX)


def check_format(description: dict[str, Any], location: Location) -> None:
    """Accept every format up to this release's."""
    version = description["hopool_format"]
    if version not in range(1, FORMAT_VERSION + 1):
        raise RequestError(
            f"{location} has format {version}, and this release reads formats up to {FORMAT_VERSION}: upgrade hopool"
        )
