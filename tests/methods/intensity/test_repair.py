import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter

from hopool.methods.intensity.repair import repair_pixels
from samples import crop_texture, load_photograph

UNIT_IMAGE = crop_texture("grass", 0, 128)[..., None] / 255
REGIONS = {"pixel": np.s_[30, 30], "column": np.s_[:, 7], "border": np.s_[:20], "most": np.s_[:, :110]}


@pytest.mark.parametrize("region", REGIONS)
@pytest.mark.parametrize(
    ("dtype", "white", "no_data"),
    [
        *(("float32", 1, value) for value in (-9999, -999, -100, 1e20, np.nan, np.inf, -np.inf)),
        ("float32", 1, np.finfo(np.float32).max),
        ("float64", 1e-7, np.finfo(np.float64).min),
        ("float32", 3000, -9999),
        ("float16", 1, -9999),
        ("int16", 10_000, -9999),
        ("int16", 3000, -32768),
        (">i2", 3000, 32767),
        ("int32", 3000, -(2**31)),
        ("uint16", 4095, 65535),
    ],
)
def test_no_data_is_replaced_and_other_pixels_are_unchanged(dtype, white, no_data, region):
    pixels = (UNIT_IMAGE * white).astype(dtype)
    is_valid = np.ones(pixels.shape, bool)
    is_valid[REGIONS[region]] = False
    pixels[~is_valid] = no_data
    pixels.flags.writeable = False
    repaired, statistics = repair_pixels(pixels)
    np.testing.assert_array_equal(repaired[is_valid], pixels[is_valid])
    assert (statistics.minimum, statistics.maximum) == (pixels[is_valid].min(), pixels[is_valid].max())
    np.testing.assert_allclose(repaired[~is_valid], np.median(pixels[is_valid]), atol=0.02 * white)


def test_several_kinds_of_outlier_in_one_image_are_repaired():
    pixels = UNIT_IMAGE.copy()
    pixels[:9], pixels[-9:], pixels[:, :9], pixels[:, -9:] = -9999, -32768, np.nan, 1e20
    pixels[40, 40], pixels[60, 60:62], pixels[80, 80] = 50, 700, -12
    repaired, _ = repair_pixels(pixels)
    assert UNIT_IMAGE.min() <= repaired.min() < repaired.max() <= UNIT_IMAGE.max()


def test_masked_values_are_replaced_by_the_median_of_their_band():
    pixels = np.ma.masked_equal(np.int16([[[1, 10], [2, 20], [3, 30], [0, 0]]]), 0)
    assert repair_pixels(pixels)[0][0, 3].tolist() == [2, 20]


def test_an_image_without_valid_pixels_is_blank():
    assert not repair_pixels(np.full((4, 4, 1), np.nan))[0].any()


@given(st.integers(1, 40), st.sampled_from([-1, 1]), st.floats(5, 1e6))
def test_hot_pixels_do_not_extend_the_range(count, sign, magnitude):
    rng = np.random.default_rng(count)
    pixels = UNIT_IMAGE.copy()
    pixels.flat[rng.choice(pixels.size, count)] = sign * magnitude * rng.uniform(1, 2, count)
    repaired, statistics = repair_pixels(pixels)
    assert UNIT_IMAGE.min() <= repaired.min() == statistics.minimum
    assert UNIT_IMAGE.max() >= repaired.max() == statistics.maximum


def make_ordinary_images():
    rng = np.random.default_rng(0)
    noise = rng.normal(100, 2, (128, 128))
    impulse = np.zeros((128, 128))
    impulse[64, 64] = 1
    highlights = (noise // 10).astype(np.uint16)
    highlights[3, 3] = highlights[20:30, 20:30] = 255
    return {
        "photograph": load_photograph("camera") / np.float32(255),
        "speckle": rng.exponential(size=(128, 128)),
        "full-range int16": (load_photograph("camera").astype(int) * 257 - 32768).astype(np.int16),
        "small bright spot": noise + 1e5 * gaussian_filter(impulse, 1.5),
        "thin bright line": np.where(np.eye(128), 4000, noise),
        "object on zeros": np.pad(1000 + noise, 40),
        "binary": np.where(noise > 100, 9999, 1),
        "impulse": impulse,
        "8 bits times 257": highlights * 257,
    }


ORDINARY_IMAGES = make_ordinary_images()


@pytest.mark.parametrize("name", ORDINARY_IMAGES)
def test_ordinary_images_are_unchanged(name):
    pixels = ORDINARY_IMAGES[name][..., None]
    np.testing.assert_array_equal(repair_pixels(pixels)[0], pixels)
