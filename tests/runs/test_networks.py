"""Pretrained networks as descriptors."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hopool
from hopool.data.sources.inputs import load_input
from hopool.encoder import network
from hopool.encoder.encoder import Encoder
from hopool.encoder.features import extract_features
from hopool.encoder.network.batches import ImageBatch, RawImage
from hopool.encoder.network.requests import DescriptorRequest, get_pooling_request
from hopool.encoder.network.resizing import resize_batch
from samples import TINY_JOB, crop_texture, load_photograph

torch = pytest.importorskip("torch", reason="needs the pretrained extra")
timm = pytest.importorskip("timm", reason="needs the pretrained extra")
transformers = pytest.importorskip("transformers", reason="needs the pretrained extra")
huggingface_hub = pytest.importorskip("huggingface_hub", reason="needs the pretrained extra")
safetensors = pytest.importorskip("safetensors.numpy", reason="needs the pretrained extra")
FastCpuKernels = pytest.importorskip("hopool.encoder.network.cpu_kernels").FastCpuKernels

DINO, RESNET = "facebook/dinov2-small", "timm/resnet18.a1_in1k"
VOCABULARY = {"size": 8, "sample": 500, "steps": 4}
SIDE = 64
VIT_CONFIG = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
VIT_CONFIG |= {"image_size": SIDE, "patch_size": 16}
RGB_BYTES = np.ascontiguousarray(load_photograph("astronaut")[100 : 100 + SIDE, 200 : 200 + SIDE])
PIXELS = RGB_BYTES / np.float32(255)


@pytest.fixture(scope="module")
def hub_directories():
    try:
        patterns = ["*.json", "*.safetensors"]
        return {name: huggingface_hub.snapshot_download(name, allow_patterns=patterns) for name in (DINO, RESNET)}
    except OSError:
        pytest.skip("needs the model hub")


def save_network(directory, architecture="ViT", processor=None, **config):
    """Save a small network with random weights, and return it."""
    torch.manual_seed(0)
    config = getattr(transformers, f"{architecture}Config")(**VIT_CONFIG | config)
    model = getattr(transformers, f"{architecture}Model")(config).eval().requires_grad_(False)
    model.save_pretrained(directory)
    (processor or transformers.ViTImageProcessor(size=SIDE)).save_pretrained(directory)
    return model


def save_timm_network(directory, architecture, **arguments):
    torch.manual_seed(0)
    model = timm.create_model(architecture, **arguments).eval().requires_grad_(False)
    timm.models.save_for_hf(model, directory, model_args=arguments, safe_serialization=True)
    return model


@pytest.fixture(scope="module")
def vit_settings(tmp_path_factory):
    directory = tmp_path_factory.mktemp("vit")
    save_network(directory)
    return {"network.name": str(directory), "network.sides": SIDE, "network.precision": "float32"}


def load_job(name, settings=None):
    network_settings = {"network.name": str(name), "network.sides": SIDE, "network.precision": "float32"}
    return hopool.load_job("pretrained", network_settings | (settings or {}))


def compute_descriptors(job, kind="network", layers=(-1,), pixels=PIXELS):
    """Return (n, length) values and (n, 2) positions."""
    request = DescriptorRequest(kind, layers)
    rows = extract_features(job, [pixels[::-1], pixels], [request])[1].network_outputs[request]
    return rows[:, :-2], rows[:, -2:]


def normalise_pixels(mean, std):
    return torch.tensor((PIXELS - mean) / std).float().permute(2, 0, 1)[None]


def train_model(source, output_directory, settings, job="pretrained"):
    return hopool.run(job, source, output_directory, {"network.sides": 56} | settings, workers=0, quiet=True)


def test_tokens_match_dinov2(hub_directories):
    inputs = normalise_pixels((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    expected = transformers.AutoModel.from_pretrained(DINO)(inputs).last_hidden_state[0].detach().numpy()
    job = load_job(DINO, {"network.sides": [SIDE, 32]})
    job = hopool.load_job(job, {"network.weights": network.load_network(job.network).weights})
    assert len(job.network.weights) == 20  # the digest alone, as in earlier models
    tokens, positions = compute_descriptors(job)
    np.testing.assert_allclose(tokens[:16], expected[1:], atol=2e-3)
    np.testing.assert_allclose(compute_descriptors(job, "embedding")[0][0], expected[0], atol=2e-3)
    assert positions[[1, 16]].tolist() == [[1.5 / 4, 0.5 / 4], [1 / 4, 1 / 4]]
    assert compute_descriptors(job, layers=(-1, 9))[0].shape == (16 + 4, 768)
    bfloat16_tokens, _ = compute_descriptors(hopool.load_job(job, {"network.precision": "bfloat16"}))
    assert np.corrcoef(bfloat16_tokens.ravel(), tokens.ravel())[0, 1] > 0.995


def test_feature_maps_match_timm(hub_directories):
    inputs = normalise_pixels((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    expected = timm.create_model(f"hf-hub:{RESNET}", pretrained=True).eval().forward_features(inputs)[0].detach()
    np.testing.assert_allclose(compute_descriptors(load_job(RESNET))[0], expected.flatten(1).T, atol=1e-3)
    assert compute_descriptors(load_job(RESNET), layers=(-2, -1))[0].shape == (16, 256 + 512)


@pytest.mark.parametrize(
    ("architecture", "config", "first_patch_index"),
    [
        ("DeiT", {}, 2),
        ("Dinov2WithRegisters", {"num_register_tokens": 8}, 9),  # 25 tokens, which is a square
        ("Yolos", {"num_detection_tokens": 19, "image_size": [SIDE, SIDE]}, 1),  # They follow the patches.
    ],
)
def test_extra_tokens_are_not_patches(tmp_path, architecture, config, first_patch_index):
    expected = save_network(tmp_path, architecture, **config)(normalise_pixels(0.5, 0.5)).last_hidden_state[0]
    job = load_job(tmp_path)
    np.testing.assert_allclose(compute_descriptors(job)[0], expected[first_patch_index:][:16], atol=1e-4)
    np.testing.assert_allclose(compute_descriptors(job, "embedding")[0], expected[:1], atol=1e-4)


def test_register_token_is_not_a_class_token(tmp_path):
    model = save_timm_network(tmp_path, "vit_wee_patch16_reg1_gap_256", depth=1, img_size=SIDE)
    patches = model.forward_features(normalise_pixels(model.pretrained_cfg["mean"], model.pretrained_cfg["std"]))[0, 1:]
    np.testing.assert_allclose(compute_descriptors(load_job(tmp_path), "embedding")[0][0], patches.mean(0), atol=1e-4)


@pytest.mark.parametrize("channel_count", [16, 24], ids=["all axes equal", "channel axis longer"])
def test_channels_last_map_gives_one_token_per_cell(tmp_path, channel_count):
    arguments = {"depths": [1], "num_heads": [1], "embed_dim": channel_count, "img_size": SIDE, "window_size": 4}
    model = save_timm_network(tmp_path, "swin_tiny_patch4_window7_224", **arguments)
    expected = model.forward_features(normalise_pixels(model.pretrained_cfg["mean"], model.pretrained_cfg["std"]))
    np.testing.assert_allclose(compute_descriptors(load_job(tmp_path))[0], expected.flatten(0, 2), atol=1e-4)


def test_masked_autoencoder_gives_every_patch_in_order(tmp_path):
    model = save_network(tmp_path, "ViTMAE")
    model.config.mask_ratio = 0.0
    output = model(normalise_pixels(0.5, 0.5))
    expected = output.last_hidden_state[0, 1:][output.ids_restore[0]]
    np.testing.assert_allclose(compute_descriptors(load_job(tmp_path))[0], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("processor_name", "options"),
    [
        ("ViT", {"do_normalize": False}),
        ("ViT", {"do_rescale": False}),
        ("ViT", {"rescale_factor": 1 / 127.5}),
        ("MobileViT", {"do_center_crop": False}),  # BGR
        ("EfficientNet", {"rescale_offset": True, "rescale_factor": 1 / 127.5}),
    ],
)
def test_preprocessing_follows_the_image_processor(tmp_path, processor_name, options):
    processor = getattr(transformers, f"{processor_name}ImageProcessor")(do_resize=False, **options)
    model = save_network(tmp_path, processor=processor)
    expected = model(**processor(RGB_BYTES, return_tensors="pt")).last_hidden_state[0, 1:]
    np.testing.assert_allclose(compute_descriptors(load_job(tmp_path))[0], expected, atol=1e-4)


def test_output_without_a_patch_grid_is_refused(tmp_path):
    save_timm_network(tmp_path, "pit_ti_224", depth=[1, 1, 1], base_dims=[8, 8, 8], img_size=SIDE)
    with pytest.raises(hopool.RequestError, match=r"not a grid of patches: choose descriptor\.layers from \[0, 1\]"):
        compute_descriptors(load_job(tmp_path))


def test_patches_out_of_row_major_order_are_refused(tmp_path):
    config = transformers.HieraConfig(embed_dim=8, depths=[1] * 4, num_heads=[1] * 4, image_size=[SIDE, SIDE])
    transformers.HieraModel(config).save_pretrained(tmp_path)
    transformers.ViTImageProcessor().save_pretrained(tmp_path)
    with pytest.raises(hopool.RequestError, match="not a grid of patches"):
        compute_descriptors(load_job(tmp_path), layers=(0,))


def test_random_network_is_refused(vit_settings, monkeypatch):
    monkeypatch.setattr(torch.nn.LayerNorm, "forward", lambda _, values: values + torch.rand_like(values))
    with pytest.raises(hopool.RequestError, match="random"):
        compute_descriptors(load_job(vit_settings["network.name"]))


def test_earlier_model_on_a_misread_network_is_refused(textures, tmp_path):
    save_network(tmp_path / "network", processor=transformers.ViTImageProcessor(do_normalize=False))
    settings = {"network.name": str(tmp_path / "network"), "network.sides": SIDE}
    train_model(textures, tmp_path / "run", settings)
    file = Path(hopool.load(tmp_path / "run").location.path, "model.json")
    description = json.loads(file.read_text())
    description["job"]["network"]["weights"] = description["job"]["network"]["weights"].removesuffix("-r2")
    file.write_text(json.dumps(description))
    with pytest.raises(hopool.RequestError, match=r"misread.*train it again"):
        hopool.load(tmp_path / "run").predict(crop_texture("moon", 70))


@given(
    st.lists(st.tuples(st.integers(1, 150), st.integers(1, 150), st.booleans(), st.booleans()), min_size=1, max_size=4)
)
def test_batch_resize_matches_decoding_and_interpolation(image_formats):
    job, rng = hopool.load_job("pretrained", {"image.max_side": 90}), np.random.default_rng(0)
    images, expected = [], []
    for height, width, has_colour, is_raw in image_formats:
        raw_pixels = rng.integers(256, size=(height, width, 3) if has_colour else (height, width), dtype=np.uint8)
        pixels = load_input(raw_pixels, job)
        images.append(RawImage(raw_pixels, pixels.shape[:2]) if is_raw else pixels)
        planes = torch.tensor(np.atleast_3d(pixels)).permute(2, 0, 1)[None].expand(1, 3, -1, -1)
        expected.append(torch.nn.functional.interpolate(planes, 40, mode="bicubic", antialias=True).clamp(0, 1))
    (actual,) = resize_batch(ImageBatch.from_images(images), [40], torch.device("cpu"))
    np.testing.assert_allclose(actual.permute(0, 3, 1, 2), torch.cat(expected), atol=5e-5)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"network.sides": [SIDE, 96]},  # more tokens than values
        {"descriptor.layers": [-1, 1], "pooling.triangle": "bare"},
        {"pooling.spectral": "none", "pooling.operator": "gamma", "pooling.gamma": 0.7},
        {"pooling.spectral": "none", "pooling.order": 1},
    ],
)
def test_device_pooling_matches_numpy_pooling(vit_settings, settings):
    job = hopool.load_job("pretrained", vit_settings | settings)
    length = 24 * len(job.descriptor.layers)
    job = hopool.load_job(
        job, {"descriptor.lengths.network": length, "late.embedding.descriptor.lengths.embedding": 24}
    )
    requests = [get_pooling_request(recipe) for recipe in job.parts.values()]
    parts = extract_features(job, [PIXELS], requests)[0].network_outputs.values()
    actual = np.concatenate([part / np.linalg.norm(part) for part in parts]) / np.sqrt(len(parts))
    np.testing.assert_allclose(actual, Encoder(job, {}).compute_signature(*extract_features(job, [PIXELS])), atol=2e-5)


def test_constant_image_has_a_zero_signature(vit_settings):
    images = [PIXELS, np.full((500, 300, 3), (10, 90, 200), np.uint8), np.full((70, 70), 128, np.uint8)]
    signatures = hopool.SignatureEncoder("pretrained", vit_settings).fit([PIXELS, PIXELS[::-1]]).transform(images)
    assert signatures.any(axis=1).tolist() == [True, False, False]


@pytest.mark.parametrize("options", [{}, {"scale": 0.3}, {"is_causal": True}, {"attn_mask": torch.eye(5).bool()}])
def test_cpu_kernels_match_the_default_attention(options):
    arguments = torch.randn(3, 2, 4, 5, 6, generator=torch.Generator().manual_seed(0))
    expected = torch.nn.functional.scaled_dot_product_attention(*arguments, **options)
    with FastCpuKernels(transformers.ViTModel(transformers.ViTConfig(**VIT_CONFIG))) as kernels:
        kernels.prefers_products[4, 5, 6, 4, 5, 6] = True
        actual = torch.nn.functional.scaled_dot_product_attention(*arguments, **options)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_out_of_memory_halves_the_batch(vit_settings, monkeypatch, rng):
    backbone = network.load_network(hopool.load_job("pretrained", vit_settings).network)
    images, request = list(rng.random((11, 40, 50), np.float32)), DescriptorRequest("network", (-1,))
    expected, forward, batch_sizes = backbone.compute_outputs(images, [request]), backbone.model.forward, []

    def forward_with_limit(pixel_values, **options):
        batch_sizes.append(len(pixel_values))
        if len(pixel_values) > max_batch_size:
            raise torch.OutOfMemoryError
        return forward(pixel_values, **options)

    monkeypatch.setattr(backbone.model, "forward", forward_with_limit)
    monkeypatch.setattr(backbone, "batch_size", 16)
    max_batch_size = 3
    np.testing.assert_allclose(backbone.compute_outputs(images, [request])[request], expected[request], atol=1e-5)
    assert batch_sizes == [11, 5, 2, 2, 2, 2, 2, 1]
    max_batch_size = 0
    with pytest.raises(hopool.RunError, match="too little free memory for one image"):
        backbone.compute_outputs(images, [request])


@pytest.mark.parametrize(
    ("job", "settings"),
    [
        ("pretrained", {}),
        (TINY_JOB, {"network.name": RESNET, "descriptor": {"kind": "network", "layers": [-3, -2], "pca": 16}}),
        (
            TINY_JOB,
            {"descriptor": {"kind": "network", "fuse.sift": 0.3}, "coder.kind": "fisher", "vocabulary": VOCABULARY},
        ),
        (TINY_JOB, {"modalities.deep": {"descriptor.kind": "network", "vocabulary": VOCABULARY}}),
        (TINY_JOB, {"modalities.whole": {"descriptor": {"kind": "embedding", "pca": 4}, "coder.kind": "none"}}),
    ],
)
def test_saved_model_reproduces_run_scores(hub_directories, textures, tmp_path, job, settings):
    run = train_model(textures, tmp_path, settings | {"split.train_per_class": 9}, job)
    table, model = run.predictions(), hopool.load(tmp_path)
    assert run.metrics["accuracy"] > 0.8
    scores = model.decision_function([textures / name for name in table["id"].to_pylist()])
    assert np.array(model.classes)[scores.argmax(axis=1)].tolist() == table["prediction"].to_pylist()
    np.testing.assert_allclose(scores.T, [table[name] for name in model.classes], atol=0.03)


def test_model_refuses_other_weights(hub_directories, textures, tmp_path):
    directory = shutil.copytree(hub_directories[RESNET], tmp_path / "weights")
    first_run = train_model(textures, tmp_path / "run", {"network.name": directory})
    assert hopool.load(tmp_path / "run", {"network.name": RESNET}).predict(crop_texture("moon", 70)) == ["moon"]
    weights = safetensors.load_file(directory / "model.safetensors")
    safetensors.save_file(weights | {"conv1.weight": 2 * weights["conv1.weight"]}, directory / "model.safetensors")
    with pytest.raises(hopool.RequestError, match="was trained with"):
        hopool.load(tmp_path / "run").predict(crop_texture("moon", 70))
    assert train_model(textures, tmp_path / "run", {"network.name": directory}).store != first_run.store


@pytest.mark.parametrize(
    ("settings", "message"), [({"descriptor.layers": 40}, "layers are 0 to 2"), ({"network.name": "."}, "cannot load")]
)
def test_invalid_network_setting_is_named(vit_settings, textures, tmp_path, settings, message):
    with pytest.raises(hopool.RequestError, match=message):
        train_model(textures, tmp_path, vit_settings | settings)


def test_missing_extra_gives_the_install_command(textures, tmp_path, monkeypatch):
    monkeypatch.setattr(network, "find_spec", lambda name: None)
    with pytest.raises(hopool.RequestError, match=r"pip install 'hopool\[pretrained\]'"):
        train_model(textures, tmp_path / "run", {})
    assert not (tmp_path / "run").exists()


def test_importing_the_package_does_not_import_torch():
    code = "import sys; from hopool.encoder.network import load_network; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
