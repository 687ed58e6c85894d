"""Use the networks of this machine's device workers, each of which owns one GPU, without importing PyTorch.

A call is one connection to the Unix socket on which all device workers accept. The socket carries only the descriptor
of a file in shared memory, which holds the pixels and the pickled call, and afterwards the pickled result.
"""

import ctypes
import os
import pickle
import socket
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from hopool.encoder.network.batches import NetworkInput, allocate_images
from hopool.encoder.network.requests import NetworkOutputs, Request
from hopool.errors import RunError
from hopool.job.settings import NetworkSettings
from hopool.methods.numerics.arrays import Array

SOCKET_VARIABLE = "HOPOOL_DEVICE_SOCKET"  # the environment variable that has the socket's path
MESSAGE_OFFSET = struct.Struct("Q")  # where a pickled message starts in the shared file
MFD_CLOEXEC = 1

_idle_files: list[int] = []  # Reusing a file saves allocating and clearing its pages.


class Call(NamedTuple):
    """With no `headers`, the result is the network's `weights` and `batch_size`. Otherwise it is its outputs."""

    settings: NetworkSettings
    headers: Array | None = None
    requests: Sequence[Request] = ()


class NetworkClient:
    is_accelerated = True

    def __init__(self, settings: NetworkSettings, socket_path: str) -> None:
        """Raise `ConnectionError` if no device worker is running."""
        self.socket_path = socket_path
        with _borrow_shared_file() as file:
            self.weights, self.batch_size = self._send_call(file, Call(settings), offset=0)
        self.settings = settings.model_copy(update={"weights": self.weights})

    def compute_outputs(self, images: Sequence[NetworkInput], requests: Sequence[Request]) -> NetworkOutputs:
        arrays, headers = allocate_images(images)
        with _borrow_shared_file() as file:
            for pixels, start in zip(arrays, headers["start"].tolist(), strict=True):
                os.pwrite(file, np.ascontiguousarray(pixels).data, start)
            try:
                return dict(self._send_call(file, Call(self.settings, headers, requests), int(headers["stop"][-1])))
            except ConnectionError as error:
                raise RunError(f"the GPU's worker process exited while it ran {self.settings.name}") from error

    def _send_call(self, file: int, call: Call, offset: int) -> Any:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(self.socket_path)
            socket.send_fds(connection, [write_message(file, call, offset)], [file])
            result = read_message(file, connection.recv(MESSAGE_OFFSET.size))
        if isinstance(result, Exception):
            raise result
        return result


@contextmanager
def _borrow_shared_file() -> Iterator[int]:
    try:
        file = _idle_files.pop()
    except IndexError:
        # Portable builds of Python lack `os.memfd_create`, and a container's /dev/shm may be too small.
        file = ctypes.CDLL(None).memfd_create(b"hopool-batch", MFD_CLOEXEC)
    try:
        yield file
    except BaseException:
        os.close(file)  # A device worker may still write to it.
        raise
    _idle_files.append(file)


def write_message(file: int, message: Any, offset: int = 0) -> bytes:
    """Pickle `message` into `file`, and return the bytes that announce it on the socket."""
    with open(file, "wb", closefd=False) as stream:
        stream.seek(offset)
        pickle.dump(message, stream)
    return MESSAGE_OFFSET.pack(offset)


def read_message(file: int, announcement: bytes) -> Any:
    if not announcement:
        raise ConnectionResetError("the peer closed the connection")
    with open(file, "rb", closefd=False) as stream:
        stream.seek(*MESSAGE_OFFSET.unpack(announcement))
        return pickle.load(stream)
