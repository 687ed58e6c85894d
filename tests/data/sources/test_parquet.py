import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from source_helpers import build_tar, load_catalogue, read_images, read_source, serve_directory, write_files

from hopool import RequestError, RunError
from hopool.data.sources.catalogue import list_source, read_source_columns
from hopool.data.sources.parquet_pages import SNAPPY, decompress_range
from hopool.data.sources.snappy import BLOCK_BYTES, find_block_offsets
from hopool.files import Location
from hopool.job.settings import DataSettings

NO_BYTES = "the row has no image bytes"


def build_parquet(columns, features=None, **options):
    metadata = features and {"huggingface": json.dumps({"info": {"features": features}})}
    buffer = io.BytesIO()
    pq.write_table(pa.table(columns).replace_schema_metadata(metadata), buffer, **options)
    return buffer.getvalue()


def build_image_column(*paths):
    return [{"bytes": f"image {row}".encode(), "path": path} for row, path in enumerate(paths)]


def build_contents(count):
    """Return values of 0 to 100 kB that are partly compressible."""
    rng = np.random.default_rng(0)
    return [rng.bytes(rng.integers(1, 70_000)) + rng.bytes(7) * rng.integers(4000) for _ in range(count)]


def read_columns(source, **settings):
    table = read_source_columns(*load_catalogue(source, **settings), DataSettings(**settings))
    return {name: cells.to_pylist() for name, cells in table.columns.items()}, table.class_columns


@pytest.mark.parametrize("compression", ["none", "snappy", "zstd", "gzip", "lz4"])
@pytest.mark.parametrize(
    "options",
    [
        {"row_group_size": 7},
        {"use_dictionary": False, "write_batch_size": 4, "data_page_size": 1},
        {"use_dictionary": False, "data_page_version": "2.0", "write_page_checksum": True},
        {"write_batch_size": 4, "dictionary_pagesize_limit": 1, "data_page_version": "2.0"},
    ],
    ids=["dictionary", "small_pages", "version_2", "dictionary_overflow"],
)
def test_every_image_is_read_as_a_byte_range(tmp_path, compression, options):
    contents = build_contents(16)
    contents[9] = contents[8]
    cells = [{"bytes": content, "path": None} for content in contents]
    cells[3], cells[12] = None, {"bytes": None, "path": None}
    write_files(tmp_path, {"a.parquet": build_parquet({"image": cells}, compression=compression, **options)})
    root, images = load_catalogue(tmp_path)
    contents[3] = contents[12] = NO_BYTES
    expected = {f"a.parquet/{row:06}": content for row, content in enumerate(contents)}
    assert "leaf" not in images.column_names
    assert read_images(root, images.take([9, 2, 15])).items() <= expected.items()
    assert read_images(root, images) == expected
    if compression in ("none", "snappy"):
        assert max(np.array(images["stored_size"]) - np.array(images["size"])) < 2.01 * BLOCK_BYTES


@pytest.mark.parametrize("encoding", ["DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"])
def test_delta_encodings_are_read_by_row_group(tmp_path, encoding):
    contents = build_contents(9)
    content = build_parquet({"jpg": contents}, use_dictionary=False, column_encoding=encoding, row_group_size=4)
    root, images = load_catalogue(write_files(tmp_path, {"a.parquet": content}))
    assert list(read_images(root, images.take([7, 1, 5])).values()) == [contents[7], contents[1], contents[5]]


def test_a_large_page_of_a_required_column(tmp_path):
    contents = build_contents(80)
    table = pa.table({"content": contents}, pa.schema([pa.field("content", pa.large_binary(), nullable=False)]))
    write_files(tmp_path, {"a.parquet": build_parquet(table, compression="zstd", use_dictionary=False)})
    assert list(read_source(tmp_path).values()) == contents


@given(st.lists(st.tuples(st.integers(1, 90_000), st.integers(1, 50)), min_size=1, max_size=4))
def test_snappy_blocks_decompress_independently(runs):
    rng = np.random.default_rng(0)
    content = b"".join(rng.bytes(size // repeats + 1) * repeats for size, repeats in runs)
    stream = pa.compress(content, "snappy", asbytes=True)
    offsets = find_block_offsets(stream, len(content))
    for index, start in enumerate(range(0, len(content), BLOCK_BYTES)):
        expected = content[start : start + BLOCK_BYTES]
        assert decompress_range(stream[offsets[index] : offsets[index + 1]], SNAPPY, len(expected)) == expected


def test_a_snappy_copy_across_blocks_is_detected():
    literal = bytes([61 << 2, 0xFF, 0xFF]) + bytes(BLOCK_BYTES)
    stream = bytes([0x84, 0x80, 0x04]) + literal + bytes([3 << 2 | 2, 1, 0])
    assert pa.decompress(stream, BLOCK_BYTES + 4, "snappy", asbytes=True) == bytes(BLOCK_BYTES + 4)
    assert find_block_offsets(stream, BLOCK_BYTES + 4) is None


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"image": build_image_column("z.jpg", "/cat/a.jpg")}, ["z.jpg", "cat/a.jpg"]),
        ({"image": build_image_column("cat/a.jpg", "cat/a.jpg")}, ["cat/000000_a.jpg", "cat/000001_a.jpg"]),
        ({"image": build_image_column(None, None), "image_id": [7, 5]}, ["7", "5"]),
        ({"image": build_image_column("http://h/a?token=x", "b")}, ["http://h/a", "b"]),
    ],
)
def test_ids_are_unique_and_in_row_order(tmp_path, columns, expected):
    write_files(tmp_path, {"a.parquet": build_parquet(columns)})
    assert read_source(tmp_path / "a.parquet") == dict(zip(expected, (b"image 0", b"image 1"), strict=True))


def test_class_indices_become_names(tmp_path):
    classes = {"_type": "ClassLabel", "names": ["sea", "sky"]}
    features = {"kind": classes, "tags": {"_type": "List", "feature": classes}}
    features["objects"] = {"_type": "Sequence", "feature": {"category": classes}}
    columns = {"image": build_image_column("a", "b"), "kind": [1, -1], "tags": [[1, 0], []], "patient": [4, None]}
    columns |= {"objects": [{"category": [0], "area": [0.5]}] * 2, "caption": ["long"] * 2, "vector": [[0.5]] * 2}
    write_files(tmp_path, {"split=test/a.parquet": build_parquet(columns, features)})
    expected = {"kind": ["sky", ""], "tags": ["\x1fsky\x1fsea", "\x1f"], "patient": ["4", ""], "split": ["test"] * 2}
    assert read_columns(tmp_path) == (
        expected | {"objects.category": ["\x1fsea"] * 2},
        ("kind", "tags", "objects.category"),
    )
    assert read_columns(tmp_path, label_column="caption")[0]["caption"] == ["long"] * 2


def test_each_file_has_its_own_class_names(tmp_path):
    def build_shard(names, indices=(0, -1)):
        features = names and {"label": {"_type": "ClassLabel", "names": names}}
        return build_parquet({"image": build_image_column("a", "b"), "label": list(indices)}, features)

    write_files(tmp_path, {"0.parquet": build_shard(["sea", "sky"]), "1.parquet": build_shard(["sky", "sea"])})
    assert read_columns(tmp_path)[0] == {"label": ["sea", "", "sky", ""]}
    write_files(tmp_path, {"1.parquet": build_shard(None)})
    assert read_columns(tmp_path / "1.parquet")[0] == {"label": ["0", ""]}
    with pytest.raises(RequestError, match="only some Parquet files"):
        read_columns(tmp_path)
    write_files(tmp_path, {"1.parquet": build_shard(["sea", "sky"], (0, 2))})
    with pytest.raises(RequestError, match="class index 2"):
        read_columns(tmp_path)


def test_several_image_columns_need_image_column(tmp_path):
    masks = [{"bytes": b"mask", "path": "m"}]
    write_files(tmp_path, {"a.parquet": build_parquet({"mask": masks, "image": build_image_column("a")})})
    assert read_source(tmp_path) == {"a.parquet/a": b"image 0"}
    assert read_source(tmp_path, image_column="mask") == {"a.parquet/m": b"mask"}
    with pytest.raises(RequestError, match="no column 'photo'"):
        read_source(tmp_path, image_column="photo")
    write_files(tmp_path, {"a.parquet": build_parquet({"left": masks, "right": masks})})
    with pytest.raises(RequestError, match=r"data\.image_column to one of 'left', 'right'"):
        read_source(tmp_path)


def test_parquet_is_read_only_if_it_holds_the_images(tmp_path):
    shard = build_parquet({"image": build_contents(9)})
    metadata = build_parquet({"url": [f"http://127.0.0.1:9/{row}.jpg" for row in range(99)], "md5": [bytes(16)] * 99})
    write_files(tmp_path / "a", {"banner.png": "x", "data/0.parquet": shard, "data/metadata.parquet": metadata})
    assert len(read_source(tmp_path / "a")) == 9
    assert "1 image files are not read" in list_source(Location.parse(tmp_path / "a")).notes[0]
    write_files(tmp_path / "b", {"0.parquet": metadata})
    with pytest.raises(RequestError, match="file itself as the source"):
        read_source(tmp_path / "b")
    write_files(tmp_path / "b", {"0.tar": build_tar({"1.jpg": b"x"})})
    assert read_source(tmp_path / "b") == {"0.tar/1.jpg": b"x"}


def test_corrupt_and_modified_files_stop_the_run(tmp_path):
    content = build_parquet({"image": build_contents(3)})
    root, images = load_catalogue(write_files(tmp_path, {"a.parquet": content}))
    write_files(tmp_path, {"a.parquet": content[100:-100]})
    with pytest.raises(RunError, match="was modified"):
        read_images(root, images)
    with pytest.raises(RequestError, match=r"a\.parquet is not a readable Parquet file"):
        read_source(tmp_path)


def test_parquet_over_http(tmp_path):
    contents = build_contents(5)
    with serve_directory(write_files(tmp_path, {"a b.parquet": build_parquet({"image": contents})})) as server:
        assert read_source(server.url) == {f"a b.parquet/{row:06}": content for row, content in enumerate(contents)}
