import io
import tracemalloc
from functools import partial

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from hopool.data.sources.catalogue import is_image
from hopool.data.sources.decoding import UnreadableImageError, decode_image, decode_raw_pixels
from hopool.data.sources.inputs import load_image, load_input
from hopool.encoder.encoder import Encoder
from hopool.job.loading import load_job, override_job
from hopool.job.settings import ImageSettings
from samples import crop_texture, encode_image, load_photograph

GREY, COLOUR = crop_texture("grass", 0, 80)[:70], crop_texture("astronaut", 1, 80)[:70]


def encode_tiff(pixels, **options):
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, pixels, **options)
    return buffer.getvalue()


def decode(content, colour=True, **settings):
    return decode_image(content, ImageSettings(**settings), colour)


@pytest.mark.parametrize("pixels", [GREY, COLOUR], ids=["grey", "colour"])
@pytest.mark.parametrize("max_side", [0, 50])
def test_16_bit_copies_decode_like_the_8_bit_image(pixels, max_side):
    scaled = pixels.astype(np.uint16) * 257
    for content in (
        imagecodecs.png_encode(scaled),
        encode_tiff(scaled, byteorder="<"),
        encode_tiff(scaled, byteorder=">", compression="lzw"),
        encode_tiff(pixels),
    ):
        np.testing.assert_array_equal(
            decode(content, max_side=max_side), decode(encode_image(pixels), max_side=max_side)
        )


@pytest.mark.parametrize(
    "content",
    [
        encode_tiff(GREY.astype(np.uint16) * 16),
        encode_tiff(GREY.astype(np.float32) * 1e-7),
        encode_tiff(GREY.astype(np.float64) * 300 - 5e4),
        encode_tiff(GREY.astype(np.int16) - 100),
        encode_tiff(255 - GREY, photometric="miniswhite"),
        encode_tiff(np.stack([GREY] * 3), photometric="rgb", planarconfig="separate"),
        encode_tiff(np.dstack([GREY.astype(np.uint16) + 0x8000] * 3)),
        imagecodecs.png_encode(np.dstack([GREY.astype(np.uint16) + 0x8000] * 3)),
    ],
    ids=["12-bit", "tiny floats", "large floats", "signed", "white is zero", "planar", "low byte TIFF", "low byte PNG"],
)
def test_signature_is_independent_of_the_value_range(trained_run, content):
    assert trained_run.encode(content)[0] @ trained_run.encode(GREY)[0] > 0.999


@pytest.mark.parametrize(
    ("pixels", "outlier"),
    [
        (GREY / np.float32(255), np.nan),
        (GREY / np.float32(255), -9999),
        (GREY / np.float32(255), 40),
        (GREY / np.float32(255), 2),
        (GREY.astype(np.int16) * 10 - 500, -32768),
        (GREY.astype(np.uint16) * 4, 51_234),
    ],
    ids=["NaN", "sentinel", "hot", "slightly hot", "int16 minimum", "hot 10-bit"],
)
def test_one_outlier_changes_neither_the_other_pixels_nor_the_signature(trained_run, pixels, outlier):
    modified = pixels.copy()
    modified[30, 30] = outlier
    assert np.argwhere(decode(encode_tiff(modified)) != decode(encode_tiff(pixels))).tolist() == [[30, 30]]
    assert trained_run.encode(encode_tiff(modified))[0] @ trained_run.encode(pixels)[0] > 0.98


@pytest.mark.parametrize(("dtype", "no_data"), [("int16", "0"), ("uint16", "3000"), ("float32", "-1.1")])
def test_tagged_no_data_is_treated_like_a_masked_array(dtype, no_data):
    masked = np.ma.masked_array(GREY.astype(dtype) + 1000)
    masked[:20] = np.ma.masked
    content = encode_tiff(masked.filled(float(no_data)), extratags=[(42113, "s", 0, no_data)])
    actual = decode(content, value_range=(1000, 1255))
    np.testing.assert_allclose(actual[20:], GREY[20:] / 255, atol=1e-6)
    np.testing.assert_allclose(actual[:20], np.median(GREY[20:]) / 255, atol=0.005)
    np.testing.assert_array_equal(actual, load_image(masked, ImageSettings(value_range=(1000, 1255)), True).pixels)


@pytest.mark.parametrize("opaque_value", [4095, 65535])
def test_value_range_scales_colours_but_not_alpha(opaque_value):
    rgba = np.dstack([COLOUR.astype(np.uint16) * 16, np.full(GREY.shape, opaque_value, np.uint16)])
    actual = decode(imagecodecs.png_encode(rgba), value_range=(1600, 3200))
    np.testing.assert_allclose(actual, np.clip(COLOUR / 100 - 1, 0, 1), atol=1e-6)


def encode_ppm(pixels, bit_depth, is_plain=False):
    magic_number = (2 if is_plain else 5) + (pixels.ndim == 3)
    header = f"P{magic_number}\n# comment\n{pixels.shape[1]} {pixels.shape[0]}\n{2**bit_depth - 1}\n".encode()
    return header + (" ".join(map(str, pixels.flat)).encode() if is_plain else pixels.astype(">u2").tobytes())


DEEP_ENCODERS = {
    "JP2": lambda pixels, bits: imagecodecs.jpeg2k_encode(pixels, level=0, reversible=True, bitspersample=bits),
    "AVIF": lambda pixels, bits: imagecodecs.avif_encode(pixels, level=100, bitspersample=bits, speed=10),
    "PPM": encode_ppm,
    "plain PPM": partial(encode_ppm, is_plain=True),
    "PNG": lambda pixels, bits: imagecodecs.png_encode(pixels),
}


@pytest.mark.parametrize("shape", [(20, 24), (20, 24, 3)], ids=["grey", "colour"])
@pytest.mark.parametrize(
    ("kind", "bit_depth"),
    [("JP2", 12), ("JP2", 16), ("AVIF", 10), ("AVIF", 12), ("PPM", 10), ("PPM", 16), ("plain PPM", 16), ("PNG", 16)],
)
def test_no_low_bits_are_lost(rng, kind, bit_depth, shape):
    pixels = rng.integers(2**bit_depth, size=shape, dtype=np.uint16)
    actual = decode(DEEP_ENCODERS[kind](pixels, bit_depth), min_side=0)
    np.testing.assert_array_equal(np.rint(actual * (2**bit_depth - 1)), pixels)


def test_16_bit_cmyk_tiff_keeps_its_low_bits(rng):
    rgb = rng.integers(2**16, size=(20, 24, 3), dtype=np.uint16)
    content = encode_tiff(np.dstack([65535 - rgb, np.zeros((20, 24), np.uint16)]), photometric="separated")
    np.testing.assert_array_equal(decode_raw_pixels(content, ImageSettings())[0], rgb)


def test_image_page_selects_a_frame_of_a_16_bit_animation(rng):
    frames = rng.integers(2**16, size=(3, 20, 24, 3), dtype=np.uint16)
    actual, _ = decode_raw_pixels(imagecodecs.apng_encode(frames), ImageSettings(page=2))
    np.testing.assert_array_equal(actual, frames[2])


def encode_tiff_after_preview(pixels, preview_options, **options):
    buffer = io.BytesIO()
    with tifffile.TiffWriter(buffer) as writer:
        writer.write(COLOUR[::4, ::4], **preview_options)
        writer.write(pixels, **options)
    return buffer.getvalue()


@pytest.mark.parametrize("compression", [None, "jpeg"])
@pytest.mark.parametrize("preview_options", [{"subfiletype": 1}, {"subfiletype": 1, "subifds": 1}, {"subifds": 1}])
def test_a_preview_is_never_read_in_place_of_its_image(preview_options, compression):
    actual = decode(encode_tiff_after_preview(COLOUR, preview_options, compression=compression))
    assert actual.shape == COLOUR.shape
    assert np.abs(actual - COLOUR / 255).mean() < 0.02


def test_camera_raw_files_are_rejected():
    cfa_tags = [(33421, "H", 2, (2, 2)), (33422, "B", 4, (0, 1, 1, 2))]
    preview_options = {"subfiletype": 1, "subifds": 1}
    colour_filter_array = encode_tiff_after_preview(GREY, preview_options, photometric="cfa", extratags=cfa_tags)
    dng_preview = encode_tiff(COLOUR, subfiletype=1, extratags=[(50706, "B", 4, (1, 4, 0, 0))])
    for content in (colour_filter_array, dng_preview):
        with pytest.raises(UnreadableImageError, match="camera raw data"):
            decode(content, page=0)


@pytest.mark.parametrize(
    "options",
    [{"imagej": True, "truncate": True, "byteorder": ">"}, {"truncate": True}, {"volumetric": True}],
    ids=["ImageJ", "truncated", "volumetric"],
)
def test_a_stack_behind_one_ifd_requires_image_page(rng, options):
    frames = rng.integers(2**16, size=(5, 20, 4), dtype=np.uint16)
    content = encode_tiff(frames, photometric="minisblack", metadata={"axes": "ZYX"}, **options)
    with pytest.raises(UnreadableImageError, match=r"5 pages.*image\.page"):
        decode(content)
    np.testing.assert_array_equal(decode_raw_pixels(content, ImageSettings(page=3))[0], frames[3])


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP", "palette TIFF", "16-bit TIFF"])
@pytest.mark.parametrize("orientation", range(9))
def test_orientation_is_applied(kind, orientation):
    image = Image.fromarray(COLOUR).quantize() if "palette" in kind else Image.fromarray(COLOUR)
    image.getexif()[0x0112] = orientation
    if kind == "16-bit TIFF":
        content = encode_tiff(COLOUR.astype(np.uint16) * 257, extratags=[(0x0112, "H", 1, orientation)])
    else:
        content = encode_image(image, kind.split()[-1], exif=image.getexif(), lossless=True)
    np.testing.assert_allclose(
        decode(content), np.asarray(ImageOps.exif_transpose(image).convert("RGB")) / 255, atol=1e-6
    )


@pytest.mark.parametrize(
    ("mode", "kind", "options"),
    [
        ("CMYK", "JPEG", {"quality": 98}),
        ("CMYK", "TIFF", {}),
        ("P", "PNG", {}),
        ("P", "GIF", {}),
        ("RGBA", "PNG", {}),
        ("RGBA", "TIFF", {}),
        ("LA", "PNG", {}),
        ("L", "BMP", {}),
        ("RGB", "JPEG", {"progressive": True, "quality": 98}),
    ],
)
def test_all_colour_modes_decode_to_the_same_pixels(mode, kind, options):
    content = encode_image(Image.fromarray(GREY).convert(mode), kind, **options)
    np.testing.assert_allclose(decode(content, colour=False), GREY / 255, atol=0.03 if kind == "JPEG" else 1e-6)


def test_transparent_pixels_are_white():
    assert decode(encode_image(np.dstack([COLOUR, np.zeros_like(GREY)]))).min() == 1


def test_pages_and_bands_must_be_selected():
    stack = np.stack([GREY // (i + 1) for i in range(5)])
    pages, bands = (
        encode_tiff(stack, photometric="minisblack"),
        encode_tiff(np.dstack(stack), photometric="minisblack", planarconfig="contig"),
    )
    np.testing.assert_allclose(decode(pages, page=3), stack[3] / 255, atol=1e-6)
    np.testing.assert_allclose(decode(bands, bands=(4, 0, 2)), np.dstack(stack[[4, 0, 2]]) / 255, atol=1e-6)
    for content, settings, message in [
        (pages, {}, "5 pages.*image.page"),
        (pages, {"page": 5}, "pages are 0 to 4"),
        (bands, {"bands": (7,)}, "bands are 0 to 4"),
    ]:
        with pytest.raises(UnreadableImageError, match=message):
            decode(content, **settings)
    with pytest.raises(UnreadableImageError, match=r"5 bands.*expects grey or RGB.*image\.bands"):
        load_input(bands, load_job("fast", {"adapt": None}))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF"])
def test_a_truncated_file_is_rejected(kind):
    content = encode_image(COLOUR, kind)
    with pytest.raises(UnreadableImageError, match="the file is corrupt"):
        decode(content[: len(content) // 2])


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF"])
def test_max_pixels_is_checked_from_the_header(kind):
    with pytest.raises(UnreadableImageError, match=r"80 x 70 .* image\.max_pixels"):
        decode(encode_image(COLOUR, kind)[:1000], max_pixels=5000)


def test_a_large_jpeg_is_decoded_at_reduced_size():
    large = Image.fromarray(load_photograph("astronaut")).resize((3200, 2400))
    content = encode_image(large, "JPEG", quality=95)
    assert decode_raw_pixels(content, ImageSettings())[0].shape == (300, 400, 3)
    assert np.abs(decode(content) - decode(encode_image(large, "BMP"))).mean() < 0.01
    box = (800, 600, 2400, 1800)
    assert (
        np.abs(decode_image(content, ImageSettings(), True, box) - decode(encode_image(large.crop(box), "BMP"))).mean()
        < 0.01
    )


def test_nine_megapixels_at_full_size_use_bounded_memory(trained_run):
    job = override_job(trained_run.job, {"image.max_side": 0, "grid.steps": [4, 4]})
    content = encode_image(np.tile(load_photograph("grass"), (6, 6)), "JPEG")
    tracemalloc.start()
    signature = Encoder(job, trained_run.encoder.parameters)(decode_image(content, job.image, False))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 600e6
    assert trained_run.classes[trained_run.predictor.score_signatures(signature[None]).argmax()] == "grass"


def test_public_images_match_pillow_or_require_image_page(public_data):
    rejected = {}
    for path in filter(lambda path: is_image(path.name), sorted((public_data / "formats").rglob("*"))):
        try:
            actual = decode(path.read_bytes(), max_side=0, min_side=0)
        except UnreadableImageError as error:
            rejected[path.name] = str(error)
            actual = decode(path.read_bytes(), max_side=0, min_side=0, page=0)
        assert 0 <= actual.min() <= actual.max() <= 1, path
        with Image.open(path) as image:
            if not image.mode.startswith(("I", "F")):
                upright = ImageOps.exif_transpose(image)
                expected = upright.convert("RGBA" if upright.has_transparency_data else "RGB").convert("RGBA")
                expected = (
                    np.asarray(Image.alpha_composite(Image.new("RGBA", expected.size, "white"), expected))[..., :3]
                    / 255
                )
                assert np.abs(np.atleast_3d(actual) - expected).mean() < 0.01 or path.name.startswith("tb"), path
    assert set(rejected) == {"iss634.gif", "iss634.webp", "multipage.tiff"}
    assert all("image.page" in reason for reason in rejected.values())


def test_public_exif_orientations_decode_to_the_same_image(public_data):
    first, *others = (
        decode((public_data / f"formats/exif-orientation-examples/Landscape_{i}.jpg").read_bytes()) for i in range(9)
    )
    assert max(np.abs(other - first).mean() for other in others) < 0.02  # Each file displays a different digit.
