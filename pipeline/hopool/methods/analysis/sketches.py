"""Fixed-size records by which near-duplicates are found. They depend on no label, split or vocabulary."""

__lazy_modules__ = ["scipy.fft", "scipy.ndimage"]

from functools import cache, lru_cache
from hashlib import blake2b

import numpy as np
from PIL import Image
from scipy.fft import dct
from scipy.ndimage import gaussian_filter1d

from hopool.methods.numerics.arrays import Array

THUMBNAIL_SIDE = 64  # One row of a bit plane is one uint64.
KEY_SIDE = 32  # A key has only low frequencies, so it is computed from fewer pixels.
MAX_FREQUENCY = 6  # in a key, in cycles per image
IMAGE_KEY_LENGTH = 128  # 56 Fourier magnitudes and 2 x 6 x 6 orientation coefficients
DESCRIPTOR_KEY_LENGTH = 64
TONE_PROJECTION_LENGTH = 31
MAX_COHERENCE = 0.7  # of the structure tensor, which is 1 on a straight edge
CONTRAST_FLOOR = 0.001  # of the thumbnail's range. Below it, smooth images would be linked by their curvature.

# value_hash: a hash of the decoded values, or 0 for an unreadable input.
# key: a vector whose nearest neighbours are the candidates.
# detail: two bit planes of a ternary image: where it is non-zero, and where it is positive.
# tones: the mean intensity, and a random projection of the thumbnail's deviation from it.
IMAGE_SKETCH = np.dtype(
    [
        ("value_hash", "<u8"),
        ("key", "i1", IMAGE_KEY_LENGTH),
        ("detail", "<u8", (2, THUMBNAIL_SIDE)),
        ("tones", "<f4", 1 + TONE_PROJECTION_LENGTH),
    ]
)
DESCRIPTOR_SKETCH = np.dtype([("value_hash", "<u8"), ("key", "<f4", DESCRIPTOR_KEY_LENGTH)])


def sketch_image(pixels: Array) -> Array:
    """Compute the sketch of an image, which is nearly invariant to its resolution, compression and exposure.

    Parameters
    ----------
    pixels : ndarray of shape (height, width) or (height, width, 3)
        Finite intensities on any scale.

    Returns
    -------
    ndarray of shape () and dtype `IMAGE_SKETCH`

    Examples
    --------
    >>> sketch_image(np.random.default_rng(0).random((100, 150))).nbytes
    1288
    """
    pixels = np.asarray(pixels, np.float32)
    if pixels.ndim == 3 and (pixels == pixels[..., :1]).all():
        pixels = pixels[..., 0]  # A grey image has the same value hash when it is saved as RGB.
    grey = pixels if pixels.ndim == 2 else pixels @ np.array([0.299, 0.587, 0.114], np.float32)
    thumbnail = np.asarray(Image.fromarray(grey).resize((THUMBNAIL_SIDE, THUMBNAIL_SIDE), Image.Resampling.BILINEAR))
    sketch = np.zeros((), IMAGE_SKETCH)
    sketch["value_hash"] = _hash_values(pixels)
    # The range of a constant image is the rounding error of the resize, which must not be amplified.
    low, high = thumbnail.min(), thumbnail.max()
    if high - low > 1e-5 * max(high, -low):
        thumbnail = (thumbnail - low) / (high - low)
        smoothed = _blur(thumbnail, 0.7, THUMBNAIL_SIDE // KEY_SIDE)
        sketch["key"] = _compute_key(smoothed)
        sketch["tones"] = _project_tones(low + (high - low) * smoothed.ravel())
        sketch["detail"] = pack_detail(_compute_detail(thumbnail))
    return sketch


def sketch_descriptors(descriptors: Array) -> Array:
    """Compute the sketch of stored descriptors: a random projection, which preserves distances in expectation.

    Parameters
    ----------
    descriptors : ndarray of shape (n_descriptors, n_features)

    Returns
    -------
    ndarray of shape () and dtype `DESCRIPTOR_SKETCH`

    Examples
    --------
    >>> sketch_descriptors(np.ones((1, 384)))["key"].shape
    (64,)
    """
    descriptors = np.asarray(descriptors, np.float32)
    sketch = np.zeros((), DESCRIPTOR_SKETCH)
    sketch["value_hash"] = _hash_values(descriptors)
    row_weights = _draw_projection(len(descriptors), 1)[:, 0]
    sketch["key"] = row_weights @ descriptors @ _draw_projection(descriptors.shape[1], DESCRIPTOR_KEY_LENGTH)
    return sketch


def pack_detail(detail: Array) -> Array:
    """Convert a (64, 64) array of -1, 0 and 1 to bit planes of shape (2, 64), in which bit x is column x."""
    return pack_bits(np.array([detail != 0, detail > 0]))


def pack_bits(bits: Array) -> Array:
    """Convert each row of 64 bits to a uint64."""
    return np.packbits(np.ascontiguousarray(bits), axis=-1, bitorder="little").view("<u8")[..., 0]


def unpack_bits(words: Array) -> Array:
    """Convert each uint64 to a row of 64 bits."""
    return np.unpackbits(np.ascontiguousarray(words)[..., None].view(np.uint8), axis=-1, bitorder="little")


@cache
def list_key_frequencies() -> tuple[Array, Array]:
    """Return the vertical and horizontal frequencies of a key's Fourier magnitudes, without opposite pairs."""
    vertical, horizontal = np.mgrid[-MAX_FREQUENCY : MAX_FREQUENCY + 1, : MAX_FREQUENCY + 1]
    is_included = (np.hypot(vertical, horizontal) <= MAX_FREQUENCY) & ((horizontal > 0) | (vertical > 0))
    return vertical[is_included], horizontal[is_included]


def _hash_values(values: Array) -> int:
    shape = np.array(values.shape[:2], np.int64)
    digest = blake2b(np.ascontiguousarray(values).data, digest_size=8, salt=shape.tobytes())
    return int.from_bytes(digest.digest()) or 1


@lru_cache(maxsize=8)
def _draw_projection(row_count: int, column_count: int) -> Array:
    # NumPy keeps RandomState's stream fixed between releases, and sketches are stored.
    return np.random.RandomState(column_count).normal(size=(row_count, column_count)).astype(np.float32)


def _project_tones(values: Array) -> Array:
    """Return a vector whose distances estimate the root mean square difference of `values`."""
    projection = (values - values.mean()) @ _draw_projection(len(values), TONE_PROJECTION_LENGTH)
    return np.append(values.mean(), projection / np.sqrt(len(values) * TONE_PROJECTION_LENGTH))


def _compute_key(smoothed: Array) -> Array:
    """Join two unit vectors with complementary tolerances: one to a shift, and the other to a change of scale."""
    band = smoothed - _blur(smoothed, 1.5)
    band /= np.sqrt(_blur(band**2, 1.5)) + CONTRAST_FLOOR
    parts = _describe_spectrum(band), _describe_orientations(band)
    key = np.concatenate([part / max(np.sqrt(part @ part), 1e-12) for part in parts])
    return np.rint(127 / np.sqrt(2) * key)


def _describe_spectrum(band: Array) -> Array:
    """Return the roots of the lowest Fourier magnitudes, less the trend with frequency that all images share."""
    vertical, horizontal = list_key_frequencies()
    basis = _get_fourier_basis()
    magnitudes = np.sqrt(np.abs((basis @ band @ basis.T)[MAX_FREQUENCY + vertical, MAX_FREQUENCY + horizontal]))
    return magnitudes - _get_trend_basis() @ (magnitudes @ _get_trend_basis())


def _describe_orientations(band: Array) -> Array:
    """Return the signed roots of the lowest DCT coefficients of the gradient field, with its angles doubled."""
    basis = _get_cosine_basis()
    coefficients = (basis @ np.array(_compute_structure_tensor(band)[:2]) @ basis.T).ravel()
    return np.sign(coefficients) * np.sqrt(np.abs(coefficients))


def _compute_detail(thumbnail: Array) -> Array:
    """Return the sign of the thumbnail's fine structure, or 0 where that is weak or a mere edge."""
    detail = _get_detail_filter() @ thumbnail @ _get_detail_filter().T
    power, cosine, sine, energy = _blur(np.array([detail**2, *_compute_structure_tensor(detail)]), sigma=2, step=2)
    # One orientation dominates on an edge, such as an outline or a circular field of view.
    is_edge = cosine**2 + sine**2 > (MAX_COHERENCE * energy) ** 2
    thresholds = np.where(is_edge, np.inf, 0.5 * (np.sqrt(power) + CONTRAST_FLOOR))
    return np.sign(detail) * (np.abs(detail) > thresholds.repeat(2, axis=0).repeat(2, axis=1))


def _compute_structure_tensor(values: Array) -> tuple[Array, Array, Array]:
    """Return the squared gradient times the cosine of its doubled angle, times the sine, and alone."""
    vertical, horizontal = np.zeros((2, *values.shape), np.float32)
    vertical[1:-1, 1:-1] = values[2:, 1:-1] - values[:-2, 1:-1]
    horizontal[1:-1, 1:-1] = values[1:-1, 2:] - values[1:-1, :-2]
    return horizontal**2 - vertical**2, 2 * horizontal * vertical, horizontal**2 + vertical**2


def _blur(values: Array, sigma: float, step: int = 1) -> Array:
    """Apply a Gaussian filter to the last two axes, and reduce each by the factor `step`."""
    matrix = _get_blur_matrix(values.shape[-1], sigma, step)
    return matrix @ values @ matrix.T


# At this size a matrix product along each axis is faster than a convolution or a fast transform.


@cache
def _get_blur_matrix(side: int, sigma: float, step: int = 1) -> Array:
    matrix = gaussian_filter1d(np.eye(side, dtype=np.float32), sigma, axis=0, mode="nearest")
    return matrix.reshape(-1, step, side).mean(axis=1)


@cache
def _get_detail_filter() -> Array:
    """A high-pass along each axis removes the horizons, borders and machining marks that unrelated images share."""
    smoothing = _get_blur_matrix(THUMBNAIL_SIDE, 0.6)
    return smoothing - _get_blur_matrix(THUMBNAIL_SIDE, 3) @ smoothing


@cache
def _get_fourier_basis() -> Array:
    """Return a row for each frequency from -MAX_FREQUENCY. A window attenuates the borders, which a crop changes."""
    angles = np.pi * (np.arange(KEY_SIDE) + 0.5) / KEY_SIDE
    return np.sin(angles) * np.exp(2j * np.outer(np.arange(-MAX_FREQUENCY, MAX_FREQUENCY + 1), angles))


@cache
def _get_cosine_basis() -> Array:
    angles = np.pi * (np.arange(KEY_SIDE) + 0.5) / KEY_SIDE
    return np.sqrt(np.sin(angles)) * dct(np.eye(KEY_SIDE), axis=0, norm="ortho")[:MAX_FREQUENCY]


@cache
def _get_trend_basis() -> Array:
    """Return an orthonormal basis of the quadratics in the radius of a key's frequencies."""
    return np.linalg.qr(np.vander(np.hypot(*list_key_frequencies()), 3)).Q
