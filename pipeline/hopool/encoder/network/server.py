"""A device worker: the process that owns one GPU and answers the calls of `NetworkClient`.

python -m hopool.encoder.network.server DEVICE_TYPE LISTENER_DESCRIPTOR SETTINGS_JSON DEVICE_INDEX

The worker of device 0 starts those of the other devices. All exit when their standard input closes.
"""

__lazy_modules__ = ["torch"]

import os
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Any, cast

import torch

from hopool.encoder.network import load_network
from hopool.encoder.network.backbone import Backbone
from hopool.encoder.network.batches import ImageBatch
from hopool.encoder.network.client import MESSAGE_OFFSET, Call, read_message, write_message
from hopool.errors import RequestError, RunError
from hopool.job.settings import NetworkSettings

THREAD_COUNT = 4  # While one thread's batch runs, the others transfer theirs.


def start_serving(device_type: str, listener_descriptor: int, settings: NetworkSettings, device_index: int) -> None:
    try:
        device_module = torch.get_device_module(device_type)
        device_module.set_device(device_index)
        if device_index == 0:
            for other_index in range(1, device_module.device_count()):
                subprocess.Popen([*sys.orig_argv[:-1], str(other_index)], pass_fds=[listener_descriptor])
    except Exception:  # PyTorch cannot use this device. Exiting closes the socket, so clients load the network.
        os._exit(0)
    with suppress(Exception):  # The network loads while the cluster starts. Any error recurs in the first call.
        load_network(settings)
    listener = socket.socket(fileno=listener_descriptor)
    for _ in range(THREAD_COUNT):
        threading.Thread(target=_serve_calls, args=(listener, device_type, device_index), daemon=True).start()


def _serve_calls(listener: socket.socket, device_type: str, device_index: int) -> None:
    device_module = torch.get_device_module(device_type)
    device_module.set_device(device_index)
    with device_module.stream(device_module.Stream()):
        while True:
            connection, _ = listener.accept()
            with connection, suppress(OSError):  # The client may have been killed.
                announcement, files, _, _ = socket.recv_fds(connection, MESSAGE_OFFSET.size, 1)
                for file in files:
                    try:
                        connection.sendall(write_message(file, _answer_call(file, announcement, device_type)))
                    finally:
                        os.close(file)


def _answer_call(file: int, announcement: bytes, device_type: str) -> Any:
    """Return the result of the call in `file`, or the exception that the client is to raise."""
    try:
        call: Call = read_message(file, announcement)
        backbone = cast(Backbone, load_network(call.settings))
        if call.headers is None:
            return backbone.weights, backbone.batch_size
        size = int(call.headers["stop"][-1])
        data = torch.empty(size, dtype=torch.uint8, pin_memory=device_type != "cpu").numpy()
        with open(file, "rb", closefd=False) as stream:
            stream.seek(0)
            stream.readinto(data)
        return backbone.compute_batch_outputs(ImageBatch(data, call.headers), call.requests)
    except (RequestError, RunError) as error:
        return type(error)(str(error))
    except Exception as error:
        return RunError(f"the GPU's worker process failed: {type(error).__name__}: {error}")


def main(device_type: str, listener_descriptor: str, settings_json: str, device_index: str) -> None:
    settings = NetworkSettings.model_validate_json(settings_json)
    arguments = device_type, int(listener_descriptor), settings, int(device_index)
    threading.Thread(target=start_serving, args=arguments, daemon=True).start()
    sys.stdin.read()
    os._exit(0)  # The daemon threads may be inside PyTorch, which a normal shutdown would abort.


if __name__ == "__main__":
    main(*sys.argv[1:])
