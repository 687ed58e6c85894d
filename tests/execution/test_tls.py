import socket
import ssl
from contextlib import ExitStack, suppress

import pytest
from tornado.iostream import SSLIOStream

from hopool.execution.tls import isolate_tls_errors
from servers import write_certificates


def open_tls_socket_pair(tls_files, stack):
    """Return the non-blocking (server, client) sockets of a connection that has completed its handshake."""
    server_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server_context.load_cert_chain(tls_files["tls_cert"], tls_files["tls_key"])
    client_context = ssl.create_default_context(cafile=tls_files["tls_ca"])
    client_context.check_hostname = False
    client_context.verify_mode = ssl.CERT_NONE
    sockets = []
    for raw_socket, context in zip(socket.socketpair(), (server_context, client_context), strict=True):
        raw_socket.setblocking(False)
        tls_socket = context.wrap_socket(raw_socket, context is server_context, do_handshake_on_connect=False)
        sockets.append(stack.enter_context(tls_socket))
    for tls_socket in sockets * 4:
        with suppress(ssl.SSLWantReadError):
            tls_socket.do_handshake()
    return sockets


def test_broken_connection_does_not_fail_other_connections(tmp_path):
    isolate_tls_errors()
    tls_files = write_certificates(tmp_path)
    stream = SSLIOStream.__new__(SSLIOStream)
    stream._ssl_accepting = False
    with ExitStack() as stack:
        stream.socket, peer_socket = open_tls_socket_pair(tls_files, stack)
        other_socket, _ = open_tls_socket_pair(tls_files, stack)
        peer_socket.close()
        with pytest.raises((BrokenPipeError, ssl.SSLError)):
            stream.write_to_fd(memoryview(b"x"))
        stream.socket = other_socket
        assert stream.read_from_fd(bytearray(1)) is None  # No data yet, and no error.
