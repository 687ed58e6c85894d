"""Settings that the presets resolve from the training images."""

import numpy as np
import pytest
import tifffile
from sklearn.preprocessing import normalize

import hopool
from hopool.data.sources.inputs import load_input
from hopool.encoder.adaptation import MIRRORED, apply_summary, detect_colour, list_proxy_candidates
from hopool.models.inputs import load_pixels
from hopool.stages.adapt import resolve_adaptive_settings
from hopool.stages.training_set import open_memory_training_set
from samples import CLASSES, TINY_JOB, crop_texture, encode_image, run_tiny_job, save_image

SMALL_COLOUR = {"if_colour.colour.vocabulary": {"size": 8, "sample": 4000, "steps": 5}}
FORMAT_1_SUMMARY = {"side": 300, "has_colour": False, "layout": 0, "mirror": False}


def resolve_job(images, settings=None):
    """Return the resolved default job and the notes for the user."""
    with open_memory_training_set(images) as training:
        return resolve_adaptive_settings(hopool.load_job("default", settings), training), training.context.notes


def test_colour_parts_separate_classes_that_differ_only_in_tint(tmp_path):
    for name, tint in {"red": (1, 0.4, 0.4), "blue": (0.4, 0.4, 1)}.items():
        for index in range(10):
            pixels = crop_texture("grass", index + 10 * len(name))[..., None] * tint
            save_image(tmp_path / f"in/{name}/{index}.png", pixels.astype(np.uint8))
    result = run_tiny_job(tmp_path / "in", tmp_path / "run", SMALL_COLOUR)
    assert list(result.job.parts) == ["main", "colour", "palette"]
    assert result.metrics["accuracy"] == 1
    estimator = hopool.SignatureEncoder(TINY_JOB, SMALL_COLOUR).fit(sorted(tmp_path.glob("in/*/*")))
    assert list(estimator.encoder_.job.parts) == list(result.job.parts)


def test_grey_images_get_no_colour_part(trained_run, rng):
    assert list(trained_run.job.parts) == ["main"]
    grey = np.stack([crop_texture("grass", 0) / np.float32(255)] * 3, axis=2)
    assert not detect_colour(grey + rng.normal(0, 0.002, grey.shape).astype(np.float32))
    assert detect_colour(crop_texture("astronaut", 0) / np.float32(255))


def test_coordinates_are_enabled_if_only_position_separates_the_classes(tmp_path, monkeypatch):
    monkeypatch.setattr("hopool.encoder.adaptation.LAYOUTS", ({"coordinates": 0.0}, {"coordinates": 0.5}))
    labels = ["upper", "lower"] * 16
    paths = []
    for index, label in enumerate(labels):
        pixels = crop_texture("grass", index, 96) // 2
        pixels[{"upper": slice(16, 40), "lower": slice(56, 80)}[label], 32:64:4] = 255
        paths.append(save_image(tmp_path / f"in/{label}/{index}.png", pixels))
    settings = {"adapt.layout": True}
    assert hopool.SignatureEncoder(TINY_JOB, settings).fit(paths, labels).encoder_.job.descriptor.coordinates == 0.5
    assert run_tiny_job(tmp_path / "in", tmp_path / "run", settings).job.descriptor.coordinates == 0.5


@pytest.mark.parametrize(("side", "radii"), [(400, (8, 12, 16)), (190, (6, 8, 12)), (64, (4, 6, 8))])
def test_radii_scale_with_the_image_size(side, radii):
    assert apply_summary(hopool.load_job(), FORMAT_1_SUMMARY | {"side": side}).grid.radii[:3] == radii


@pytest.mark.parametrize(
    ("settings", "expected_disabled"),
    [
        ({"seed": 3}, set()),
        ({"grid": {"steps": 4, "radii": 8}}, {"scales"}),
        ({"image.value_range": [0, 4095]}, {"intensity"}),
        ({"coder.kind": "fisher"}, {"colour", "layout", "companions"}),
        ({"coder.kind": "llc", "adapt.colour": True}, {"layout", "companions"}),
    ],
)
def test_explicit_settings_disable_their_adaptation(settings, expected_disabled):
    for job in (hopool.load_job("default", settings), hopool.load_job(settings)):
        assert {name for name, is_enabled in job.adapt if not is_enabled} - {"mirror", "tiles"} == expected_disabled


def test_companions_use_the_selected_layout():
    job = apply_summary(hopool.load_job(), FORMAT_1_SUMMARY | {"has_colour": True, "layout": 2})
    assert list(job.parts) == ["main", "colour", "fisher", "palette", "tone"]
    assert job.late["fisher"].descriptor == job.descriptor.model_copy(update={"pca": 80})
    assert job.descriptor.centred


@pytest.mark.parametrize(("has_colour", "weights"), [(False, pytest.approx([0.6, 0.25, 0.15])), (True, None)])
def test_companions_have_fixed_weights_only_without_other_parts(has_colour, weights):
    assert apply_summary(hopool.load_job(), FORMAT_1_SUMMARY | {"has_colour": has_colour}).late_weights == weights


def test_a_mirrored_signature_is_the_sum_of_both_views():
    images = [crop_texture(name, 0) for name in CLASSES]
    mirrored = [image[:, ::-1] for image in images]
    single_view = hopool.SignatureEncoder(TINY_JOB, {"signatures.mirror": False}).fit(images)
    both_views = hopool.SignatureEncoder(TINY_JOB, {"signatures.mirror": True}).fit(images)
    expected = normalize(single_view.transform(images) + single_view.transform(mirrored))
    np.testing.assert_allclose(both_views.transform(images), expected, atol=1e-6)
    np.testing.assert_allclose(both_views.transform(mirrored), expected, atol=1e-6)
    assert single_view.encoder_.fingerprint != both_views.encoder_.fingerprint


@pytest.mark.parametrize("direction_matters", [True, False])
def test_mirroring_is_enabled_only_if_it_improves_the_proxy_model(tmp_path, direction_matters):
    """The class is either the direction of a sawtooth, or a scene together with its shifted mirror image."""
    for index in range(16):
        if direction_matters:
            pixels = np.arange(64) % 8 * 16 + crop_texture("grass", index) // 3
            label, is_mirrored = index % 2, index % 2 == 0
        else:
            pixels = crop_texture("astronaut", index % 8, 80)[index // 8 :, :, 0][:64, :64]
            label, is_mirrored = index % 8, index >= 8
        save_image(tmp_path / f"in/{label}/{index}.png", (pixels[:, ::-1] if is_mirrored else pixels).astype(np.uint8))
    settings = {"adapt.layout": True, "adapt.mirror": True, "split.test_fraction": 0}
    settings["split.group_near_duplicates"] = False  # Otherwise a scene and its mirror image share a fold.
    assert run_tiny_job(tmp_path / "in", tmp_path / "run", settings).job.signatures.mirror is not direction_matters


def test_mirroring_is_no_candidate_if_the_sample_omits_a_class():
    job = hopool.load_job("best")
    strata = np.array([0, 0, 1, 1, 2])
    assert MIRRORED in list_proxy_candidates(job, strata, np.array([0, 2, 4]))
    assert MIRRORED not in list_proxy_candidates(job, strata, np.array([0, 1, 2, 3]))


@pytest.mark.parametrize("gain", [np.uint8(1), np.uint16(257)])
def test_8_bit_and_full_range_16_bit_images_get_no_range(gain):
    job, notes = resolve_job([crop_texture(name, 0) * gain for name in CLASSES])
    assert (job.image.value_range, job.image.clip) == (None, gain.dtype == np.uint16)
    assert not notes


@pytest.mark.parametrize("bit_depth", [10, 12, 14])
def test_data_of_fewer_than_16_bits_is_scaled_like_its_8_bit_version(bit_depth):
    originals = [crop_texture(name, 0) for name in CLASSES]
    images = [original * np.uint16(2 ** (bit_depth - 8)) for original in originals]
    images[0][5, 5] = 65535
    job, _ = resolve_job(images)
    assert job.image.value_range == (0, 2**bit_depth - 1)
    for image in (encode_image(images[1]), encode_image(originals[1]), originals[1] / 255):
        np.testing.assert_allclose(load_input(image, job), originals[1] / 255, atol=0.005)


@pytest.mark.parametrize("dtype", ["int16", "float32"])
def test_signed_and_float_images_keep_their_relative_contrast(rng, dtype):
    images = [rng.normal(-300, deviation, (64, 64)).astype(dtype) for deviation in (20, 60)]
    images[0][:8] = -9999
    job, _ = resolve_job(images)
    low_contrast, high_contrast = (load_input(image, job)[8:] for image in images)
    assert high_contrast.std() / low_contrast.std() == pytest.approx(3, rel=0.1)
    assert high_contrast.std() > 0.1
    assert load_input(images[1] + 1000, job).std() > 0.03  # Values beyond the range are not all clipped to white.


def test_no_range_is_set_without_adapt_intensity_or_from_a_format_1_state():
    assert (
        resolve_job([crop_texture("grass", 0) * np.uint16(16)], {"adapt.intensity": False})[0].image.value_range is None
    )
    assert apply_summary(hopool.load_job(), FORMAT_1_SUMMARY).image == hopool.load_job().image


def test_an_encoder_of_8_bit_images_reads_a_12_bit_image_at_full_range():
    pixels = crop_texture("grass", 0)
    job = resolve_job([pixels])[0]
    np.testing.assert_allclose(load_pixels(pixels * np.uint16(16), job), load_pixels(pixels, job), atol=0.005)


def test_the_estimated_range_is_saved_with_the_model(tmp_path):
    for name in CLASSES:
        (tmp_path / "in" / name).mkdir(parents=True)
        for index in range(4):
            tifffile.imwrite(tmp_path / f"in/{name}/{index}.tif", crop_texture(name, index) * np.uint16(16))
    run_tiny_job(tmp_path / "in", tmp_path / "run")
    model = hopool.load(tmp_path / "run")
    assert (model.job.image.value_range, model.job.image.clip) == ((0, 4095), False)


@pytest.mark.parametrize("image_format", ["JPEG", "BMP"])
def test_large_shrink_factors_are_reported(image_format):
    images = [encode_image(crop_texture("grass", 0, 256), image_format)]
    (note,) = resolve_job(images, {"image.max_side": 64})[1]
    assert "factor of 4.0" in note
    assert "image.max_side = 64" in note
    assert not resolve_job(images, {"image.max_side": 128})[1]
