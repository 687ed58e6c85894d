"""Reading images by region, and cutting them into tiles."""

import io

import numpy as np
import pytest
import tifffile
import zarr
from hypothesis import given
from hypothesis import strategies as st

import servers
from hopool import RunError, load_job
from hopool.data.sources.catalogue import list_source
from hopool.data.sources.decoding import UnreadableImageError
from hopool.data.sources.inputs import load_image
from hopool.data.sources.large_files import LargeFile
from hopool.data.sources.regions import compute_contrast, iter_regions, list_tiles
from hopool.files import Location
from hopool.job.fingerprints import compute_digest
from samples import encode_image

RGB = np.random.default_rng(0).integers(0, 256, (160, 224, 3), np.uint8)
STACK = np.random.default_rng(1).integers(0, 4000, (5, 160, 224), np.uint16)
TILED = {"image.tile_size": 64, "descriptor.kind": "colour"}
CHANNELS = {
    "image.tile_size": 64,
    "image.channels": list("01234"),
    "image.channel_ranges": [[0, 4000]] * 5,
    "descriptor.kind": "channels",
}


def write_pyramid(path, pixels, **options):
    """Write two levels, of which the second is not a reduction of the first, so that a test can tell them apart."""
    reduced = (pixels[::2, ::2] if pixels is RGB else pixels[:, ::2, ::2]) // 2
    with tifffile.TiffWriter(path, ome=path.name.endswith(".ome.tif")) as tiff:
        tiff.write(pixels, tile=(48, 48), subifds=1, compression="zlib", **options)
        tiff.write(reduced, tile=(48, 48), subfiletype=1, **options)
    return LargeFile(Location(str(path)))


def write_ome_zarr(path, pixels, zarr_format=3, axes="cyx"):
    multiscales = {"multiscales": [{"axes": [{"name": name} for name in axes], "datasets": [{"path": "0"}]}]}
    attributes = {"ome": multiscales} if zarr_format == 3 else multiscales
    group = zarr.create_group(path, zarr_format=zarr_format, attributes=attributes)
    group.create_array("0", data=pixels, chunks=(*[1] * (pixels.ndim - 2), 100, 100))
    return LargeFile(Location(str(path)), is_zarr=True)


def assemble_tiles(content, settings):
    regions = list(iter_regions(content, load_job("default", settings)))
    *_, width, height = np.max([region.box for region in regions], axis=0)
    pixels = np.full((height, width, *regions[0].pixels.shape[2:]), np.nan)
    for _, (left, top, right, bottom), tile in regions:
        pixels[top:bottom, left:right] = tile
    return pixels


@given(st.integers(1, 5000), st.integers(1, 5000), st.integers(100, 2048))
def test_tiles_cover_each_pixel_once(width, height, tile_size):
    tiles = list_tiles((7, 9, 7 + width, 9 + height), tile_size)
    sizes = tiles[:, 2:] - tiles[:, :2]
    assert sizes.prod(axis=1).sum() == width * height
    assert len(np.unique(tiles[:, :2], axis=0)) == len(tiles)
    assert (sizes < 1.5 * tile_size + 1).all()
    assert (sizes >= np.minimum(tile_size // 2, (width, height))).all()


def test_tiles_have_the_pixels_of_the_image(tmp_path):
    file = write_pyramid(tmp_path / "a.tif", RGB)
    in_zarr = write_ome_zarr(tmp_path / "a.zarr", np.moveaxis(RGB, 2, 0))
    for content in file, file.location.read_bytes(), in_zarr, encode_image(RGB), RGB:
        np.testing.assert_allclose(assemble_tiles(content, TILED), RGB / 255, atol=1e-6)
    reduced = assemble_tiles(file, TILED | {"image.pyramid_level": 1})
    np.testing.assert_allclose(reduced, RGB[::2, ::2] // 2 / 255, atol=1e-6)
    with pytest.raises(UnreadableImageError, match="levels are 0 to 1"):
        assemble_tiles(file, TILED | {"image.pyramid_level": 2})
    assert file.compute_digest() == compute_digest(file.location.read_bytes())


def test_large_page_of_strips_is_read_by_region(monkeypatch):
    for module in "formats.tiff", "rasters":
        monkeypatch.setattr(f"hopool.data.sources.{module}.MAX_WHOLE_PAGE_PIXELS", 1000)
    tifffile.imwrite(file := io.BytesIO(), RGB, rowsperstrip=2, metadata=None)
    pixels = assemble_tiles(file.getvalue(), TILED | {"image.max_pixels": 10_000})
    np.testing.assert_allclose(pixels, RGB / 255, atol=1e-6)


def test_every_channel_is_read_from_each_layout(tmp_path):
    interleaved, imagej = io.BytesIO(), io.BytesIO()
    tifffile.imwrite(interleaved, np.dstack(STACK), photometric="minisblack", planarconfig="contig", tile=(48, 48))
    tifffile.imwrite(imagej, STACK, imagej=True, metadata={"axes": "CYX"})
    for content in [
        write_pyramid(tmp_path / "a.ome.tif", STACK, photometric="minisblack", metadata={"axes": "CYX"}),
        write_ome_zarr(tmp_path / "2.zarr", STACK[None, :, None], 2, "tczyx"),
        write_ome_zarr(tmp_path / "3.zarr", STACK),
        interleaved.getvalue(),
        imagej.getvalue(),
        np.dstack(STACK),
        {str(index): encode_image(STACK[index]) for index in (4, 2, 0, 1, 3)},
    ]:
        for settings in CHANNELS, CHANNELS | {"image.tile_size": None}:
            if settings["image.tile_size"]:
                pixels = assemble_tiles(content, settings)
            else:
                ((_, _, pixels),) = iter_regions(content, load_job("default", settings))
            np.testing.assert_allclose(pixels, np.dstack(STACK) / 4000, atol=1e-6)


def test_focal_planes_must_be_selected(tmp_path):
    content = write_ome_zarr(tmp_path / "a.zarr", STACK, axes="zyx")
    with pytest.raises(UnreadableImageError, match=r"5 pages.*image\.page"):
        assemble_tiles(content, TILED)
    np.testing.assert_allclose(assemble_tiles(content, TILED | {"image.page": 3}), STACK[3] / 65535, atol=1e-6)


def test_overview_of_an_image_over_max_pixels_comes_from_its_pyramid(tmp_path):
    settings = load_job("default", {"image.max_side": 112, "image.max_pixels": 10_000}).image
    image = load_image(write_pyramid(tmp_path / "a.tif", RGB), settings, colour=True)
    np.testing.assert_allclose(image.pixels, RGB[::2, ::2] // 2 / 255, atol=1e-6)
    assert image.shrink_factor == 2


def test_background_is_skipped_unless_there_is_nothing_else(rng):
    glass = rng.normal(240, 2, (128, 192)).astype(np.uint8)
    slide = glass.copy()
    slide[70:76, 70:76] = 200
    job = load_job("default", TILED)
    assert [region.box for region in iter_regions(slide, job)] == [[64, 64, 128, 128]]
    assert len(list(iter_regions(glass, job))) == 1
    assert len(list(iter_regions(glass, load_job(job, {"image.min_tile_contrast": 0})))) == 6


def test_contrast_matches_its_definition(rng):
    pixels = rng.random((18, 23, 3), np.float32)
    cell_means = pixels[:16, :20].reshape(4, 4, 5, 4, 3).mean(axis=(1, 3))
    ranges = np.ptp(cell_means, axis=(0, 1))
    assert compute_contrast(pixels) == pytest.approx((ranges / cell_means.mean(axis=(0, 1))).max(), abs=1e-5)
    assert compute_contrast(pixels / 10) == pytest.approx(ranges.max() / 10 / 0.25, abs=1e-5)


def test_corrupt_tile_fails_the_image_but_a_storage_error_stops_the_run(tmp_path):
    file = write_pyramid(tmp_path / "a.tif", RGB)
    content = bytearray(file.location.read_bytes())
    content[30_000:40_000] = bytes(10_000)
    with pytest.raises(UnreadableImageError, match="corrupt"):
        assemble_tiles(bytes(content), TILED)
    file.location.remove_file()
    with pytest.raises(RunError, match="cannot read"):
        assemble_tiles(file, TILED)


def test_plate_has_an_image_for_each_field_but_not_for_masks(tmp_path):
    for path in "plate.zarr/A/1/0", "plate.zarr/A/1/0/labels/cells", "plate.zarr/B/2/0", "single.ome.zarr":
        write_ome_zarr(tmp_path / path, STACK[:1], 2)
    expected = ["plate.zarr/A/1/0", "plate.zarr/B/2/0", "single.ome.zarr"]
    assert list_source(Location(str(tmp_path))).images["id"].to_pylist() == expected
    assert list_source(Location(str(tmp_path / "plate.zarr"))).images["id"].to_pylist() == expected[:2]


def test_regions_are_read_from_s3(tmp_path, s3_endpoint):
    write_pyramid(tmp_path / "a.tif", RGB)
    write_ome_zarr(tmp_path / "zarr/a.zarr", np.moveaxis(RGB, 2, 0))
    root = Location.parse(servers.upload_directory(s3_endpoint, tmp_path, "public/regions"), endpoint=s3_endpoint)
    assert list_source(root / "zarr").images["id"].to_pylist() == ["a.zarr"]
    for content in LargeFile(root / "a.tif"), LargeFile(root / "zarr/a.zarr", is_zarr=True):
        np.testing.assert_allclose(assemble_tiles(content, TILED), RGB / 255, atol=1e-6)
