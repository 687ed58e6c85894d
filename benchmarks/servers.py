"""A local S3 server, a proxy that injects latency and errors, and Dask processes, for tests and benchmarks."""

__lazy_modules__ = ["aiohttp", "dask", "distributed", "s3fs", "yarl"]

import asyncio
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import dask
import psutil
import s3fs
from aiohttp import ClientSession, TCPConnector, web
from distributed import Client, LocalCluster, Security, Worker
from yarl import URL

LOOPBACK = "127.0.0.1"
ACCESS_KEY = "test"
SECRET_KEY = "test-secret"
TLS_PRELOAD = "hopool.execution.tls"
# With Dask's defaults, each idle process uses about 5% of a core.
QUIET_DASK_CONFIG = {
    "distributed.admin.tick.interval": "2s",
    "distributed.admin.system-monitor.interval": "10s",
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.worker.memory.monitor-interval": "1s",
    "distributed.worker.profile.enabled": False,
}


def use_dummy_credentials():
    """Replace all AWS settings, so that no client reads real credentials or queries a metadata service."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", AWS_ACCESS_KEY_ID=ACCESS_KEY, AWS_SECRET_ACCESS_KEY=SECRET_KEY)
    os.environ.update(AWS_CONFIG_FILE=os.devnull, AWS_SHARED_CREDENTIALS_FILE=os.devnull)
    os.environ.update(AWS_DEFAULT_REGION="us-east-1", AWS_ENDPOINT_URL=f"http://{LOOPBACK}:9")


def find_free_ports(count=1):
    """Return `count` free ports below the ephemeral range. Each port + 10,000, SeaweedFS's gRPC port, is free too."""
    ports = set()
    while len(ports) < count:
        port = 10_000 + int.from_bytes(os.urandom(2)) % 10_000
        with suppress(OSError), socket.create_server((LOOPBACK, port)), socket.create_server((LOOPBACK, port + 10_000)):
            ports.add(port)
    return list(ports)


def wait_until(condition, timeout=90):
    """Poll `condition()` and return its first truthy result. Raise TimeoutError after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"{condition} was still false after timeout={timeout} s")
        time.sleep(0.05)
    return result


def kill_process_tree(pid):
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        for process in [parent, *parent.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


@contextmanager
def start_process(command, log_path, **options):
    """Run `command` with its output appended to `log_path`, and kill its process tree on exit."""
    with (
        Path(log_path).open("ab") as log,
        subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, **options) as process,
    ):
        try:
            yield process
        finally:
            if process.poll() is None:
                kill_process_tree(process.pid)


def find_weed_executable():
    return os.environ.get("HOPOOL_WEED") or shutil.which("weed")


@contextmanager
def start_s3_server(directory, host=LOOPBACK, prefix=()):
    """Yield the endpoint of a SeaweedFS server with the buckets `private` and `public` (anonymous read access).

    `prefix` is prepended to the command line, for example to enter a network namespace.
    """
    directory.mkdir(parents=True, exist_ok=True)
    user = {
        "name": "test",
        "credentials": [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    anonymous = {"name": "anonymous", "actions": ["Read:public", "List:public"]}
    (directory / "s3.json").write_text(json.dumps({"identities": [user, anonymous]}))
    ports = dict(zip(("master", "volume", "filer", "s3"), find_free_ports(4), strict=True))
    options = {
        "dir": ".",
        "ip": host,
        "ip.bind": host,
        "master.telemetry": "false",
        "master.peers": "none",
        "master.volumeSizeLimitMB": 1024,
        "volume.max": 200,
        "filer.localSocket": "f.sock",
        "s3": "true",
        "s3.config": "s3.json",
        "s3.localSocket": "s.sock",
        "s3.port.iceberg": 0,
        **{f"{name}.port": port for name, port in ports.items()},
    }
    command = [*prefix, find_weed_executable(), "server", *(f"-{name}={value}" for name, value in options.items())]
    with start_process(command, directory / "log", cwd=directory):
        endpoint = f"http://{host}:{ports['s3']}"

        def is_ready():
            with suppress(Exception):
                filesystem = open_s3_filesystem(endpoint)
                for bucket in ("private", "public"):
                    filesystem.makedirs(bucket, exist_ok=True)
                    filesystem.pipe_file(f"{bucket}/ready", bytes(2000))
                return True

        wait_until(is_ready)
        yield endpoint


def open_s3_filesystem(endpoint):
    return s3fs.S3FileSystem(endpoint_url=endpoint, use_listings_cache=False)


def upload_directory(endpoint, directory, prefix):
    """Copy the files under `directory` to `prefix` ("bucket/path"), and return its URL."""
    filesystem = open_s3_filesystem(endpoint)
    for path in sorted(Path(directory).rglob("*")):
        if path.is_file():
            filesystem.pipe_file(f"{prefix}/{path.relative_to(directory).as_posix()}", path.read_bytes())
    return f"s3://{prefix}"


class S3Proxy:
    """Forwards each request to `upstream` after `delay` seconds, and appends (method, path) to `requests`.

    If `rule` is set, `rule(method, path)` runs first. It returns None to forward the request, or
    (HTTP status, S3 error code) to reject it.
    """

    def __init__(self, upstream, delay=0.0):
        self.upstream = upstream
        self.delay = delay
        self.rule = None
        self.requests = []
        self.loop = asyncio.new_event_loop()

    def __enter__(self):
        threading.Thread(target=self.loop.run_forever, daemon=True).start()
        asyncio.run_coroutine_threadsafe(self._start_server(), self.loop).result()
        return self

    def __exit__(self, *_):
        for coroutine in (self.session.close(), self.runner.cleanup()):
            asyncio.run_coroutine_threadsafe(coroutine, self.loop).result()
        self.loop.call_soon_threadsafe(self.loop.stop)

    async def _start_server(self):
        self.session = ClientSession(auto_decompress=False, connector=TCPConnector(limit=0))
        app = web.Application(client_max_size=2**30)
        app.router.add_route("*", "/{path:.*}", self._handle_request)
        self.runner = web.AppRunner(app, shutdown_timeout=0.1, access_log=None)
        await self.runner.setup()
        await web.TCPSite(self.runner, LOOPBACK, 0).start()
        self.endpoint = f"http://{LOOPBACK}:{self.runner.addresses[0][1]}"

    async def _handle_request(self, request):
        try:
            body = await request.read()
        except ConnectionError:
            return web.Response(status=400)
        await asyncio.sleep(self.delay)
        if self.rule and (error := await asyncio.to_thread(self.rule, request.method, request.path)):
            status, code = error
            return web.Response(status=status, text=f"<Error><Code>{code}</Code><Message>{code}</Message></Error>")
        self.requests.append((request.method, request.path))
        headers = {
            name: value
            for name, value in request.headers.items()
            if name.lower() not in ("expect", "transfer-encoding")
        }
        url = URL(self.upstream + request.raw_path, encoded=True)
        async with self.session.request(request.method, url, headers=headers, data=body or None) as response:
            headers = {name: value for name, value in response.headers.items() if name.lower() != "transfer-encoding"}
            return web.Response(status=response.status, headers=headers, body=await response.read() or None)


def write_certificates(directory):
    """Write one self-signed certificate for client, scheduler and workers. Return hopool's `tls_*` options."""
    security = Security.temporary()
    (directory / "cert.pem").write_text(security.tls_ca_file)
    (directory / "key.pem").write_text(security.tls_client_key)
    return {
        "tls_ca": str(directory / "cert.pem"),
        "tls_cert": str(directory / "cert.pem"),
        "tls_key": str(directory / "key.pem"),
    }


@contextmanager
def start_threaded_cluster(worker_count=1, **options):
    """Yield the client of a scheduler and single-threaded workers that all run in this process, on loopback."""
    options = {"dashboard_address": f"{LOOPBACK}:0", "scheduler_kwargs": {"dashboard": False}} | options
    with (
        dask.config.set(QUIET_DASK_CONFIG),
        LocalCluster(
            n_workers=worker_count, threads_per_worker=1, processes=False, protocol="tcp", host=LOOPBACK, **options
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


class DaskProcesses(ExitStack):
    """A scheduler and workers started with the `dask` command. They log to `directory`/log and are killed on exit.

    `client_options` and `cli_arguments` connect a hopool function or command to the scheduler.
    """

    def __init__(self, directory, tls=None, host=LOOPBACK, prefix=()):
        super().__init__()
        directory.mkdir(parents=True, exist_ok=True)
        self.directory = directory
        self.host = host
        self.prefix = prefix
        self.workers = []
        self.port, self.dashboard_port = find_free_ports(2)
        self.address = f"{'tls' if tls else 'tcp'}://{host}:{self.port}"
        self.client_options = {"scheduler": self.address, **(tls or {})}
        self.cli_arguments = [f"--{name.replace('_', '-')}={value}" for name, value in self.client_options.items()]
        self.tls_arguments = []
        if tls:
            self.tls_arguments = [
                "--tls-ca-file",
                tls["tls_ca"],
                "--tls-cert",
                tls["tls_cert"],
                "--tls-key",
                tls["tls_key"],
                "--preload",
                TLS_PRELOAD,
            ]

    def _start_dask(self, prefix, *arguments, **options):
        command = [*prefix, sys.executable, "-m", "dask", *arguments, *self.tls_arguments]
        variables = {
            f"DASK_{key.upper().replace('.', '__').replace('-', '_')}": str(value)
            for key, value in QUIET_DASK_CONFIG.items()
        }
        options["env"] = variables | options.get("env", dict(os.environ))
        return self.enter_context(start_process(command, self.directory / "log", cwd=self.directory, **options))

    def start_scheduler(self, dashboard=False):
        dashboard_arguments = (
            "--dashboard" if dashboard else "--no-dashboard",
            "--dashboard-address",
            f"{self.host}:{self.dashboard_port}",
        )
        self.scheduler = self._start_dask(self.prefix, "scheduler", "--host", self.address, *dashboard_arguments)
        return self

    def add_worker(self, *arguments, host=LOOPBACK, prefix=(), **options):
        defaults = "--host", host, "--no-dashboard", "--dashboard-address", f"{host}:0", "--nthreads", 1
        defaults += ("--preload-nanny", TLS_PRELOAD) if self.tls_arguments else ()
        self.workers.append(self._start_dask(prefix, "worker", self.address, *defaults, *arguments, **options))
        return self.workers[-1]

    def add_threaded_worker(self):
        """Start a worker in this process, which closes when the scheduler ends."""

        async def run_worker():
            async with Worker(self.address, nthreads=1, host=LOOPBACK, dashboard_address=f"{LOOPBACK}:0") as worker:
                has_joined.set()
                await worker.finished()

        has_joined = threading.Event()
        threading.Thread(target=lambda: asyncio.run(run_worker()), daemon=True).start()
        wait_until(has_joined.is_set)

    def kill_worker(self, index=0):
        """Send SIGKILL to worker `index`. Its nanny restarts it."""
        for child in psutil.Process(self.workers[index].pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if "spawn_main" in " ".join(child.cmdline()):
                    child.kill()
