"""Random access to the binary values of a Parquet file.

PyArrow reads a row group from its start, so one image would cost up to a whole group. The index instead records the
smallest byte range that yields each value: the value itself if it is uncompressed, 64 KiB blocks for Snappy, and the
page for other codecs. Ranges are matched to PyArrow's values by digest, so a misparsed page cannot give a wrong image.
"""

__lazy_modules__ = ["hopool.data.sources.snappy"]

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import pyarrow as pa

from hopool.data.sources.snappy import BLOCK_BYTES, find_block_offsets
from hopool.job.fingerprints import compute_digest

# A codec is stored as its index here.
CODECS = {"UNCOMPRESSED": "", "SNAPPY": "snappy", "ZSTD": "zstd", "GZIP": "gzip", "BROTLI": "brotli", "LZ4": "lz4_raw"}
UNCOMPRESSED, SNAPPY = 0, 1
_CODEC_NAMES = tuple(CODECS.values())
_PLAIN_ENCODING = 0
# Field ids in the Thrift structs of parquet.thrift
_DECODED_SIZE, _STORED_SIZE, _DATA_HEADER, _DICTIONARY_HEADER, _DATA_HEADER_V2 = 2, 3, 5, 7, 8
_V1_ENCODING = 2
_V2_ENCODING, _V2_DEFINITION_BYTES, _V2_IS_COMPRESSED = 4, 5, 7
# Field types in Thrift's compact protocol
_TRUE, _FALSE, _INTEGERS, _BINARY, _STRUCT = 1, 2, (4, 5, 6), 8, 12


class ValueRange(NamedTuple):
    """`stored_size` bytes at `offset` decompress to `decoded_size` bytes, in which the value starts at `skip`."""

    offset: int
    stored_size: int
    decoded_size: int
    skip: int
    codec: int


def decompress_range(content: bytes, codec: int, decoded_size: int) -> bytes:
    if codec == UNCOMPRESSED:
        return content
    if codec == SNAPPY:  # The range omits the stream's header.
        content = _encode_varint(decoded_size) + content
    return pa.decompress(content, decoded_size, _CODEC_NAMES[codec], asbytes=True)


def locate_values(file: Any, chunk: Any, is_nullable: bool) -> dict[int, ValueRange]:
    """Return the range of each value in a column chunk, by digest. Values in a delta encoding are omitted.

    `chunk` is PyArrow's `ColumnChunkMetaData` for a column that is not repeated.
    """
    ranges: dict[int, ValueRange] = {}
    position = min(offset for offset in (chunk.dictionary_page_offset, chunk.data_page_offset) if offset)
    end = position + chunk.total_compressed_size
    with suppress(ValueError, LookupError, OSError, pa.ArrowException):  # PyArrow reports a corrupt page.
        codec = list(CODECS).index(chunk.compression)
        while position < end:
            file.seek(position)
            header = _read_thrift_struct(file)
            position = file.tell() + max(0, header[_STORED_SIZE])
            ranges.update(_locate_page_values(file, header, codec, is_nullable))
    return ranges


def _locate_page_values(
    file: Any, header: dict[int, Any], codec: int, is_nullable: bool
) -> Iterator[tuple[int, ValueRange]]:
    """`file` is positioned after `header`."""
    offset, stored_size, decoded_size = file.tell(), header[_STORED_SIZE], header[_DECODED_SIZE]
    if _DATA_HEADER_V2 in header and header[_DATA_HEADER_V2][_V2_ENCODING] == _PLAIN_ENCODING:
        level_size = header[_DATA_HEADER_V2][_V2_DEFINITION_BYTES]  # The levels precede the compressed part.
        offset += level_size
        stored_size -= level_size
        decoded_size -= level_size
        codec = codec if header[_DATA_HEADER_V2].get(_V2_IS_COMPRESSED, True) else UNCOMPRESSED
    elif _DICTIONARY_HEADER not in header and header.get(_DATA_HEADER, {}).get(_V1_ENCODING) != _PLAIN_ENCODING:
        return
    file.seek(offset)
    stored = file.read(stored_size)
    page = memoryview(stored if codec == UNCOMPRESSED else pa.decompress(stored, decoded_size, _CODEC_NAMES[codec]))
    block_offsets = find_block_offsets(stored, decoded_size) if codec == SNAPPY else None
    del stored
    header_size = len(_encode_varint(decoded_size)) if codec == SNAPPY else 0

    def locate_value(start: int, end: int) -> ValueRange:
        if codec == UNCOMPRESSED:
            return ValueRange(offset + start, end - start, end - start, 0, codec)
        if block_offsets is None:
            return ValueRange(offset + header_size, stored_size - header_size, decoded_size, start, codec)
        first, stop = start // BLOCK_BYTES, -(-end // BLOCK_BYTES)
        stored_start, stored_end = int(block_offsets[first]), int(block_offsets[stop])
        size = min(stop * BLOCK_BYTES, decoded_size) - first * BLOCK_BYTES
        return ValueRange(offset + stored_start, stored_end - stored_start, size, start % BLOCK_BYTES, codec)

    items = _iter_length_prefixed(page)
    if _DATA_HEADER in header and is_nullable:
        next(items, None)  # The definition levels are length-prefixed like a value.
    for start, end in items:
        yield compute_digest(page[start:end]), locate_value(start, end)


def _iter_length_prefixed(page: memoryview) -> Iterator[tuple[int, int]]:
    """Yield (start, end) of each item that follows its 4-byte length."""
    end = 0
    while (start := end + 4) < len(page):
        end = start + int.from_bytes(page[end:start], "little")
        if start < end <= len(page):
            yield start, end


def _read_thrift_struct(file: Any) -> dict[int, Any]:
    """Return the integer, boolean and struct fields of a struct in Thrift's compact protocol, by field id."""
    fields: dict[int, Any] = {}
    field_id = 0
    while field_header := file.read(1)[0]:
        id_delta, field_type = divmod(field_header, 16)
        field_id = field_id + id_delta if id_delta else _read_zigzag(file)
        if field_type in (_TRUE, _FALSE):
            fields[field_id] = field_type == _TRUE
        elif field_type in _INTEGERS:
            fields[field_id] = _read_zigzag(file)
        elif field_type == _STRUCT:
            fields[field_id] = _read_thrift_struct(file)
        elif field_type == _BINARY:
            size = _read_varint(file)
            file.seek(file.tell() + size)
        else:
            raise ValueError(f"unexpected Thrift type {field_type} in a page header")
    return fields


def _read_varint(file: Any) -> int:
    value = shift = 0
    while (byte := file.read(1)[0]) >= 0x80:
        value |= (byte & 0x7F) << shift
        shift += 7
    return value | byte << shift


def _read_zigzag(file: Any) -> int:
    value = _read_varint(file)
    return value >> 1 ^ -(value & 1)


def _encode_varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _encode_varint(value >> 7)
