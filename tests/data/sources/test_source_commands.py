"""Commands give the same results for Parquet files and tables of URLs as for a directory."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from source_helpers import serve_directory

import hopool
from hopool import RequestError
from samples import TINY_JOB


def read_rows(directory):
    return [
        {"image": {"bytes": path.read_bytes(), "path": path.name}, "label": path.parent.name}
        for path in sorted(directory.glob("*/*"))
    ]


def test_parquet_and_a_table_train_the_same_model_as_a_directory(textures, trained_run, tmp_path):
    pq.write_table(pa.Table.from_pylist(read_rows(textures)), tmp_path / "0.parquet", row_group_size=5)
    rows = "".join(f"{path},{path.parent.name}\n" for path in textures.glob("*/*"))
    (tmp_path / "table.csv").write_text(f"path,label\n{rows}")
    queries = sorted(textures.glob("*/*00.png"))
    for name in ("0.parquet", "table.csv"):
        run = hopool.run(TINY_JOB, tmp_path / name, tmp_path / f"{name}.run", workers=0, quiet=True)
        np.testing.assert_allclose(run.decision_function(queries), trained_run.decision_function(queries), atol=1e-3)


def test_plan_reads_a_training_shard(textures, tmp_path):
    table = pa.Table.from_pylist(read_rows(textures))
    pq.write_table(table, tmp_path / "train-00000-of-00001.parquet")
    pq.write_table(table.drop_columns("label"), tmp_path / "test-00000-of-00001.parquet")
    assert hopool.plan(TINY_JOB, tmp_path)["n_images"] == 72


def test_image_column_applies_to_encode_and_search(textures, trained_run, tmp_path):
    rows = read_rows(textures)[::6]
    columns = {"left": [row["image"] for row in rows[::-1]], "right": [row["image"] for row in rows]}
    pq.write_table(pa.table(columns), tmp_path / "0.parquet")
    arguments = trained_run, tmp_path / "0.parquet", tmp_path / "store"
    with pytest.raises(RequestError, match=r"data\.image_column"):
        hopool.encode(*arguments, quiet=True)
    settings = {"data.image_column": "right"}
    assert hopool.encode(*arguments, settings, quiet=True)["n_encoded"] == 6
    sheet = tmp_path / "sheet.html"
    results = hopool.search(tmp_path / "store", rows[2]["image"]["bytes"], 3, settings, sheet=sheet, quiet=True)
    assert results["id"][0].as_py() == rows[2]["image"]["path"]
    np.testing.assert_allclose(results["similarity"][0].as_py(), 1, atol=1e-3)
    assert sheet.read_text().count("data:image/") == 4


def test_a_rerun_downloads_only_modified_urls_and_stores_no_credentials(textures_copy, trained_run, tmp_path, capfd):
    names = [f"brick/brick0{index}.png" for index in range(3)] + ["later.png"]

    def encode():
        server.requests.clear()
        counts = hopool.encode(trained_run, tmp_path / "urls.txt", tmp_path / "store", workers=0)
        return (
            counts["n_encoded"],
            counts["n_failed"],
            {path[1:] for method, path in server.requests if method == "GET"},
        )

    with serve_directory(textures_copy) as server:
        (tmp_path / "urls.txt").write_text("".join(f"{server.url}/{name}?token=SECRET\n" for name in names))
        assert encode() == (4, 1, set(names))
        assert encode() == (0, 1, {"later.png"})
        for name in names[2:]:
            (textures_copy / name).write_bytes((textures_copy / "moon/moon00.png").read_bytes())
        assert encode() == (2, 0, set(names[2:]))
    assert "SECRET" not in "".join(capfd.readouterr())
    assert "SECRET" not in str(pq.read_table(tmp_path / "store/records/rows.parquet").to_pylist())
