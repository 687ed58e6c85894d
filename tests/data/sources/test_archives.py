import io
import stat
import struct
import tarfile
import zipfile
import zlib

import pytest
from source_helpers import build_tar, read_column, read_source, write_files

from hopool import RequestError

BROKEN_LINK = "the file is a link whose target is not in the archive"


def build_zip(members, links=()):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
        for name, target in dict(links).items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = (stat.S_IFLNK | 0o777) << 16
            archive.writestr(entry, target)
    return buffer.getvalue()


BUILDERS = pytest.mark.parametrize(("name", "build"), [("a.tar", build_tar), ("a.zip", build_zip)])


def write_shard(directory, members):
    return write_files(directory, {"0.tar": build_tar(members)}) / "0.tar"


@BUILDERS
def test_macos_files_and_unrelated_json_are_ignored(tmp_path, name, build):
    members = {"./cat/1.jpg": b"one", "cat/1.cls": b"3", "cat/empty.jpg": b"", "records.json": b"{}\n{}"}
    members |= dict.fromkeys(("cat/._1.jpg", "cat/._1.cls", "__MACOSX/cat/._1.json", ".DS_Store"), b"\0\5\x16\7\xf0")
    write_files(tmp_path, {name: build(members)})
    assert read_source(tmp_path) == {f"{name}/cat/1.jpg": b"one", f"{name}/cat/empty.jpg": b""}
    assert read_column(tmp_path / name, "label") == {"cat/1.jpg": "3", "cat/empty.jpg": None}


@BUILDERS
def test_symbolic_links_are_followed(tmp_path, name, build):
    links = {"cat/1.jpg": "../blobs/1", "cat/2.jpg": "1.jpg", "dog": "cat", "cat/parent": "..", "cat/self": "."}
    broken_links = {
        "gone.jpg": "absent",
        "outside.jpg": "../blobs/1",
        "absolute.jpg": "/blobs/1",
        "loop.jpg": "loop.jpg",
    }
    write_files(tmp_path, {name: build({"blobs/1": b"one" * 50}, links | broken_links)})
    expected = dict.fromkeys(("cat/1.jpg", "cat/2.jpg", "dog/1.jpg", "dog/2.jpg"), b"one" * 50)
    assert read_source(tmp_path / name) == expected | dict.fromkeys(broken_links, BROKEN_LINK)


def test_hard_links_are_followed_for_images_and_sidecars(tmp_path):
    content = build_tar(
        {"./a/1.jpg": b"one", "./a/1.cls": b"5"}, hard_links={"b/2.jpg": "./a/1.jpg", "b/2.cls": "./a/1.cls"}
    )
    source = write_files(tmp_path, {"0.tar": content}) / "0.tar"
    assert read_source(source) == {"a/1.jpg": b"one", "b/2.jpg": b"one"}
    assert read_column(source, "label") == {"a/1.jpg": "5", "b/2.jpg": "5"}


def test_links_that_multiply_names_are_refused(tmp_path):
    links = {f"{level}/{name}": f"../{level + 1}" for level in range(30) for name in "ab"}
    write_files(tmp_path, {"0.tar": build_tar({"30/1.jpg": b"x"}, links)})
    with pytest.raises(RequestError, match="its links"):
        read_source(tmp_path)


@pytest.mark.parametrize(("directory", "encoding"), [("表紙", "utf-8"), ("表紙", "cp932"), ("café", "cp437")])
def test_names_without_the_utf8_flag(tmp_path, directory, encoding):
    """In cp932 the second byte of 表 is a backslash."""
    placeholder = "@" * len(directory.encode(encoding))
    zip_content = build_zip({f"{placeholder}/1.jpg": b"x"}).replace(placeholder.encode(), directory.encode(encoding))
    tar_content = build_tar({f"{directory}/1.jpg": b"x"}, encoding=encoding, format=tarfile.GNU_FORMAT)
    write_files(tmp_path, {"a.zip": zip_content, "b.tar": tar_content})
    expected = [f"a.zip/{directory}/1.jpg", f"b.tar/{directory}/1.jpg"]
    assert list(read_source(tmp_path, encoding=encoding)) == expected
    if encoding == "utf-8":
        assert list(read_source(tmp_path, encoding="cp1252")) == expected
    else:
        with pytest.raises(RequestError, match=r"not UTF-8: set data\.encoding"):
            read_source(tmp_path)


@pytest.mark.parametrize(("name", "encoding"), [("é.jpg", "cp437"), ("猫.jpg", "gbk")])
def test_the_unicode_path_field_of_a_zip_is_used(tmp_path, name, encoding):
    raw_name = name.encode(encoding)
    entry = zipfile.ZipInfo("@" * len(raw_name))
    entry.extra = struct.pack("<HHBL", 0x7075, 5 + len(name.encode()), 1, zlib.crc32(raw_name)) + name.encode()
    write_files(tmp_path, {"a.zip": build_zip({entry: b"x"}).replace(entry.filename.encode(), raw_name)})
    assert read_source(tmp_path / "a.zip") == {name: b"x"}


def test_a_tar_of_tars(tmp_path):
    source = write_shard(tmp_path, {f"{name}.tar": build_tar({"1.jpg": name.encode()}) for name in ("cat", "dog")})
    assert read_source(source) == {"cat.tar/1.jpg": b"cat", "dog.tar/1.jpg": b"dog"}


@pytest.mark.parametrize(
    ("members", "expected"),
    [
        ({"1.rgb.png": None, "1.cls": b"3"}, {"1.rgb.png": "3"}),
        ({"1.jpg": None, "1.meta.json": b'{"label": 3}'}, {"1.jpg": "3"}),
        ({"1.jpg": None, "1.jpg.json": b'{"label": 3}'}, {"1.jpg": "3"}),
        ({"1.jpg": None, "1.seg.png": None, "1.cls": b"3"}, {"1.jpg": "3", "1.seg.png": None}),
        ({"v.1/a.1.jpg": None, "v.1/a.2.jpg": None, "v.1/a.1.cls": b"3"}, {"v.1/a.1.jpg": "3", "v.1/a.2.jpg": None}),
        ({"cat.1.jpg": None, "cat.2.cls": b"3"}, {"cat.1.jpg": None}),
    ],
)
def test_sidecars_are_matched_by_key(tmp_path, members, expected):
    source = write_shard(tmp_path, {name: content or b"x" for name, content in members.items()})
    assert read_column(source, "label") == expected


def test_a_sample_with_several_images_needs_image_column(tmp_path):
    source = write_shard(tmp_path, {"1.left.jpg": b"l", "1.right.jpg": b"r", "1.depth.png": b"d", "1.cls": b"3"})
    with pytest.raises(RequestError, match=r"data\.image_column to one of 'depth\.png', 'left\.jpg', 'right\.jpg'"):
        read_source(source)
    assert read_source(source, image_column="left.jpg") == {"1.left.jpg": b"l"}
    assert read_column(source, "group", image_column="jpg") == {"1.left.jpg": "0.tar/1", "1.right.jpg": "0.tar/1"}
    with pytest.raises(RequestError, match="has the field 'top'"):
        read_source(source, image_column="top")


def test_settings_choose_the_keys_of_json_sidecars(tmp_path):
    source = write_shard(tmp_path, {"1.jpg": b"x", "1.cls": b"0", "1.json": b'{"breed": ["pug"], "patient_id": 4}'})
    assert read_column(source, "label", label_column="breed") == {"1.jpg": "\x1fpug"}
    assert read_column(source, "label", label_column="absent") == {"1.jpg": None}
    assert read_column(source, "group") == {"1.jpg": "4"}
    assert read_column(source, "group", group_column="none") == {"1.jpg": None}


def test_a_repeated_name_is_an_update_unless_it_is_a_sample_key(tmp_path):
    members = [("1.jpg", b"old"), ("1.jpg", b"new")]
    assert read_source(write_shard(tmp_path, members)) == {"1.jpg": b"new"}
    with pytest.raises(RequestError, match="unique key"):
        read_source(write_shard(tmp_path, [*members, ("1.cls", b"0")]))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("0.tar", build_tar({"1.jpg": b"x", "2.jpg": b"y"})[:1024], "truncated"),
        ("0.tar", build_tar({"1.jpg": b"x", "1.json": b"{"}), r"1\.json is invalid"),
        ("0.zip", b"not a zip", "not a readable archive"),
        ("0.tar.gz", b"", "decompress it"),
    ],
    ids=["truncated", "sidecar", "zip", "compressed"],
)
def test_invalid_archives_are_refused(tmp_path, name, content, message):
    with pytest.raises(RequestError, match=message):
        read_source(write_files(tmp_path, {name: content}))
