"""Keep one broken TLS connection, such as a dead worker's, from failing the process's other connections.

Python leaves a socket error in OpenSSL's per-thread queue, where the next connection reads it as its own:
https://github.com/python/cpython/issues/148594
"""

import ssl
from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from typing import Any

from tornado.iostream import SSLIOStream


@cache
def _get_scratch_context() -> ssl.SSLContext:
    return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def _clear_queue_before(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def call_method(*arguments: Any) -> Any:
        # The ssl module has no call that clears the queue, but it clears it when it rejects a cipher list.
        with suppress(ssl.SSLError):
            _get_scratch_context().set_ciphers("none")
        return method(*arguments)

    return call_method


@cache
def isolate_tls_errors() -> None:
    """Clear the queue before each operation, which also removes an error from before this call."""
    for name in ("read_from_fd", "write_to_fd", "_do_ssl_handshake"):
        setattr(SSLIOStream, name, _clear_queue_before(getattr(SSLIOStream, name)))


def dask_setup(server: Any) -> None:
    """The entry point for `dask scheduler --preload hopool.execution.tls`, and likewise for a worker or a nanny."""
    isolate_tls_errors()
