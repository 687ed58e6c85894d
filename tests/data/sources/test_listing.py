import fsspec
import pyarrow as pa
import pytest
from source_helpers import build_tar, load_catalogue, read_column, read_source, write_files

from hopool import RequestError, RunError
from hopool.data.sources import catalogue
from hopool.data.sources.base import Listing, SourceKind, build_catalogue
from hopool.data.sources.catalogue import list_ids, list_source
from hopool.data.sources.reading import compute_digests, iter_contents
from hopool.files import Location

MARKER = '{"hopool_format": 1}'


@pytest.mark.parametrize("is_remote", [False, True])
def test_output_directories_and_hidden_files_are_not_listed(tmp_path, is_remote):
    kept = ["cat/1.png", "other/1.png", "runs/1.png", "runs/ab/1.png"]
    skipped = ["runs/a/sweep.png", "runs/a/cache/x.tar", "s.zarr/1.png", "cat/._1.png", "__MACOSX/1.png", ".git/1.png"]
    files = dict.fromkeys(kept + skipped, "x") | {"runs/a/run.json": MARKER, "s.zarr/records/store.json": MARKER}
    files["other/run.json"] = '{"written by": "another program"}'
    source = write_files(tmp_path, files)
    if is_remote:
        source = f"memory://{tmp_path.name}"
        fsspec.filesystem("memory").put(f"{tmp_path}/", source, recursive=True)
    listing = list_source(Location.parse(source))
    assert (listing.images["id"].to_pylist(), listing.notes) == (kept, ())


def test_loose_images_take_precedence_over_archives(tmp_path):
    write_files(tmp_path, {"a.png": "a", "backup.tar": build_tar({"b.png": b"b"})})
    assert read_source(tmp_path) == {"a.png": b"a"}
    assert "1 archives are not read" in list_source(Location.parse(tmp_path)).notes[0]


def test_a_broken_link_fails_and_a_modified_file_stops_the_run(tmp_path):
    write_files(tmp_path, {"a.png": "a"})
    (tmp_path / "b.png").symlink_to("absent.png")
    assert read_source(tmp_path) == {"a.png": b"a", "b.png": "the file is a broken link"}
    root, images = load_catalogue(tmp_path)
    rows = images.to_pylist()
    rows = [row | {"digest": digest} for row, digest in zip(rows, compute_digests(root, rows), strict=True)]
    (tmp_path / "a.png").write_text("changed")
    with pytest.raises(RunError, match=r"a\.png .* was modified"):
        list(iter_contents(root, rows))


def test_a_file_is_read_once_for_all_its_boxes(tmp_path, monkeypatch):
    root, images = load_catalogue(write_files(tmp_path, {"a.png": "a", "b.png": "b"}))
    requested, read_ranges = [], Location.read_ranges
    monkeypatch.setattr(Location, "read_ranges", lambda *call: requested.extend(call[1]) or read_ranges(*call))
    rows = [row | {"left": left, "right": 999} for row in images.to_pylist() for left in range(200)]
    assert list(iter_contents(root, rows)) == [b"a"] * 200 + [b"b"] * 200
    assert requested == ["a.png", "b.png"]


def test_a_registered_kind_can_read_regions(tmp_path, monkeypatch):
    def list_slides(files, data):
        ids = files.select((".slide",))["id"]
        return Listing(files.directory, build_catalogue(len(ids), id=ids, archive=[-9] * len(ids)), {})

    def read_regions(root, rows):
        return [(root / row["id"]).read_bytes()[row["left"] : row["right"]] for row in rows]

    kind = SourceKind("slides", (".slide",), list_slides, read_regions, archive_code=-9, reads_regions=True)
    monkeypatch.setattr(catalogue, "SOURCE_KINDS", [*catalogue.SOURCE_KINDS, kind])
    root, images = load_catalogue(write_files(tmp_path, {"a.slide": "abcd"}))
    rows = [images.to_pylist()[0] | {"left": left, "right": left + 2} for left in (0, 2, 0)]
    assert list(iter_contents(root, rows)) == [b"ab", b"cd", b"ab"]


def test_list_ids_looks_up_loose_files_and_lists_archives(tmp_path):
    write_files(tmp_path, {"loose/a.png": "a", "loose/b.png": "b", "shards/0.tar": build_tar({"a.png": b"a"})})
    root = Location.parse(tmp_path)
    assert list_ids(root / "loose", ["b.png", "gone.png"]).images["id"] == pa.chunked_array([["b.png"]])
    assert list(list_ids(root / "shards", ["0.tar/a.png"]).archives) == ["0.tar"]
    with pytest.raises(RequestError, match="no longer in"):
        list_ids(root / "loose", ["gone.png"])


def test_sidecars_label_loose_images(tmp_path):
    files = dict.fromkeys(("00000/1.jpg", "00000/2.jpg", "00001/3.jpg"), "x") | {"00000_stats.json": '{"label": "no"}'}
    files |= {"00000/1.json": '{"label": "cat", "Patient_ID": 7, "split": "test"}', "00000/2.cls": "4\n"}
    write_files(tmp_path, files | {"00000/1.txt": "a caption"})
    assert list(read_column(tmp_path, "label").values()) == ["cat", "4", None]
    assert list(read_column(tmp_path, "group").values()) == ["7", None, None]
    assert list(read_column(tmp_path, "split").values()) == ["test", None, None]
    assert list(read_column(tmp_path, "label", label_column="txt").values()) == ["a caption", None, None]


def test_json_files_without_labels_are_ignored(tmp_path):
    write_files(tmp_path, {"a.jpg": "x", "a.json": '{"shapes": []}', "b.jpg": "x", "b.json": "not JSON"})
    assert read_column(tmp_path, "label") == {"a.jpg": None, "b.jpg": None}
