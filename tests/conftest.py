import os
import secrets
import shutil
from pathlib import Path

import numpy as np
import pytest
from distributed import Client, Security
from hypothesis import HealthCheck, settings

import servers
import vlfeat
from hopool.execution.tasks import prepare_process
from hopool.execution.tls import isolate_tls_errors
from samples import run_tiny_job, write_textures

servers.use_dummy_credentials()
# An in-process cluster limits BLAS to one thread for good, which changes rounding. So every test runs that way.
prepare_process()
settings.register_profile(
    "quick", max_examples=25, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
CRASHING_DECODER = """
import os
from PIL import Image

open_image = Image.open

def open_or_abort(file, *arguments, **options):
    if getattr(file, "getvalue", bytes)() == b"poison":
        os.abort()
    return open_image(file, *arguments, **options)

Image.open = open_or_abort
"""


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def public_data():
    directory = Path(__file__).parents[2] / "shared/data"
    if not directory.is_dir():
        pytest.skip("requires the public images in ../shared/data")
    return directory


@pytest.fixture(scope="session", name="vlfeat")
def require_vlfeat():
    if not vlfeat.find_library():
        pytest.skip("requires the VLFeat library; set HOPOOL_VLFEAT to its path")
    return vlfeat


@pytest.fixture(scope="session")
def textures(tmp_path_factory):
    """A directory of three classes with twelve images each. Tests that modify it use `textures_copy`."""
    return write_textures(tmp_path_factory.mktemp("textures"))


@pytest.fixture
def textures_copy(textures, tmp_path):
    return shutil.copytree(textures, tmp_path / "photos")


@pytest.fixture(scope="session")
def trained_run(textures, tmp_path_factory):
    """The completed run of `TINY_JOB` on `textures`. Tests that modify it use `trained_run_copy`."""
    return run_tiny_job(textures, tmp_path_factory.mktemp("trained"))


@pytest.fixture
def trained_run_copy(trained_run, tmp_path):
    """The path of a copy of `trained_run`'s directory."""
    return shutil.copytree(trained_run.folder.path, tmp_path / "run")


@pytest.fixture
def skip_report(monkeypatch):
    """Write an empty report.html, since drawing the report is over a third of a tiny run's time."""
    monkeypatch.setattr("hopool.stages.results.build_report_cards", lambda *_: {})
    monkeypatch.setattr("hopool.stages.results.render_run_report", lambda *_, **__: b"")


@pytest.fixture(scope="session")
def s3_endpoint(tmp_path_factory):
    if not servers.find_weed_executable():
        pytest.skip("requires SeaweedFS; set HOPOOL_WEED to the path of its executable")
    with servers.start_s3_server(tmp_path_factory.mktemp("s3")) as endpoint:
        yield endpoint


@pytest.fixture(scope="session")
def s3_textures(s3_endpoint, textures):
    return servers.upload_directory(s3_endpoint, textures, "public/textures")


@pytest.fixture
def s3_output():
    return f"s3://private/{secrets.token_hex(4)}"


@pytest.fixture
def s3_proxy(s3_endpoint):
    with servers.S3Proxy(s3_endpoint) as proxy:
        yield proxy


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """A TLS cluster of one two-threaded worker process with a nanny, and a connected `client`.

    The worker aborts when it decodes a file whose content is b"poison".
    """
    directory = tmp_path_factory.mktemp("dask")
    tls = servers.write_certificates(directory)
    (directory / "sitecustomize.py").write_text(CRASHING_DECODER)
    python_path = os.pathsep.join(filter(None, [str(directory), os.environ.get("PYTHONPATH")]))
    isolate_tls_errors()
    with servers.DaskProcesses(directory, tls).start_scheduler() as processes:
        processes.add_worker("--nthreads", 2, env=os.environ | {"PYTHONPATH": python_path})
        security = Security(tls_ca_file=tls["tls_ca"], tls_client_cert=tls["tls_cert"], tls_client_key=tls["tls_key"])
        with Client(processes.address, security=security, set_as_default=False, timeout=120) as processes.client:
            processes.client.wait_for_workers(1, 180)
            yield processes


@pytest.fixture(scope="module")
def threaded_client():
    """The client of a cluster of two workers in this process, which starts far sooner than `cluster`."""
    with servers.start_threaded_cluster(2) as client:
        yield client
