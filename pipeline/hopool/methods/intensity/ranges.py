"""Value ranges: the pixel values (black, white) that are mapped to 0 and 1."""

from collections.abc import Sequence
from math import ceil

import numpy as np

from hopool.methods.intensity.repair import ValueStatistics
from hopool.methods.numerics.arrays import round_up

type ValueRange = tuple[float, float]

UNIT_RANGE, UINT8_RANGE, UINT16_RANGE = (0.0, 1.0), (0.0, 255.0), (0.0, 65535.0)
MIN_STANDARD_COVERAGE = 0.25  # A standard range is used if the data span this fraction of it.
OUTLIER_IMAGE_MARGIN = 16  # in widths of the typical image's range
MIN_RESOLVED_FRACTION = 1e-5  # An image that spans less of a range would lose its texture to float32 rounding.


def is_uint16(dtype: np.dtype) -> bool:
    """Return whether `dtype` is uint16 in either byte order."""
    return dtype.kind == "u" and dtype.itemsize == 2


def estimate_shared_range(images: Sequence[ValueStatistics]) -> ValueRange | None:
    """Return one range for a collection, given the statistics of those sampled images that are not 8-bit.

    It is [0, 1] or [0, 2^bits - 1] if the data fit it well, and otherwise the data's own range. It is None if there are
    no such images or they are full-range uint16, whose type defines the range.

    >>> estimate_shared_range([ValueStatistics(np.dtype("uint16"), 70, 3900, 100, 3500)])
    (0.0, 4095.0)
    """
    images = [image for image in images if image.minimum < image.maximum]
    if not images:
        return None
    minima = np.array([image.minimum for image in images])
    maxima = np.array([image.maximum for image in images])
    # A few images on a very different scale must not compress all the others.
    typical_low = np.quantile(minima, 0.1, method="lower")
    typical_high = np.quantile(maxima, 0.9, method="higher")
    margin = OUTLIER_IMAGE_MARGIN * (typical_high - typical_low)
    low = float(minima[minima >= typical_low - margin].min())
    high = float(maxima[maxima <= typical_high + margin].max())

    standard_white = 1.0 if high <= 1 else 2.0 ** max(8, ceil(high).bit_length()) - 1
    if low < 0 or high - low < MIN_STANDARD_COVERAGE * standard_white:
        return low, high
    if (0, standard_white) == UINT16_RANGE and all(is_uint16(image.dtype) for image in images):
        return None
    return 0.0, standard_white


def infer_image_range(image: ValueStatistics) -> ValueRange:
    """Return the range of an image on its own: its type's, [0, 1] or [0, 255] if it fits, or else its extremes."""
    if is_uint16(image.dtype):
        return UINT16_RANGE
    low, high = image.minimum, image.maximum
    # A few values slightly above 1 do not make the image 8-bit.
    is_unit_with_overshoot = image.bulk_minimum < image.bulk_maximum <= 1 < high <= 4 and image.dtype.kind == "f"
    if low >= 0 and (high == 0 or 1e-3 < high <= 1 or is_unit_with_overshoot):
        return UNIT_RANGE
    if low >= 0 and 1 < high <= 255:
        return UINT8_RANGE
    return low, high if high > low else low + max(1, abs(low))


def select_image_range(image: ValueStatistics | None, shared_range: Sequence[float] | None, clip: bool) -> ValueRange:
    """Return the range to apply to one image. `image` is None for an 8-bit image.

    With `clip`, `shared_range` is applied as given. Without it, `shared_range` is an estimate: it is extended to
    include the image's bulk, and is not applied to a float image that is evidently on another scale. With
    neither, the training images were 8-bit, and a uint16 image gets the lowest even bit depth that holds its bulk.
    """
    if shared_range is None:
        if image and is_uint16(image.dtype) and not clip:
            return 0.0, 2.0 ** round_up(max(8, ceil(image.bulk_maximum).bit_length()), 2) - 1
        return infer_image_range(image) if image else UINT8_RANGE
    black, white = shared_range
    if image is None:
        is_8_bit_window = clip and black >= 0 and 1 < white <= 255
        return (black, white) if is_8_bit_window else UINT8_RANGE
    if clip:
        return black, white
    if image.dtype.kind == "f":
        is_normalised = image.minimum >= 0 and image.maximum <= 1 and white >= 255
        is_unresolved = 0 < image.maximum - image.minimum < MIN_RESOLVED_FRACTION * (white - black)
        if is_normalised or is_unresolved:
            return infer_image_range(image)
    return min(black, image.bulk_minimum), max(white, image.bulk_maximum)
