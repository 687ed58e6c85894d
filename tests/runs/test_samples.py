"""Runs on samples of several regions: channel files, groups and tiles."""

import shutil

import numpy as np
import pyarrow as pa
import pytest
import tifffile
import xarray
from PIL import Image
from scipy.ndimage import gaussian_filter

import hopool
from hopool.data.labels.loading import read_labels
from hopool.data.sources.catalogue import build_catalogue
from hopool.data.sources.samples import index_samples
from hopool.files import Location
from hopool.job.settings import DataSettings
from samples import TINY_JOB, get_run_signatures, read_csv, run_tiny_job, save_image

OPTIONS = {"workers": 0, "quiet": True}
WELLS = {"data.path_pattern": r"(?P<group>[AB]\d\d)_s\d_w(?P<channel>\d)", "data.label_level": "group"}
SMALL_CHANNEL_PART = {
    "late.channels": {
        "descriptor": {"kind": "channels", "pca": 8},
        "coder.kind": "fisher",
        "vocabulary": {"size": 4, "sample": 2000, "steps": 3},
    },
    "adapt.colour": True,
}


def make_blobs(rng, side=48):
    return (gaussian_filter(rng.normal(size=(side, side)), 3) > 0.02) + rng.normal(0.3, 0.03, (side, side))


@pytest.fixture(scope="module")
def plate(tmp_path_factory):
    """In row A the two channels mark the same blobs, and in row B different ones. One channel is 50 times dimmer."""
    directory, rng = tmp_path_factory.mktemp("plate"), np.random.default_rng(0)
    for well in (f"{row}{column:02}" for row in "AB" for column in range(1, 9)):
        for site in 1, 2:
            first = make_blobs(rng)
            second = first if well[0] == "A" else make_blobs(rng)
            for channel, pixels in enumerate([20_000 * first, 400 * second], 1):
                save_image(directory / f"{well}_s{site}_w{channel}{rng.bytes(4).hex()}.png", pixels.astype(np.uint16))
    rows = [
        f"{row.lower()}{column};{label}" for row, label in (("A", "same"), ("B", "apart")) for column in range(1, 9)
    ]
    (directory / "wells.csv").write_text("\n".join(["Well;Treatment", *rows]))
    return directory


@pytest.fixture(scope="module")
def plate_run(plate, tmp_path_factory):
    settings = WELLS | SMALL_CHANNEL_PART | {"data.labels": "wells.csv", "split.test_fraction": 0.5}
    return run_tiny_job(plate, tmp_path_factory.mktemp("run"), settings)


def test_wells_are_classified_by_the_cooccurrence_of_channels(plate_run):
    assert (plate_run.metrics["n_train"], plate_run.metrics["n_test"], plate_run.metrics["accuracy"]) == (8, 8, 1)
    assert all(len(name) == 3 for name in plate_run.predictions()["id"].to_pylist())
    (_, bright), (_, dim) = plate_run.job.image.channel_ranges
    assert bright / dim == pytest.approx(50, rel=0.1)


def test_profiles_match_the_python_model_and_follow_changed_files(plate, plate_run, tmp_path):
    source = shutil.copytree(plate, tmp_path / "plate")
    hopool.encode(plate_run, source, tmp_path / "profiles.zarr", **OPTIONS)
    profiles = xarray.open_zarr(tmp_path / "profiles.zarr").set_index(image="id")["signature"]
    sites = [{channel: next(source.glob(f"B03_s{site}_w{channel}*")) for channel in (2, 1)} for site in (1, 2)]
    np.testing.assert_allclose(profiles.sel(image="B03"), plate_run.encode([sites])[0], atol=1e-5)
    assert len(profiles) == 16

    shutil.copy(sites[0][1], sites[1][2])
    next(source.glob("A02_s2_w2*")).unlink()
    counts = hopool.encode(plate_run, source, tmp_path / "profiles.zarr", **OPTIONS)
    assert (counts["n_encoded"], counts["n_failed"]) == (2, 1)
    (problem,) = read_csv(tmp_path / "profiles.zarr/records/problems.csv")
    assert problem["id"] == "A02"
    assert problem["reason"].startswith("A02_s2_w1")
    assert problem["reason"].endswith("it has the channels 1; expected 1, 2")


def test_model_of_wells_predicts_wells_or_sites(plate, plate_run, tmp_path):
    for level, count in ("group", 16), ("image", 32):
        hopool.predict(plate_run, plate, tmp_path / "p.csv", {"data.label_level": level}, **OPTIONS)
        rows = read_csv(tmp_path / "p.csv")
        assert [row["prediction"] for row in rows] == ["same"] * (count // 2) + ["apart"] * (count // 2)
    with pytest.raises(hopool.RequestError, match="grey or RGB; expected the channels 1, 2"):
        plate_run.predict([sorted(plate.glob("*.png"))[:2]])


def test_other_commands_work_on_groups(plate, plate_run, tmp_path):
    settings = WELLS | {"data.labels": "wells.csv"}
    lines = hopool.inspect(plate, hopool.load_job("fast", settings), **OPTIONS)
    assert any(line.startswith("16 groups of 64 files: 16 labelled") for line in lines)
    assert "of all 16, 0 fail" in lines
    assert hopool.plan(TINY_JOB, plate, settings | SMALL_CHANNEL_PART)["n_images"] == 16
    with pytest.raises(hopool.RequestError, match="trained on all 16"):
        hopool.evaluate(plate_run, plate, {"data.labels": "wells.csv"}, **OPTIONS)


@pytest.mark.usefixtures("skip_report")
def test_unlabelled_wells_are_suggested_and_used_for_self_training(plate, plate_run, tmp_path):
    lines = (plate / "wells.csv").read_text().splitlines()
    (tmp_path / "t.csv").write_text("\n".join(line for line in lines if line[1] not in "78"))
    settings = WELLS | SMALL_CHANNEL_PART | {"data.labels": str(tmp_path / "t.csv"), "split.test_fraction": 0.5}
    run = run_tiny_job(plate, shutil.copytree(plate_run.folder.path, tmp_path / "run"), settings)
    assert run.description["training"]["self_training"]["n_unlabelled"] == 4
    assert sorted(hopool.suggest(run, 4, tmp_path / "next.csv", **OPTIONS)["ids"]) == ["A07", "A08", "B07", "B08"]


@pytest.mark.parametrize(
    ("pattern", "ids", "expected"),
    [
        (r"^(?P<channel>\w+)/", "dapi/a dapi/b gfp/a gfp/b x.png", [["dapi/a", "gfp/a"], ["dapi/b", "gfp/b"]]),
        (r"_w(?P<channel>\d)", "a_w2X a_w1Y b_w1Z", [["a_w1Y", "a_w2X"], ["b_w1Z"]]),
        (r"w(?P<channel>\d)", "w1_s1 w1_s2 w2_s1 w2_s2", [["w1_s1", "w2_s1"], ["w1_s2", "w2_s2"]]),
    ],
)
def test_channel_files_are_grouped_into_images(pattern, ids, expected):
    samples = index_samples(pa.array(ids.split()), DataSettings(path_pattern=pattern))
    assert [list(files) for files in np.split(np.array(ids.split())[samples.files], samples.offsets[1:-1])] == expected


def test_digest_of_a_group_depends_on_which_file_is_which_channel():
    ids = pa.array(["A01_s1_w1", "A01_s1_w2", "A01_s2_w1", "A01_s2_w2"])
    samples = index_samples(ids, hopool.load_job("fast", WELLS).data)
    orders = [1, 2, 3, 4], [3, 4, 1, 2], [2, 1, 3, 4], [1, 4, 3, 2], [1, 2, 3, 0]
    original, sites_swapped, swapped, mixed, unread = (samples.combine_digests(np.uint64(o))[0] for o in orders)
    assert (sites_swapped, unread) == (original, 0)
    assert len({original, swapped, mixed}) == 3


def test_groups_that_share_an_image_are_joined_unless_it_is_a_placeholder():
    ids = pa.array([f"A0{well}_s{site}_w1" for well in range(7) for site in (1, 2)])
    samples = index_samples(ids, hopool.load_job("fast", WELLS).data)
    digests = np.uint64([1, 2, 3, 9, 9, 2, 4, 9, 5, 9, 6, 9, 7, 9])
    assert samples.join_clusters(digests, np.arange(5), np.uint64([30, 40, 20, 50, 50])).tolist() == [
        20,
        40,
        20,
        50,
        50,
    ]


@pytest.mark.parametrize(
    ("table", "settings"),
    [
        ("Plate,Well,label\nP1,A1,x\np2,a01,y", {"id_column": "Plate+Well"}),
        ("label,file\nx,P1/A01_s2.png\ny,P2/A01_s1.png\ny,P2/A01_s2.png", {}),
        ("well\tlabel\nP2 A1\ty\nP1_A-01\tx\nP3_A01\tz", {}),
    ],
)
def test_tables_name_groups(tmp_path, table, settings):
    ids = [f"P{plate}/A01_s{site}.png" for plate in (1, 2) for site in (1, 2)]
    (tmp_path / "t.csv").write_text(table)
    data = DataSettings(path_pattern=r"(?P<group>P\d/A\d+)", label_level="group", **settings)
    labels = read_labels(Location(str(tmp_path)), build_catalogue(4, id=ids), data, [Location(str(tmp_path / "t.csv"))])
    assert (labels.images.tolist(), labels.classes, labels.matrix.indices.tolist()) == ([0, 1], ["x", "y"], [0, 1])


def test_ambiguous_groups_are_reported():
    ids = pa.array(["P1/A01.png", "P2/A01.png"])
    (note,) = index_samples(ids, DataSettings(path_pattern=r"(?P<group>A\d+)", label_level="group")).notes
    assert "different plates" in note
    with pytest.raises(hopool.RequestError, match="named group `group`"):
        index_samples(ids, DataSettings(label_level="group"))
    with pytest.raises(hopool.RequestError, match="finds a group in no id"):
        index_samples(ids, DataSettings(path_pattern=r"(?P<group>B\d+)", label_level="group"))


@pytest.fixture(scope="module")
def surfaces(tmp_path_factory):
    """Images of 4 x 4 tiles. Image i of class `defect` has stripes in tile i."""
    directory, rng = tmp_path_factory.mktemp("surfaces"), np.random.default_rng(0)
    for name in "defect", "good":
        (directory / name).mkdir()
        for index in range(8):
            pixels = 128 + 150 * gaussian_filter(rng.normal(size=(128, 128)), 1.5)
            if name == "defect":
                pixels[32 * (index // 4) :, 32 * (index % 4) :][:32, :32] += 60 * np.sin(np.arange(32))
            tifffile.imwrite(directory / f"{name}/{index}.tif", pixels.clip(0, 255).astype(np.uint8), tile=(32, 32))
    return directory


@pytest.fixture(scope="module")
def tiled_run(surfaces, tmp_path_factory):
    return run_tiny_job(surfaces, tmp_path_factory.mktemp("run"), {"image.tile_size": 32, "adapt.scales": False})


def test_defective_tile_is_found(surfaces, tiled_run, tmp_path):
    assert tiled_run.metrics["accuracy"] == 1
    outputs = {"tiles": tmp_path / "tiles.csv", "heat_maps": tmp_path / "maps"}
    hopool.predict(tiled_run, surfaces / "defect/6.tif", tmp_path / "p.csv", **outputs, **OPTIONS)
    (prediction,), tiles = read_csv(tmp_path / "p.csv"), read_csv(tmp_path / "tiles.csv")
    assert [int(tile["left"]) // 32 + int(tile["top"]) // 8 for tile in tiles] == list(range(16))
    assert np.argmax([float(tile["defect"]) for tile in tiles]) == 6
    expected_score = tiled_run.decision_function(surfaces / "defect/6.tif")[0, 0]
    assert float(prediction["defect"]) == pytest.approx(expected_score, abs=1e-4)
    assert (tmp_path / "maps/6.tif.png").read_bytes().startswith(b"\x89PNG")


def test_sections_of_a_large_image_give_the_same_signature(surfaces, tiled_run, tmp_path, monkeypatch, caplog):
    for module in "loose", "samples":
        monkeypatch.setattr(f"hopool.data.sources.{module}.LARGE_FILE_BYTES", 6000)
    caplog.set_level("INFO", "hopool")
    hopool.encode(tiled_run, surfaces / "defect/3.tif", tmp_path / "s.zarr", **OPTIONS)
    assert "encode large samples: 3 sections" in caplog.text
    signature = xarray.open_zarr(tmp_path / "s.zarr")["signature"][0]
    np.testing.assert_allclose(signature, get_run_signatures(tiled_run)["defect/3.tif"], atol=1e-6)
    assert not (tmp_path / "s.zarr/records/sections").exists()


def test_model_of_small_images_scores_the_tiles_of_a_large_one(textures, trained_run_copy, tmp_path):
    run, files = hopool.load(trained_run_copy), sorted(textures.glob("*/*00.png"))
    save_image(tmp_path / "mosaic.png", np.hstack([Image.open(file) for file in files]))
    arguments = run, tmp_path / "mosaic.png", tmp_path / "p.csv"
    with pytest.raises(hopool.RequestError, match="trained without tiles"):
        hopool.predict(*arguments, tiles=tmp_path / "t.csv", **OPTIONS)
    hopool.predict(*arguments, {"image.tile_size": 64}, tiles=tmp_path / "t.csv", **OPTIONS)
    scores = [[float(tile[name]) for name in run.classes] for tile in read_csv(tmp_path / "t.csv")]
    np.testing.assert_allclose(scores, run.decision_function(files), atol=1e-4)
