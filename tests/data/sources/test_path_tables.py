import pickle

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from source_helpers import load_catalogue, read_images, read_source, serve_directory, write_files

from hopool import RequestError, RunError
from hopool.data.sources.catalogue import read_source_columns
from hopool.data.sources.reading import compute_digests, iter_contents, refresh_versions
from hopool.files import http
from hopool.job.settings import DataSettings

MISSING = "the file does not exist"


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(http, "RETRY_DELAYS", (0, 0))
    with serve_directory(write_files(tmp_path, {"a.jpg": "a", "b c.jpg": "b"})) as started:
        yield started


def write_table(directory, text, name="table.csv"):
    return write_files(directory, {name: text}) / name


@pytest.mark.parametrize(
    ("name", "text", "settings"),
    [
        ("t.csv", "label,file\ncat,é.jpg\n", {}),
        ("t.csv", '\ufeff\r\n"a,b,c";path;;\r\n"x\r\ny"; é.jpg ;;\r\n\r\n;;;\r\n', {}),
        ("t.csv", "é.jpg,cat", {}),
        ("t.txt", "é.jpg\n", {}),
        ("t.tsv", "image\tmask_path\né.jpg\tm.png\n", {}),
        ("t.csv", "left,right\nl.jpg,é.jpg\n", {"image_column": "Right"}),
        ("t.csv", "path\né.jpg\n".encode("utf-16"), {"encoding": "utf-16"}),
    ],
)
def test_table_dialects(tmp_path, name, text, settings):
    write_files(tmp_path, {"é.jpg": "x", "unlisted.jpg": "y"})
    assert read_source(write_table(tmp_path, text, name), **settings) == {"é.jpg": b"x"}


def test_relative_and_absolute_paths_and_urls(tmp_path, server):
    references = [f"{server.url}/a.jpg", f"{server.url}/b%20c.jpg", f"{server.url}/b c.jpg", f"{tmp_path}/a.jpg"]
    references += [f"file://{tmp_path}/a.jpg", "..\\b c.jpg", "absent.jpg", f"{server.url}/absent.jpg"]
    source = write_table(tmp_path, "\n".join(["url", *references]), "tables/t.csv")
    assert read_source(source) == dict(
        zip(references, (b"a", b"b", b"b", b"a", b"a", b"b", MISSING, MISSING), strict=True)
    )
    assert ("GET", "/") not in server.requests


def test_other_columns_are_joined_to_repeated_paths(tmp_path):
    root, images = load_catalogue(write_table(tmp_path, "tag,path\n007,b.jpg\nNA,a.jpg\nlost,\nsky,b.jpg\n"))
    table = read_source_columns(root, images, DataSettings())
    assert images["id"].take(table.image_indices).to_pylist() == ["b.jpg", "a.jpg", "b.jpg"]
    assert (table.columns, table.lines.tolist()) == ({"tag": pa.array(["007", "NA", "sky"])}, [2, 3, 5])


def test_a_parquet_table_of_image_structs_without_bytes(tmp_path, server):
    image_type = pa.struct({"bytes": pa.binary(), "path": pa.string()})
    columns = {"image": pa.array([{"path": f"{server.url}/a.jpg"}], image_type), "md5": [bytes(16)], "label": [3]}
    pq.write_table(pa.table(columns), tmp_path / "t.parquet")
    root, images = load_catalogue(tmp_path / "t.parquet")
    assert server.requests == []
    assert read_images(root, images) == {f"{server.url}/a.jpg": b"a"}
    assert read_source_columns(root, images, DataSettings()).columns == {"label": pa.array(["3"])}


@pytest.mark.parametrize("status", [403, 429, 503])
def test_an_outage_stops_the_run(tmp_path, server, status):
    root, images = load_catalogue(write_table(tmp_path, f"{server.url}/a.jpg"))
    server.rule = lambda method, path: status
    for read in (refresh_versions, compute_digests):
        with pytest.raises(RunError, match=rf"a\.jpg: HTTP status {status}"):
            read(root, images.to_pylist())


def test_a_transient_error_is_retried(tmp_path, server):
    server.rule = lambda method, path: 503 if len(server.requests) < 3 else None
    assert list(read_source(write_table(tmp_path, f"{server.url}/a.jpg")).values()) == [b"a"]


def test_only_modified_and_missing_files_are_digested_again(tmp_path, server):
    def update_rows(rows):
        server.requests.clear()
        rows = refresh_versions(root, rows)
        return [row | {"digest": digest} for row, digest in zip(rows, compute_digests(root, rows), strict=True)]

    names = "a.jpg", "b%20c.jpg", "later.jpg"
    root, images = load_catalogue(write_table(tmp_path, "\n".join(f"{server.url}/{name}" for name in names)))
    rows = update_rows(images.to_pylist())
    assert str(list(iter_contents(root, rows))[2]) == MISSING
    write_files(tmp_path, {"a.jpg": "modified", "later.jpg": "new"})
    rows = update_rows(rows)
    assert sorted(path for method, path in server.requests if method == "GET") == ["/a.jpg", "/later.jpg"]
    assert list(iter_contents(root, rows)) == [b"modified", b"b", b"new"]
    (tmp_path / "a.jpg").unlink()
    with pytest.raises(RunError, match="404"):
        list(iter_contents(root, rows))


def test_credentials_are_sent_but_never_stored_or_shown(tmp_path, server):
    urls = [f"{server.url}/a.jpg?v=2&X-Amz-Date=1&X-Amz-Signature=SECRET%2F", f"{server.url}/b%20c.jpg?token=SECRET"]
    urls.append(f"{server.url.replace('//', '//ann:SECRET@')}/b%20c.jpg?token=SECRET2")
    root, images = load_catalogue(write_table(tmp_path, "url,page\n" + "".join(f"{url},{url}\n" for url in urls)))
    server.rule = lambda method, path: None if method == "GET" and path.endswith(("T%2F", "T", "T2")) else 403
    expected = {"a.jpg?v=2": b"a", "b%20c.jpg#row=2": b"b", "b%20c.jpg#row=3": b"b"}
    assert read_images(root, images) == {f"{server.url}/{name}": content for name, content in expected.items()}
    rows = refresh_versions(root, images.to_pylist())
    assert [row["size"] for row in rows] == [1, 1, 1]
    assert b"SECRET" not in pickle.dumps((root, images, read_source_columns(root, images, DataSettings())))
    server.rule = lambda method, path: 500
    with pytest.raises(RunError) as raised:
        read_images(root, images)
    assert "SECRET" not in f"{raised.value} {raised.value.__cause__} {raised.value.__cause__.__context__}"


def test_a_remote_table_cannot_name_local_files(tmp_path, server):
    write_table(tmp_path, "path\n../b c.jpg\n", "tables/t.csv")
    assert read_source(f"{server.url}/tables/t.csv") == {"../b c.jpg": b"b"}
    for reference in (f"{tmp_path}/a.jpg", f"FILE://{tmp_path}/a.jpg"):
        write_table(tmp_path, reference)
        with pytest.raises(RequestError, match="names the local file"):
            read_source(f"{server.url}/table.csv")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not a readable table"),
        ("path\n", "no columns of image paths"),
        ("id,label\n1,cat\n", r"data\.image_column to one of 'id', 'label'"),
        ("file,url\na.jpg,http://127.0.0.1:9/a\n", "2 columns of image paths"),
        ("url,label\nhttp://127.0.0.1:9/a?token=SECRET,cat,dog\n", "line 2 has 3 cells, expected 2$"),
        ("path\né.jpg\n".encode("cp1252"), r"data\.encoding"),
        ('path\na.jpg\n"b.jpg\nc.jpg\n', "row 2 .* spans several lines"),
        ("url\nunknown://a.jpg\n", "cannot open unknown://"),
    ],
)
def test_invalid_tables_are_refused(tmp_path, text, message):
    with pytest.raises(RequestError, match=message):
        load_catalogue(write_table(tmp_path, text))
