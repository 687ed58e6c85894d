"""Give each GPU of this machine one device worker, which the workers of a local cluster feed with decoded images."""

import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from hopool.encoder.network.client import SOCKET_VARIABLE
from hopool.job.settings import NetworkSettings

DRIVER_FILES = ("/dev/nvidiactl", "/usr/lib/wsl/lib/libcuda.so.1")  # NVIDIA's, on Linux and on WSL


def detect_device_type() -> str | None:
    """Return PyTorch's name for this machine's GPUs, if it has a driver. This imports nothing and starts nothing."""
    return "cuda" if any(Path(file).exists() for file in DRIVER_FILES) else None


@contextmanager
def start_device_workers(settings: NetworkSettings | None) -> Iterator[dict[str, str]]:
    """Yield the environment variables with which a process uses the device workers, without waiting for their start.

    With no network or no GPU, nothing is started and there are no variables.
    """
    if settings is None or (device_type := detect_device_type()) is None:
        yield {}
        return
    # Only this user can enter the directory. It is under /tmp because a socket's path is limited to 107 bytes.
    with TemporaryDirectory(prefix="hopool-", dir="/tmp") as directory:
        socket_path = f"{directory}/devices"
        with socket.create_server(socket_path, family=socket.AF_UNIX, backlog=socket.SOMAXCONN) as listener:
            arguments = [device_type, str(listener.fileno()), settings.model_dump_json(), "0"]
            variables = {SOCKET_VARIABLE: "", "OPENBLAS_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "hopool.encoder.network.server", *arguments],
                stdin=subprocess.PIPE,  # The device workers exit when it closes, even if this process is killed.
                pass_fds=[listener.fileno()],
                start_new_session=True,  # They must not receive the terminal's SIGINT.
                env=os.environ | variables,
            )
        with process:
            yield {SOCKET_VARIABLE: socket_path}
