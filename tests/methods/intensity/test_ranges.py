import numpy as np
import pytest

from hopool.methods.intensity.ranges import estimate_shared_range, select_image_range
from hopool.methods.intensity.repair import ValueStatistics


def make_statistics(dtype, minimum, maximum):
    return ValueStatistics(np.dtype(dtype), minimum, maximum, minimum, maximum)


@pytest.mark.parametrize(
    ("dtype", "extremes", "expected"),
    [
        ("uint16", [], None),
        ("uint16", [(0, 65535), (500, 3000)], None),
        ("uint16", [(3, 1000)], (0, 1023)),
        (">u2", [(70, 3900), (0, 200)], (0, 4095)),
        ("uint16", [(0, 16_000)], (0, 16_383)),
        ("uint16", [(40_000, 40_300), (40_100, 40_500)], (40_000, 40_500)),
        ("int32", [(0, 65535)], (0, 65535)),
        ("int16", [(-1000, 400), (-900, 3000)], (-1000, 3000)),
        ("float32", [(0.1, 0.9)], (0, 1)),
        ("float32", [(0, 250), (0, 0.9)], (0, 255)),
        ("float32", [(0, 1e-7)], (0, 1e-7)),
        ("float32", [(0, 1)] * 11 + [(-5000, 8000)], (0, 1)),
        ("float32", [(0, 1), (-9999, -9999)], (0, 1)),
    ],
)
def test_estimate_shared_range(dtype, extremes, expected):
    assert estimate_shared_range([make_statistics(dtype, *pair) for pair in extremes]) == expected


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        (None, (0, 255)),
        (make_statistics("uint16", 10, 300), (0, 4095)),
        (make_statistics("float32", 10, 300), (0, 4095)),
        (make_statistics("float64", 0, 0.9), (0, 1)),
        (make_statistics("float64", -1e-7, 1e-7), (-1e-7, 1e-7)),
        (make_statistics("uint16", 0, 60_000), (0, 60_000)),
        (make_statistics("int16", -500, 1000), (-500, 4095)),
    ],
)
def test_an_estimated_range_adapts_to_other_types_and_larger_values(image, expected):
    assert select_image_range(image, (0, 4095), clip=False) == expected


@pytest.mark.parametrize(("maximum", "white"), [(0, 255), (255, 255), (1900, 4095), (4095, 4095), (20_000, 65535)])
def test_without_a_range_or_clipping_a_uint16_image_gets_its_bit_depth(maximum, white):
    image = make_statistics("uint16", 0, maximum)
    assert select_image_range(image, None, clip=False) == (0, white)
    assert select_image_range(image, None, clip=True) == (0, 65535)


def test_an_explicit_range_is_applied_as_given():
    assert select_image_range(make_statistics("int16", -1000, 3000), (-160, 240), clip=True) == (-160, 240)
    assert select_image_range(None, (50, 200), clip=True) == (50, 200)
    assert select_image_range(None, (0, 4095), clip=True) == (0, 255)
