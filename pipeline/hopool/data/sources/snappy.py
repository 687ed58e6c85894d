"""Find the parts of a Snappy stream that can be decompressed independently."""

from typing import Any

import numpy as np

from hopool.methods.numerics.arrays import Array
from hopool.methods.numerics.jit import compile_kernel

BLOCK_BYTES = 2**16  # The usual compressors restart after this much input, although the format does not require it.


def find_block_offsets(stream: bytes, decoded_size: int) -> Array | None:
    """Return the offset in the valid `stream` of each block of `BLOCK_BYTES` decoded bytes, and of its end.

    Return None if the blocks are not independent.
    """
    offsets = np.full(-(-decoded_size // BLOCK_BYTES) + 1, len(stream), np.int64)
    return offsets if _scan_elements(np.frombuffer(stream, np.uint8), offsets) else None


@compile_kernel
def _scan_elements(stream: Array, offsets: Array) -> bool:
    """Each element is a literal or a copy of earlier output. The two low bits of its tag give the type."""
    position = 1
    while stream[position - 1] >= 0x80:  # Skip the decoded size, a varint.
        position += 1
    decoded_size = 0
    while position < len(stream):
        block_position = decoded_size % BLOCK_BYTES
        if block_position == 0:
            offsets[decoded_size // BLOCK_BYTES] = position
        tag: Any = np.int64(stream[position])
        element_type, length = tag & 3, (tag >> 2) + 1
        operand_size = max(0, length - 60) if element_type == 0 else 1 << (element_type - 1)
        operand: Any = 0
        for index in range(operand_size):
            operand |= np.int64(stream[position + 1 + index]) << (8 * index)
        position += 1 + operand_size
        distance = operand
        if element_type == 0:
            length = operand + 1 if operand_size else length
            distance = 0
            position += length
        elif element_type == 1:
            length = (tag >> 2 & 7) + 4
            distance = operand | tag >> 5 << 8
        if distance > block_position or block_position + length > BLOCK_BYTES:
            return False
        decoded_size += length
    return True
