import io
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage, signal
from skimage import data

from hopool.methods.analysis import candidates
from hopool.methods.analysis.alignment import list_displacements, score_alignments
from hopool.methods.analysis.clusters import LINK, find_clusters, label_components
from hopool.methods.analysis.links import find_links
from hopool.methods.analysis.orientations import INVERSE_ORIENTATIONS, orient_details, orient_keys, orient_pixels
from hopool.methods.analysis.sketches import IMAGE_SKETCH, pack_detail, sketch_descriptors, sketch_image
from samples import cut_texture_tile, encode_image

Y, X = np.mgrid[:96, :96]
RADIUS = np.hypot(X - 48, Y - 48)


def compress_jpeg(image):
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=40)
    return Image.open(buffer)


def crop_square(image, left, top, side):
    return image.crop((left, top, left + side, top + side))


EDITS = {
    "jpeg": compress_jpeg,
    "resized": lambda image: image.resize((70, 90)),
    "underexposed": lambda image: np.rint(60 * (np.asarray(image) / 255) ** 1.3),
    "side_lit": lambda image: np.asarray(image) * np.linspace(0.3, 1, image.width),
    "shifted": lambda image: ndimage.shift(np.asarray(image), (7, -14), order=0, mode="reflect"),
    "cropped": lambda image: crop_square(image, 6, 9, 146),
    "rotated": lambda image: image.rotate(2, Image.Resampling.BILINEAR),
}
DISTINCT_IMAGES = {
    "noise": lambda generator: generator.normal(size=X.shape),
    "constant": lambda generator: np.full(X.shape, generator.random()),
    "ramp": lambda generator: np.rint(generator.normal() * X + generator.normal() * Y),
    "blob": lambda generator: generator.normal(0, 9) + np.exp(-(RADIUS**2) / generator.uniform(400, 1500)),
    "grating": lambda generator: np.sin(0.3 * (X + Y) + generator.uniform(0, 7)) + generator.normal(0, 0.1, X.shape),
    "checkerboard": lambda generator: generator.uniform(0, 1, 2)[(X // 12 + Y // 12) % 2],
    "cell": lambda generator: (RADIUS < 40) * generator.normal(10, 1, X.shape),
}


@cache
def load_photographs():
    loaders = (data.camera, data.coins, data.astronaut, data.chelsea, data.grass, data.moon)
    return [Image.fromarray(load()).convert("L").resize((160, 160)) for load in loaders]


def sketch_images(images):
    return np.array([sketch_image(np.asarray(image)) for image in images])


def list_pairs(links):
    return sorted(links[["first", "second"]].tolist())


def compute_reference_score(first, second):
    """The module docstring's equation, on (64, 64) ternary images."""
    padded = np.pad(second, 8)
    block_maps = [
        np.pad(signal.correlate2d(padded[y : y + 32, x : x + 32], first[y : y + 16, x : x + 16], "valid"), 8)
        for y in range(0, 64, 16)
        for x in range(0, 64, 16)
    ]
    surfaces = [
        sum(block[8 + dy :, 8 + dx :][:16, :16] for block, (dy, dx) in zip(block_maps, displacements, strict=True))
        for displacements in list_displacements()
    ]
    norm = np.linalg.norm(first) * np.linalg.norm(second)
    correlations = np.clip(max(surfaces, key=np.max) / norm, 0, 0.9)
    peak_y, peak_x = np.unravel_index(max(surfaces, key=np.max).argmax(), (16, 16))
    is_far = np.maximum(abs(Y[:16, :16] - peak_y), abs(X[:16, :16] - peak_x)) >= 2
    return (np.arctanh(correlations.max()) - np.arctanh(correlations[is_far].max())) * np.sqrt(norm / 64**2)


@settings(max_examples=4, deadline=None)
@given(st.integers(0, 1000), st.integers(-9, 9), st.integers(-9, 9), st.floats(0.85, 1.15))
def test_alignment_kernel_matches_its_equation(seed, shift_y, shift_x, scale):
    first = np.random.default_rng(seed).integers(-1, 2, (64, 64))
    second = ndimage.affine_transform(first, [scale, scale], (shift_y, shift_x), order=0)
    score = score_alignments(pack_detail(first)[None], pack_detail(second)[None])[0]
    assert score == pytest.approx(compute_reference_score(first, second))


@pytest.mark.parametrize("edit", EDITS)
def test_edited_copies_are_linked_to_their_originals_only(edit):
    photographs = load_photographs()
    links = find_links(sketch_images([*photographs, *map(EDITS[edit], photographs)]))
    assert list_pairs(links) == [(index, index + 6) for index in range(6)]


@pytest.mark.parametrize("orientation", range(8))
def test_reoriented_sketch_equals_the_sketch_of_the_reoriented_image(orientation):
    pixels = np.asarray(load_photographs()[0].resize((64, 64)))
    sketch, expected = sketch_images([pixels, orient_pixels(pixels, orientation)])
    np.testing.assert_allclose(orient_keys(sketch["key"][None], orientation)[0], expected["key"], atol=1)
    assert np.bitwise_count(orient_details(sketch["detail"], orientation) ^ expected["detail"]).sum() < 8
    restored = orient_pixels(orient_pixels(pixels, orientation), INVERSE_ORIENTATIONS[orientation])
    np.testing.assert_array_equal(restored, pixels)


def test_mirrored_and_turned_copies_are_linked():
    photographs = load_photographs()
    copies = [EDITS["cropped"](photographs[transpose % 6]).transpose(transpose) for transpose in Image.Transpose]
    labels = label_components(13, find_links(sketch_images([*photographs, *copies])))
    assert labels.tolist() == [*range(6), *(transpose % 6 for transpose in Image.Transpose)]


@pytest.mark.parametrize("max_thorough_count", [1000, 10])
def test_quantized_index_finds_the_copies_among_distractors(rng, monkeypatch, max_thorough_count):
    monkeypatch.setattr(candidates, "MAX_EXHAUSTIVE_COUNT", 100)
    monkeypatch.setattr(candidates, "LIST_LENGTH", 32)
    monkeypatch.setattr(candidates, "MAX_THOROUGH_COUNT", max_thorough_count)
    photographs = load_photographs()
    copies = [np.asarray(compress_jpeg(image))[:, ::step] for step in (1, -1) for image in photographs]
    labels = label_components(168, find_links(sketch_images([*photographs, *copies, *rng.random((150, 16, 16))])))
    assert labels.tolist() == [*range(6)] * 3 + [*range(6, 156)]


@pytest.mark.parametrize("edit", [compress_jpeg, lambda image: image.resize((72, 72))], ids=["jpeg", "resized"])
def test_resaved_stripes_and_periodic_patterns_are_linked(edit):
    patterns = [128 + 90 * np.sin(0.3 * X + phase) for phase in (0, 1)] + [40 + 150 * ((X // 12 + Y // 12) % 2)]
    images = [Image.fromarray(pixels.astype(np.uint8)) for pixels in patterns]
    assert list_pairs(find_links(sketch_images([*images, *map(edit, images)]))) == [(0, 3), (1, 4), (2, 5)]


def test_resaved_tiles_of_a_smooth_texture_are_linked():
    tiles = [Image.fromarray(cut_texture_tile("brick", index)) for index in range(64)]
    copies = [Image.open(io.BytesIO(encode_image(tile, "JPEG"))) for tile in tiles]
    assert list_pairs(find_links(sketch_images(tiles + copies))) == [(index, index + 64) for index in range(64)]


@pytest.mark.parametrize("kind", DISTINCT_IMAGES)
def test_look_alikes_are_not_linked(kind, rng):
    assert list_pairs(find_links(sketch_images(DISTINCT_IMAGES[kind](rng) for _ in range(20)))) == []


def test_identical_only_links_equal_pixels_and_no_unreadable_images():
    grey = np.asarray(load_photographs()[0])
    sketches = np.r_[sketch_images([grey, grey // 2, np.dstack([grey] * 3)]), np.zeros(2, IMAGE_SKETCH)]
    assert find_links(sketches, identical_only=True).tolist() == [(0, 2, np.inf)]
    assert list_pairs(find_links(sketches)) == [(0, 1), (0, 2)]


def test_two_bursts_longer_than_the_neighbour_count_are_joined(rng):
    views = [np.asarray(crop_square(load_photographs()[0], left, 0, 140)) for left in (0, 10)]
    sketches = sketch_images(view + rng.normal(0, 1, view.shape) for view in views for _ in range(12))
    assert not label_components(24, find_links(sketches)).any()


def test_reference_count_links_only_new_sketches_to_reference_sketches():
    first, second = load_photographs()[:2]
    images = [first, compress_jpeg(first), first.resize((99, 99)), second, compress_jpeg(second)]
    assert list_pairs(find_links(sketch_images(images), reference_count=2)) == [(0, 2), (1, 2)]


@pytest.mark.parametrize("max_count", [4096, 1000], ids=["exhaustive", "inverted_lists"])
def test_only_numerically_close_descriptors_are_linked(rng, monkeypatch, max_count):
    monkeypatch.setattr(candidates, "MAX_EXHAUSTIVE_COUNT", max_count)
    monkeypatch.setattr(candidates, "LIST_LENGTH", 32)
    rows = np.r_[rng.normal(1, 1, (900, 100)), np.eye(100)]
    rows = np.r_[rows, rows[:1], rows[1:2].astype(np.float16), rows[2:3] + rng.normal(0, 0.05, 100)]
    assert list_pairs(find_links(np.array([sketch_descriptors(row[None]) for row in rows]))) == [(0, 1000), (1, 1001)]


def build_chain(length, scores):
    return np.array([(index, index + 1, scores[index]) for index in range(length - 1)], LINK)


def test_chain_through_half_of_a_class_is_one_cluster(rng):
    clusters = find_clusters(build_chain(50, rng.uniform(0.2, 0.3, 50)), np.zeros(100, int))
    assert (np.bincount(clusters.labels).max(), clusters.cut_scores.max()) == (50, 0)


@given(st.integers(0, 1000))
def test_chain_through_a_class_is_cut_at_weak_links_only(seed):
    scores = np.random.default_rng(seed).uniform(0.2, 0.3, 100)
    scores[::10] = 0.8
    clusters = find_clusters(build_chain(100, scores), np.arange(1000) // 100)
    assert np.bincount(clusters.labels).max() <= 10
    assert (clusters.labels[0:100:10] == clusters.labels[1:100:10]).all()
    assert clusters.cut_scores[:100].all()
    assert not clusters.cut_scores[100:].any()


def test_identical_images_are_never_cut():
    assert not find_clusters(build_chain(30, np.full(30, np.inf)), np.zeros(30, int)).labels.any()
