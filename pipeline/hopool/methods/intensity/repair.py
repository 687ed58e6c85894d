"""Replace no-data values and clip hot pixels, either of which would compress the contrast of a whole image.

The tests are conservative: they require a wide gap between a value and all others, which measured data rarely have.
An image with no such value is returned unchanged.
"""

__lazy_modules__ = ["scipy.ndimage"]

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy.ndimage import label

from hopool.methods.numerics.arrays import Array

SAMPLE_SIZE = 8192  # values from which quantiles are estimated
BULK_QUANTILES = (0.01, 0.99)
MAX_VALID_MAGNITUDE = 1e30  # Larger values are fill values, such as the limits of float32.
MAX_SENTINEL_COUNT = 4  # distinct values per image
COMMON_SENTINELS = (999, 9999, 99999, 32767, 32768, 65535)  # with either sign
# Minimum relative gaps of a negative and a positive sentinel. A positive value may be a saturated highlight.
COMMON_SENTINEL_GAPS, OTHER_SENTINEL_GAPS = (0.5, 2), (20, 1000)
MAX_HOT_CLUSTER_PIXELS = 4
HOT_PIXEL_MARGIN = 2  # A hot pixel lies outside the other pixels' range by this many times its width.


class ValueStatistics(NamedTuple):
    """The values of a repaired image. Its bulk is the interval between BULK_QUANTILES."""

    dtype: np.dtype
    minimum: float
    maximum: float
    bulk_minimum: float
    bulk_maximum: float


def repair_pixels(pixels: Array) -> tuple[Array, ValueStatistics]:
    """Return `pixels` (height, width, bands) with no-data set to the band's median and hot pixels clipped.

    No-data values are those that are masked (in a `numpy.ma` array), NaN, infinite or sentinels. The input is not
    modified.

    >>> pixels, statistics = repair_pixels(np.float32([[[0.25], [0.5], [0.75], [-9999]]]))
    >>> pixels.ravel().tolist(), statistics.minimum
    ([0.25, 0.5, 0.75, 0.5], 0.25)
    """
    data = np.ma.getdata(pixels)
    if data.dtype.kind == "f" and data.itemsize < 4:
        data = data.astype(np.float32)
    is_valid, statistics, sample = _find_valid_values(data, ~np.ma.getmaskarray(pixels))
    if not is_valid.all():
        data = _fill_with_medians(data, is_valid, sample)
    return (data, statistics) if _is_8_bit_copy(sample) else _clip_hot_pixels(data, statistics)


def _find_valid_values(data: Array, is_valid: Array) -> tuple[Array, ValueStatistics, Array]:
    """Clear `is_valid` at no-data values. Return it, with statistics and a sample of the valid values."""
    if data.dtype.kind == "f":
        is_valid &= (data > -MAX_VALID_MAGNITUDE) & (data < MAX_VALID_MAGNITUDE)
    values = data.ravel() if is_valid.all() else data[is_valid]
    if not len(values):
        values = np.zeros(1, data.dtype)
    for _ in range(MAX_SENTINEL_COUNT):
        sentinel = _find_sentinel(values)
        if sentinel is None:
            break
        is_valid &= data != sentinel
        values = values[values != sentinel]
    sample = _sample_values(values)
    statistics = ValueStatistics(data.dtype, float(values.min()), float(values.max()), *_estimate_bulk(sample))
    return is_valid, statistics, sample


def _is_8_bit_copy(sample: Array) -> bool:
    """An 8-bit image times 257 must give the same pixels as the original, which is never repaired."""
    return sample.dtype.kind == "u" and sample.itemsize == 2 and not (sample % 257).any()


def _sample_values(values: Array) -> Array:
    return values if len(values) <= SAMPLE_SIZE else values[_draw_sample_indices(len(values))]


@lru_cache(8)
def _draw_sample_indices(value_count: int) -> Array:
    return np.sort(np.random.default_rng(0).integers(value_count, size=SAMPLE_SIZE))


def _estimate_bulk(sample: Array) -> tuple[float, float]:
    ordered = np.sort(sample.astype(np.float64))  # NumPy sorts 16-bit integers several times slower.
    low, high = (float(ordered[round(quantile * (len(ordered) - 1))]) for quantile in BULK_QUANTILES)
    return low, high


def _find_sentinel(values: Array) -> np.generic | None:
    """Return the minimum or maximum of `values` (n,) if it is a sentinel, however many pixels have it."""
    sample = _sample_values(values)
    if _is_8_bit_copy(sample):
        return None
    for extreme in (values.min(), values.max()):
        # Testing the sample first saves passes over an ordinary image. It is skipped if the extreme dominates it.
        others = sample[sample != extreme]
        if len(others) > len(sample) // 100 and not _is_sentinel(float(extreme), others):
            continue
        if _is_sentinel(float(extreme), values[values != extreme]):
            return extreme
    return None


def _is_sentinel(extreme: float, others: Array) -> bool:
    """Return whether the gap from `extreme` to `others` is large relative to their magnitude."""
    if not len(others):
        return False
    low, high = _estimate_bulk(_sample_values(others))
    if low == high:  # A binary image has a gap but no sentinel.
        return False
    negative_gap, positive_gap = COMMON_SENTINEL_GAPS if abs(extreme) in COMMON_SENTINELS else OTHER_SENTINEL_GAPS
    min_relative_gap = negative_gap if extreme < 0 else positive_gap
    gap = max(float(others.min()) - extreme, extreme - float(others.max()))
    return gap > min_relative_gap * max(abs(low), abs(high))


def _fill_with_medians(data: Array, is_valid: Array, sample: Array) -> Array:
    """Fill with the median, not with black, whose strong edges would raise the descriptors' contrast threshold."""
    filled = data.copy()
    for band, is_band_valid in zip(np.moveaxis(filled, 2, 0), np.moveaxis(is_valid, 2, 0), strict=True):
        values = band[is_band_valid] if is_band_valid.any() else sample
        band[~is_band_valid] = np.quantile(_sample_values(values), 0.5, method="lower")
    return filled


def _add_margin(low: float, high: float) -> tuple[float, float]:
    margin = HOT_PIXEL_MARGIN * (high - low)
    return low - margin, high + margin


def _exceeds_margin(statistics: ValueStatistics, low: float, high: float) -> bool:
    lower_limit, upper_limit = _add_margin(low, high)
    return low < high and (statistics.minimum < lower_limit or statistics.maximum > upper_limit)


def _clip_hot_pixels(data: Array, statistics: ValueStatistics) -> tuple[Array, ValueStatistics]:
    """Clip small clusters of outliers to the range of the other pixels. Larger bright or dark objects are kept."""
    bulk = statistics.bulk_minimum, statistics.bulk_maximum
    if not _exceeds_margin(statistics, *bulk):
        return data, statistics
    lower_limit, upper_limit = _add_margin(*bulk)
    is_outlier = ((data < lower_limit) | (data > upper_limit)).any(axis=2)
    cluster_indices = label(is_outlier, structure=np.ones((3, 3)))[0][is_outlier]
    is_hot = np.zeros_like(is_outlier)
    is_hot[is_outlier] = np.bincount(cluster_indices)[cluster_indices] <= MAX_HOT_CLUSTER_PIXELS
    is_ordinary = ~is_hot[..., None]
    low = data.min(where=is_ordinary, initial=data.dtype.type(statistics.bulk_maximum))
    high = data.max(where=is_ordinary, initial=data.dtype.type(statistics.bulk_minimum))
    if not _exceeds_margin(statistics, float(low), float(high)):
        return data, statistics
    return data.clip(low, high), statistics._replace(minimum=float(low), maximum=float(high))
