"""Files on a local disk or in remote storage, behind one small interface.

Paths are never glob patterns, writes are atomic, and every storage error is a `RunError`.
"""

from hopool.files.location import PARTIAL_SUFFIX, Location, format_file_version, parse_file_size, parse_json
from hopool.files.threads import map_in_threads, map_with_prefetch
from hopool.files.urls import reject_url_credentials

__all__ = [
    "PARTIAL_SUFFIX",
    "Location",
    "format_file_version",
    "map_in_threads",
    "map_with_prefetch",
    "parse_file_size",
    "parse_json",
    "reject_url_credentials",
]
