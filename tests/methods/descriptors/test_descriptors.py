import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter
from skimage.feature import daisy

import hopool
from hopool.methods.descriptors.cell_statistics import compute_cell_statistics
from hopool.methods.descriptors.grid import Grid
from hopool.methods.descriptors.registry import DESCRIPTORS, GriddedImage, compute_descriptors, compute_dominant_angles
from samples import crop_texture, load_photograph


def compute_cell_weights(shape, y, x, cell_size):
    """Return a triangular window centred pixel (y, x). Weights outside the image are added to the edge pixels."""
    weights = np.zeros(shape)
    for dy in range(1 - cell_size, cell_size):
        for dx in range(1 - cell_size, cell_size):
            pixel = min(max(y + dy, 0), shape[0] - 1), min(max(x + dx, 0), shape[1] - 1)
            weights[pixel] += (cell_size - abs(dy)) * (cell_size - abs(dx)) / cell_size**4
    return weights


def compute_reference_sift(channels, top, left, radius, cells_per_side=4):
    cell_size = 2 * radius // cells_per_side
    first_centre = (2 * radius - cells_per_side * cell_size) // 2 + cell_size // 2
    offsets = [
        np.arange(1 - cell_size, cell_size) - cell_size * (i - (cells_per_side - 1) / 2) for i in range(cells_per_side)
    ]
    window = [np.exp(-0.5 * (offset / (2 * cell_size)) ** 2).mean() for offset in offsets]
    histogram = np.zeros((cells_per_side, cells_per_side, len(channels), 8))
    for channel_index, channel in enumerate(channels):
        dy, dx = np.gradient(channel.astype(float))
        magnitude, angle = np.hypot(dx, dy), np.arctan2(dy, dx) % (2 * np.pi) * 8 / (2 * np.pi)
        for i, j in np.ndindex(cells_per_side, cells_per_side):
            weights = compute_cell_weights(
                channel.shape, top + first_centre + i * cell_size, left + first_centre + j * cell_size, cell_size
            )
            for k in range(8):
                bin_weight = np.maximum(0, 1 - np.abs((angle - k + 4) % 8 - 4))
                histogram[i, j, channel_index, k] = window[i] * window[j] * (weights * magnitude * bin_weight).sum()
    clipped = np.minimum(histogram.ravel() / np.linalg.norm(histogram), 0.2)
    return clipped / np.linalg.norm(clipped)


def make_gridded_image(pixels, steps=(8,), radii=(12,)):
    return GriddedImage(pixels, Grid.from_shape(pixels.shape, steps, radii))


@given(st.integers(20, 45), st.integers(20, 45), st.integers(3, 15), st.sampled_from([2, 4, 6, 8, 10]))
def test_sift_matches_its_definition(height, width, step, radius):
    image = np.random.default_rng([height, width]).random((height, width))
    values = hopool.dense_sift(image, (step,), (radius,)).values
    tops, lefts = range(0, height - 2 * radius + 1, step), range(0, width - 2 * radius + 1, step)
    assert len(values) == len(tops) * len(lefts)
    np.testing.assert_allclose(values[0], compute_reference_sift([image], 0, 0, radius), atol=2e-5)
    np.testing.assert_allclose(values[-1], compute_reference_sift([image], tops[-1], lefts[-1], radius), atol=2e-5)


def test_sift_matches_vlfeat(vlfeat):
    image = load_photograph("camera")[:375, :500] / np.float32(255)
    steps, radii = (4, 6, 16), (10, 16, 56)
    actual = hopool.dense_sift(image, steps, radii)
    expected, centres, _ = vlfeat.compute_dense_sift(image, steps, radii)
    assert np.median((actual.values * expected).sum(axis=1)) > 0.9999
    np.testing.assert_array_equal(actual.xy, centres)


def test_smoothing_is_a_fraction_of_the_cell_size():
    image = crop_texture("grass", 0).astype(float)
    expected = hopool.dense_sift(gaussian_filter(image, 0.25 * 6, mode="nearest"), (8,), (12,)).values
    np.testing.assert_allclose(hopool.dense_sift(image, (8,), (12,), smoothing=0.25).values, expected, atol=1e-4)


@pytest.mark.parametrize("gain", [1e-25, 257.0, 1e25])
def test_sift_is_invariant_to_gain(gain):
    image = crop_texture("grass", 0)
    np.testing.assert_allclose(hopool.dense_sift(image * gain).values, hopool.dense_sift(image).values, atol=1e-5)


def test_constant_image_gives_zeros_and_small_image_gives_no_rows():
    assert not hopool.dense_sift(np.full((40, 40), 7.0)).values.any()
    assert hopool.dense_sift(np.ones((8, 8))).values.shape == (0, 128)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.ones((30, 30, 3)),), "2-D grey"),
        ((np.full((30, 30), np.nan),), "NaN"),
        ((np.ones((30, 30)), (4,), (12, 16)), "pairs"),
        ((np.ones((30, 30)), (4,), (7,)), "even"),
        ((np.ones((30, 30)), (0,), (8,)), "1 or more"),
    ],
)
def test_dense_sift_rejects_invalid_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        hopool.dense_sift(*arguments)


def test_root_and_floor_match_their_definitions():
    image = crop_texture("grass", 3) / np.float32(255)
    image[:, :32] *= 0.01
    unweighted = hopool.dense_sift(image, (8,), (12,))
    attenuation = np.minimum(1, unweighted.contrast / (0.5 * unweighted.contrast.mean()))
    assert attenuation.min() < 0.2
    expected = np.sqrt(unweighted.values / unweighted.values.sum(axis=1, keepdims=True)) * attenuation[:, None]
    np.testing.assert_allclose(
        compute_descriptors(make_gridded_image(image), "sift", 0, True, 0.5), expected, atol=1e-5
    )


def test_opponent_sift_matches_its_definition():
    pixels = crop_texture("astronaut", 1) / 255
    red, green, blue = pixels.transpose(2, 0, 1)
    expected = compute_reference_sift(
        [(red - green) / 2**0.5, (red + green - 2 * blue) / 6**0.5], 0, 8, 16, cells_per_side=3
    )
    np.testing.assert_allclose(
        compute_descriptors(make_gridded_image(pixels, radii=(16,)), "opponent", 0, False, 0)[1], expected, atol=2e-5
    )


@pytest.mark.parametrize("kind", ["colour", "tone"])
def test_cell_statistics_match_their_definition(kind):
    pixels = crop_texture("astronaut", 1) / 255
    grey = pixels @ [[0.299], [0.587], [0.114]]
    channels = pixels if kind == "colour" else grey / (grey + grey.mean())
    expected = []
    for i, j in np.ndindex(4, 4):
        weights = compute_cell_weights((64, 64), 3 + 6 * i, 8 + 3 + 6 * j, 6)[..., None]
        mean = (weights * channels).sum(axis=(0, 1))
        expected += [mean, np.sqrt((weights * (channels - mean) ** 2).sum(axis=(0, 1)))]
    expected = np.ravel(expected) / (16 * channels.shape[2]) ** 0.5
    np.testing.assert_allclose(
        compute_descriptors(make_gridded_image(pixels), kind, 0, True, 0)[1], expected, atol=2e-5
    )


@given(st.integers(1, 4), st.integers(0, 20), st.integers(1, 9), st.sampled_from([2, 4, 10]))
def test_cell_statistics_replicate_edges_at_any_channel_count(channel_count, extra_width, step, radius):
    shape = (2 * radius, 2 * radius + extra_width)
    channels = np.random.default_rng(0).random((channel_count, *shape), np.float32)
    grid = Grid.from_shape(shape, [step], [radius])
    actual = compute_cell_statistics(channels, grid).reshape(-1, 4, 4, 2, channel_count) * (16 * channel_count) ** 0.5
    cell_size = radius // 2
    for patch, i, j in [(0, 0, 0), (-1, 3, 3)]:
        y, x = cell_size // 2 + i * cell_size, grid.scales[0].lefts[patch] + cell_size // 2 + j * cell_size
        weights = compute_cell_weights(shape, y, x, cell_size)
        mean, mean_square = (weights * channels).sum(axis=(1, 2)), (weights * channels**2).sum(axis=(1, 2))
        np.testing.assert_allclose(actual[patch, i, j, 0], mean, atol=1e-6)
        np.testing.assert_allclose(actual[patch, i, j, 1] ** 2, mean_square - mean**2, atol=1e-6)


@given(st.floats(0.01, 1))
def test_tone_is_invariant_to_gain(gain):
    images = crop_texture("moon", 0) / 255 * np.reshape([1, gain], (2, 1, 1))
    np.testing.assert_allclose(
        *(compute_descriptors(make_gridded_image(image), "tone", 0, True, 0.25) for image in images), atol=1e-4
    )


@given(st.integers(41, 70), st.integers(41, 70), st.integers(1, 9), st.sampled_from([2, 6, 10, 20]), st.booleans())
def test_daisy_matches_scikit_image(height, width, step, radius, is_smoothed):
    image = crop_texture("grass", 0, side=100)[:height, :width] / np.float32(255)
    padded = np.pad(gaussian_filter(image, is_smoothed * 0.1 * radius, mode="nearest"), (0, 1), mode="edge")
    expected = daisy(padded, step=step, radius=radius, normalization="l2").reshape(-1, 200)
    actual = compute_descriptors(
        make_gridded_image(image, (step, 5), (radius, 8)), "daisy", 0.2 * is_smoothed, False, 0
    )
    np.testing.assert_allclose(actual[: len(expected)], expected, atol=1e-5)


@pytest.mark.parametrize("degrees", [0, 45, 112.5, 200, 315])
def test_dominant_angle_of_a_ramp_is_its_gradient_direction(degrees):
    y, x = np.mgrid[:40, :40]
    ramp = (x * np.cos(np.radians(degrees)) + y * np.sin(np.radians(degrees))) / 100
    actual = 360 * compute_dominant_angles(hopool.dense_sift(ramp, (8,), (12,)).values)
    assert np.abs((actual - degrees + 180) % 360 - 180).max() < 5
    direction = compute_descriptors(make_gridded_image(ramp), "angle", 0, True, 0)
    np.testing.assert_allclose(direction, np.c_[np.cos(np.radians(actual)), np.sin(np.radians(actual))], atol=1e-3)


@pytest.mark.parametrize("name", DESCRIPTORS)
def test_every_descriptor_has_one_row_per_patch(name):
    image = make_gridded_image(crop_texture("astronaut", 0)[:51] / 255, (5, 7), (8, 20))
    values = compute_descriptors(image, name, 0.1, True, 0.25)
    assert values.shape == (len(image.grid), DESCRIPTORS[name].length)
    assert 0.1 < np.linalg.norm(values, axis=1).max() < 1.001
