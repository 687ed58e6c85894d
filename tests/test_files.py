import socket
import socketserver
import threading
from urllib.parse import urlsplit

import fsspec
import fsspec.config
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hopool import RequestError, RunError
from hopool.files import Location, format_file_version, map_in_threads, map_with_prefetch
from hopool.files.s3 import build_s3_options
from hopool.files.urls import remove_url_credentials


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://SECRET@h/a.png", "https://h/a.png"),
        ("ftp://ann:SECRET@h/a.png", "ftp://h/a.png"),
        ("https://h/a?X-Amz-Credential=SECRET&X-Amz-Date=1&X-Amz-Signature=SECRET", "https://h/a"),
        ("https://h/a?sv=1&se=2&sp=r&sig=SECRET&size=large", "https://h/a?size=large"),
        ("https://h/a?id=3&api_key=SECRET", "https://h/a?id=3"),
        ("https://h/a#access_token=SECRET", "https://h/a"),
    ],
)
def test_credentials_are_removed_or_refused(url, expected):
    assert remove_url_credentials(url) == expected
    with pytest.raises(RequestError, match="credentials") as raised:
        Location.parse(url)
    assert "SECRET" not in str(raised.value)


@pytest.mark.parametrize("url", ["s3://bucket/a@b/c d", "https://h:1/a%20b?x=1&se=2", "ftp://ann@h:21/data/a", "/a/b"])
def test_a_url_without_credentials_round_trips(url):
    assert str(Location.parse(url)) == url


@given(st.text(st.characters(codec="utf-8", exclude_characters="/"), min_size=1))
def test_a_name_is_never_url_syntax(name):
    directory = Location.parse("http://127.0.0.1:9/images/")
    assert ((directory / name).name, (directory / name).parent) == (name, directory)


def test_the_account_and_container_come_from_the_url():
    class AccountFileSystem(fsspec.AbstractFileSystem):
        def __init__(self, account, **options):
            super().__init__(**options)
            self.account = account

        @classmethod
        def _strip_protocol(cls, path):
            return urlsplit(path).username + urlsplit(path).path

        @staticmethod
        def _get_kwargs_from_urls(path):
            return {"account": urlsplit(path).hostname}

        def cat_file(self, path):
            return f"{self.account} {path}".encode()

    fsspec.register_implementation("account", AccountFileSystem, clobber=True)
    for account in ("first", "second"):
        file = Location.parse(f"account://images@{account}/cat") / "1.png"
        assert (str(file), file.read_bytes()) == (
            f"account://images@{account}/cat/1.png",
            f"{account} images/cat/1.png".encode(),
        )


class FtpHandler(socketserver.StreamRequestHandler):
    """Serves `server.directory` to an anonymous user, in passive mode."""

    def handle(self):
        with socket.create_server(("127.0.0.1", 0)) as data_socket:
            port = ",".join(map(str, divmod(data_socket.getsockname()[1], 256)))
            self.wfile.write(b"220 ready\r\n")
            for line in self.rfile:
                command, _, argument = line.decode().strip().partition(" ")
                path, reply = self.server.directory / argument.lstrip("/"), "200 done"
                if command == "PASV":
                    reply = f"227 (127,0,0,1,{port})"
                elif command in ("RETR", "MLSD"):
                    with data_socket.accept()[0] as connection:
                        self.wfile.write(b"150 sending\r\n")
                        connection.sendall(path.read_bytes() if command == "RETR" else self.format_listing(path))
                self.wfile.write(f"{reply}\r\n".encode())

    def format_listing(self, directory):
        return "".join(
            f"type={'dir' if path.is_dir() else 'file'};size=1;modify={path.stat().st_mtime_ns}; {path.name}\r\n"
            for path in directory.iterdir()
        ).encode()


def test_ftp_is_listed_and_read_from_several_threads(tmp_path):
    (tmp_path / "cat").mkdir()
    contents = {f"cat/{index}.png": bytes([index]) for index in range(6)}
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), FtpHandler) as server:
        server.directory, server.daemon_threads = tmp_path, True
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        root = Location.parse(f"ftp://127.0.0.1:{server.server_address[1]}/")
        assert root.list_tree().keys() == contents.keys()
        assert root.read_many(list(contents)) == list(contents.values())
        assert str((tmp_path / "cat/0.png").stat().st_mtime_ns) in (root / "cat/0.png").get_version()
        server.shutdown()


def test_file_versions_keep_their_format_and_use_content_hashes():
    assert format_file_version({"size": 3, "ETag": '"e"', "LastModified": 5}) == '3 "e"'
    assert format_file_version({"size": 3, "mtime": 1.5, "created": 2.5}) == "3 1.5 2.5 None None None"
    assert format_file_version({"size": 3, "blob_id": "b"}) == "3 b"


def test_s3_defaults_yield_to_the_configuration(tmp_path, monkeypatch):
    assert build_s3_options(None, None, False)["config_kwargs"]["retries"] == {"total_max_attempts": 7}
    (tmp_path / "config").write_text("[default]\nmax_attempts = 2\ns3 =\n  payload_signing_enabled = true\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", "when_supported")
    client_options = {"endpoint_url": "http://127.0.0.1:9", "region_name": "north"}
    configured = {"anon": True, "config_kwargs": {"max_pool_connections": 3}, "client_kwargs": client_options}
    monkeypatch.setitem(fsspec.config.conf, "s3", configured)
    expected = {"max_pool_connections": 3, "response_checksum_validation": "when_required"}
    assert build_s3_options(None, None, False) == {"max_concurrency": 1, "config_kwargs": expected}
    options = build_s3_options("http://127.0.0.1:10", None, False)
    assert (options["endpoint_url"], options["client_kwargs"]) == ("http://127.0.0.1:10", {"region_name": "north"})


def test_a_failed_write_leaves_the_previous_file(tmp_path):
    file = Location.parse(tmp_path / "a")
    file.write_bytes(b"previous")
    with pytest.raises(RunError, match="cannot write"), file.open_atomic() as stream:
        stream.write("text is not bytes")
    assert (file.read_bytes(), file.parent.list_children()) == (b"previous", ["a"])


@pytest.mark.parametrize("count", [0, 1, 40])
def test_threaded_maps_keep_the_order(count):
    expected = list(map(str, range(count)))
    assert map_in_threads(str, range(count)) == list(map_with_prefetch(str, range(count))) == expected
