"""Device workers, with the CPU standing in for a GPU."""

import stat
from pathlib import Path

import numpy as np
import psutil
import pyarrow.parquet
import pytest
from PIL import Image

import hopool
from hopool.encoder import network
from hopool.encoder.network.batches import RawImage
from hopool.encoder.network.client import SOCKET_VARIABLE, NetworkClient
from hopool.encoder.network.requests import ProductRequest, list_signature_requests
from hopool.execution import devices
from samples import load_photograph

transformers = pytest.importorskip("transformers", reason="needs the pretrained extra")
benchmark = pytest.importorskip("network", reason="needs the pretrained extra")


@pytest.fixture(scope="module")
def model(textures, tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    sizes = {"hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    transformers.ViTModel(transformers.ViTConfig(image_size=64, **sizes)).save_pretrained(directory / "network")
    transformers.ViTImageProcessor().save_pretrained(directory / "network")
    settings = {"name": str(directory / "network"), "sides": 64, "precision": "float32"}
    hopool.run(
        "pretrained", textures, directory / "run", {"network": settings, "limits.shard_rows": 8}, workers=0, quiet=True
    )
    return hopool.load(directory / "run")


@pytest.fixture(autouse=True)
def clear_network_cache(monkeypatch):
    monkeypatch.setattr(network, "_cached_networks", {})


def write_varied_images(directory):
    """Cover every branch of the choice between raw and preprocessed pixels."""
    directory.mkdir()
    image = Image.fromarray(load_photograph("astronaut"))
    exif = Image.Exif()
    exif[0x0112] = 6
    image.resize((500, 333)).save(directory / "shrunk.jpg")
    image.resize((301, 450)).save(directory / "rotated.jpg", exif=exif)
    image.resize((31, 20)).convert("L").save(directory / "enlarged.png")
    image.resize((900, 90)).save(directory / "large.png")
    image.resize((80, 80)).convert("LA").save(directory / "alpha.png")
    Image.fromarray(np.asarray(image.convert("L"))[:90, :70] * np.uint16(257)).save(directory / "deep.png")
    Image.new("RGB", (450, 70), (10, 90, 200)).save(directory / "blank.png")
    (directory / "corrupt.jpg").write_bytes(b"not an image")
    return directory


def test_device_worker_gives_the_scores_of_this_process(model, tmp_path, monkeypatch):
    source = write_varied_images(tmp_path / "images")
    files = [file for file in sorted(source.iterdir()) if file.stem != "corrupt"]
    expected = model.decision_function(files)
    assert np.isnan(expected[:, 0]).tolist() == [file.stem == "blank" for file in files]

    request_types, is_raw, compute_outputs = set(), [], NetworkClient.compute_outputs

    def record_requests(client, images, requests):
        request_types.update(map(type, requests))
        is_raw.extend(isinstance(image, RawImage) for image in images)
        return compute_outputs(client, images, requests)

    monkeypatch.setattr(NetworkClient, "compute_outputs", record_requests)
    monkeypatch.setattr(devices, "detect_device_type", lambda: "cpu")
    network._cached_networks.clear()
    with devices.start_device_workers(model.job.network) as variables:
        monkeypatch.setenv(SOCKET_VARIABLE, variables[SOCKET_VARIABLE])
        assert stat.S_IMODE(Path(variables[SOCKET_VARIABLE]).parent.stat().st_mode) == 0o700
        hopool.predict(model, source, tmp_path / "scores.parquet", workers=0, quiet=True)
        assert request_types == {ProductRequest}
        assert is_raw == [file.stem not in ("alpha", "deep", "large") for file in files]
        np.testing.assert_allclose(model.decision_function(files), expected, atol=1e-4)
        with pytest.raises(hopool.RequestError, match="was trained with"):
            NetworkClient(model.job.network.model_copy(update={"weights": "other"}), variables[SOCKET_VARIABLE])

        (process,) = (child for child in psutil.Process().children() if "cpu" in child.cmdline())
        process.kill()
        with pytest.raises(hopool.RunError, match="worker process exited"):
            network.load_network(model.job.network).compute_outputs(
                [np.ones((9, 9))], list_signature_requests(model.job)
            )
    table = pyarrow.parquet.read_table(tmp_path / "scores.parquet", columns=model.classes)
    np.testing.assert_allclose(np.stack(table.columns, axis=1), expected, atol=1e-4)


def test_network_loads_in_this_process_if_pytorch_cannot_use_the_gpu(model, monkeypatch):
    monkeypatch.setattr(devices, "detect_device_type", lambda: "cuda")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with devices.start_device_workers(model.job.network) as variables:
        monkeypatch.setenv(SOCKET_VARIABLE, variables[SOCKET_VARIABLE])
        assert not isinstance(network.load_network(model.job.network), NetworkClient)


def test_nothing_starts_without_a_gpu_driver(monkeypatch):
    monkeypatch.setattr(devices, "DRIVER_FILES", ())
    with devices.start_device_workers(hopool.load_job("pretrained").network) as variables:
        assert variables == {}


def test_benchmark_times_every_command(model, capsys):
    sizes = ["--images", "20", "--training-images", "16", "--side", "64", "--workers", "0"]
    benchmark.main([*sizes, "--network", model.job.network.name])
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[-3:]]
    assert [row[0] for row in rows] == ["pillow", "torchvision", "hopool"]
    assert all(float(row[2].replace(",", "")) > 0 for row in rows)


@pytest.mark.parametrize("command", ["run", "predict", "encode"])
def test_local_cluster_starts_device_workers_for_the_network(model, textures, tmp_path, monkeypatch, command):
    def abort_start(settings):
        raise hopool.RequestError(f"device workers for {settings.name}")

    monkeypatch.setattr("hopool.execution.cluster.start_device_workers", abort_start)
    first_argument = model.job if command == "run" else model
    with pytest.raises(hopool.RequestError, match=f"device workers for {model.job.network.name}"):
        getattr(hopool, command)(first_argument, textures, tmp_path / "output.csv", workers=1, quiet=True)
