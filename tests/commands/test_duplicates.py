import numpy as np
import pytest

import hopool
from hopool import RequestError
from samples import TINY_JOB, cut_texture_tile, invoke_cli, read_csv, run_tiny_job, save_image, write_textures

IN_PROCESS = {"workers": 0, "quiet": True}
EXPECTED_GROUPS = {
    "1": ["<b>dark.png", "grass/grass01.png", "mirrored.jpg"],
    "2": ["brick/brick02.png", "identical.png"],
}


def write_collection(directory):
    write_textures(directory, count=4)
    save_image(directory / "<b>dark.png", cut_texture_tile("grass", 1) // 3)
    save_image(directory / "mirrored.jpg", cut_texture_tile("grass", 1)[2:, ::-1])
    save_image(directory / "identical.png", cut_texture_tile("brick", 2))
    (directory / "corrupt.png").write_bytes(b"corrupt")
    return directory


def read_groups(path):
    groups = {}
    for row in read_csv(path):
        groups.setdefault(row["group"], []).append(row["id"])
    return groups


def test_index_gives_groups_and_a_sheet_without_new_sketches(tmp_path):
    hopool.index(TINY_JOB, write_collection(tmp_path / "source"), tmp_path / "run", **IN_PROCESS)
    sketch_files = set(tmp_path.glob("run/cache/sketches-*/*"))
    counts = hopool.duplicates(tmp_path / "run", tmp_path / "groups.csv", **IN_PROCESS)
    assert counts == {"n_images": 16, "n_duplicates": 5, "n_groups": 2, "n_failed": 1}
    assert read_groups(tmp_path / "groups.csv") == EXPECTED_GROUPS
    assert set(tmp_path.glob("run/cache/sketches-*/*")) == sketch_files
    page = (tmp_path / "groups.html").read_text()
    assert page.count("data:image/jpeg") == 5
    assert "&lt;b&gt;dark.png" in page


def test_labelled_run_includes_unlabelled_images_whatever_its_split_links(tmp_path):
    source = write_collection(tmp_path / "source")
    rows = [f"{path.relative_to(source)},{path.parent.name}" for path in source.glob("*/*.png")]
    (source / "labels.csv").write_text("\n".join(["file,label", *rows]))
    run_tiny_job(source, tmp_path / "run", {"data.labels": "labels.csv", "split.group_near_duplicates": False})
    output = tmp_path / "groups.csv"
    assert "5 of 16 images" in invoke_cli("duplicates", tmp_path / "run", "--out", output, "--workers", 0)
    assert read_groups(output) == EXPECTED_GROUPS
    assert hopool.load(tmp_path / "run").metrics["n_test"] == 3


def test_distinct_arrays_give_an_empty_table_and_an_edited_table_is_not_replaced(tmp_path, rng):
    np.save(tmp_path / "vectors.npy", rng.normal(size=(20, 8)))
    hopool.index("embeddings", tmp_path / "vectors.npy", tmp_path / "run", **IN_PROCESS)
    output = tmp_path / "groups.csv"
    for _ in range(2):
        assert hopool.duplicates(tmp_path / "run", output, **IN_PROCESS)["n_groups"] == 0
    assert output.read_text() == "id,group\n"
    output.write_text("id,group\n0,reviewed\n")
    with pytest.raises(RequestError, match="--overwrite"):
        hopool.duplicates(tmp_path / "run", output, **IN_PROCESS)
    assert "reviewed" in output.read_text()
