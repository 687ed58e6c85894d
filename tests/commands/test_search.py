import json

import numpy as np
import pytest

import hopool
from hopool.commands import search
from samples import cut_texture_tile, get_run_signatures, invoke_cli, run_tiny_job, write_tar


def count_thumbnails(page):
    return page.read_text("utf-8").count("data:image/jpeg")


def test_search_is_exact_across_tasks_and_skips_deleted_rows(trained_run, textures_copy, tmp_path, monkeypatch):
    store = tmp_path / "store.zarr"
    hopool.encode(trained_run, textures_copy, store, workers=0, quiet=True)
    (textures_copy / "grass/grass01.png").unlink()
    hopool.encode(trained_run, textures_copy, store, workers=0, quiet=True)
    monkeypatch.setattr(search, "MAX_TASK_BYTES", 1)
    query = cut_texture_tile("grass", 60)
    results = hopool.search(store, query, 15, sheet=tmp_path / "sheet.html", quiet=True)
    query_signature = trained_run.encode(query)[0]
    cosines = {image_id: row @ query_signature for image_id, row in get_run_signatures(trained_run).items()}
    del cosines["grass/grass01.png"]
    assert results["id"].to_pylist() == sorted(cosines, key=cosines.get, reverse=True)[:15]
    np.testing.assert_allclose(results["similarity"], sorted(cosines.values(), reverse=True)[:15], atol=1e-5)
    assert count_thumbnails(tmp_path / "sheet.html") == 16


def test_search_command_searches_a_run_on_a_cluster(trained_run, textures, cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stdout = invoke_cli("search", trained_run.folder, textures / "moon/moon04.png", "--json", *cluster.cli_arguments)
    assert json.loads(stdout)[0] == {"id": "moon/moon04.png", "similarity": pytest.approx(1)}
    assert count_thumbnails(tmp_path / "similar.html") == 21


@pytest.mark.usefixtures("skip_report")
def test_search_requires_the_model_of_the_store_after_its_run_moved(trained_run, trained_run_copy, textures, tmp_path):
    write_tar(tmp_path / "in/0.tar", {path.name: path.read_bytes() for path in textures.glob("*/*")})
    store = tmp_path / "store.zarr"
    hopool.encode(trained_run_copy, tmp_path / "in", store, workers=0, quiet=True)
    other_run = run_tiny_job(textures, trained_run_copy.rename(tmp_path / "moved"), {"pooling.top": 2})
    query = cut_texture_tile("moon", 4)
    with pytest.raises(hopool.RequestError, match="neither a hopool run"):
        hopool.search(store, query)
    with pytest.raises(hopool.RequestError, match="not the model that made"):
        hopool.search(store, query, run=other_run)
    results = hopool.search(store, query, 2, run=trained_run, sheet=tmp_path / "sheet.html", quiet=True)
    assert results["id"][0].as_py() == "0.tar/moon04.png"
    assert count_thumbnails(tmp_path / "sheet.html") == 3
