import pytest
from source_helpers import build_tar, read_source, serve_directory, write_files

from hopool import RunError
from hopool.files import Location, http


def test_a_directory_listing_with_special_names(tmp_path):
    files = {"top.png": b"0", "é & co/it's #1?.png": b"1", "a%20b/deep/[2].png": b"2"}
    with serve_directory(write_files(tmp_path, files | {"page.html": "<a href='x.png'>"})) as server:
        assert read_source(f"{server.url}/") == files
        assert read_source(f"{server.url}/a%2520b") == {"deep/[2].png": b"2"}
        assert read_source(f"{server.url}/top.png") == {"top.png": b"0"}


def test_only_links_into_the_directory_are_followed(tmp_path):
    links = "../out.png", "?C=N;O=D", "/", "/in/", "http://127.0.0.1:9/a.png", "./a.png#top", "/in/b.png", "gone.png"
    files = {"in/index.html": "".join(f'<A class="x" HREF="{link}">' for link in links)}
    with serve_directory(
        write_files(tmp_path, files | dict.fromkeys(("out.png", "in/a.png", "in/b.png"), "x"))
    ) as server:
        assert read_source(f"{server.url}/in") == {
            "a.png": b"x",
            "b.png": b"x",
            "gone.png": "the file is a broken link",
        }


def test_an_archive_on_a_server_that_ignores_range(tmp_path):
    members = {"1.png": b"one", "padding": bytes(200_000), "2.png": b"two"}
    with serve_directory(write_files(tmp_path, {"0.tar": build_tar(members)})) as server:
        assert read_source(f"{server.url}/0.tar?download=1") == {"1.png": b"one", "2.png": b"two"}


def test_a_failed_request_is_not_a_missing_file(tmp_path, monkeypatch):
    monkeypatch.setattr(http, "RETRY_DELAYS", ())
    with serve_directory(write_files(tmp_path, {"a/1.png": "x", "b/1.png": "x"})) as server:
        assert Location.parse(f"{server.url}/absent.png").get_version() is None
        server.rule = lambda method, path: 503 if path.startswith("/b") else None
        with pytest.raises(RunError, match="HTTP status 503"):
            read_source(server.url)
    with pytest.raises(RunError, match="cannot access"):
        Location.parse(f"{server.url}/a/1.png").get_version()
