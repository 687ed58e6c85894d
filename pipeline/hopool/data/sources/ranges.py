"""Read byte ranges of archives in few requests."""

from collections.abc import Sequence
from typing import NamedTuple

from hopool.errors import RunError
from hopool.files import Location

MAX_GAP_BYTES = 2**16  # Ranges of one file that are at most this far apart share a request.


class ByteRange(NamedTuple):
    path: str  # relative to the source
    start: int
    end: int


def read_byte_ranges(root: Location, ranges: Sequence[ByteRange]) -> dict[ByteRange, bytes]:
    """Return the content of each range. Ranges may overlap, and may be in any order."""
    requests: list[ByteRange] = []
    request_indices = {}
    for byte_range in sorted(set(ranges)):
        if requests and requests[-1].path == byte_range.path and byte_range.start - requests[-1].end <= MAX_GAP_BYTES:
            requests[-1] = requests[-1]._replace(end=max(requests[-1].end, byte_range.end))
        else:
            requests.append(byte_range)
        request_indices[byte_range] = len(requests) - 1
    responses = root.read_ranges(*zip(*requests, strict=True)) if requests else []
    contents = {}
    for byte_range, index in request_indices.items():
        response, start = responses[index], requests[index].start
        if isinstance(response, Exception):
            with (root / byte_range.path).translate_errors("read"):
                raise response
        contents[byte_range] = response[byte_range.start - start : byte_range.end - start]
    return contents


def build_changed_error(name: object) -> RunError:
    return RunError(f"{name} was modified while it was being read: run the command again")
