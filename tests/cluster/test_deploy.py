"""The files in deploy/."""

import os
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml

import hopool
from samples import TINY_JOB, assert_same_result, format_set_options
from servers import start_process, wait_until

DEPLOY = Path(__file__).parents[2] / "deploy"
# dask-jobqueue deletes the job script when sbatch returns, so it is read first. The first job never runs.
MOCK_COMMANDS = {
    "sbatch": 'job=$(cat "$1"); mkdir "$HOME/first_job" && job=true\n'
    'setsid bash -c "touch $HOME/jobs/\\$\\$; $job\nrm $HOME/jobs/\\$\\$" >/dev/null 2>&1 &\n'
    'echo "Submitted batch job $!"',
    "squeue": 'ls "$HOME/jobs"',
    "scancel": 'kill -9 "-$1"',
}
SLURM_CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={directory}/munge.socket
StateSaveLocation={directory}
SlurmdSpoolDir={directory}
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
MailProg=/bin/true
KillWait=1
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=8000
PartitionName=batch Nodes={host} Default=YES
"""


def build_slurm_command(source, output):
    pytest.importorskip("dask_jobqueue", reason="requires the hpc extra")
    if sys.platform != "linux":
        pytest.skip("requires Linux")
    options = ["--jobs=1", "--cores=1", "--interface=lo", "--poll-seconds=0.5", *format_set_options(TINY_JOB)]
    return [sys.executable, DEPLOY / "slurm.py", "--data", source, "--out", output, *options]


def test_slurm_script_resubmits_an_ended_job_with_mock_slurm(textures, trained_run, tmp_path):
    command = build_slurm_command(textures, tmp_path / "run")
    (tmp_path / "jobs").mkdir()
    for name, script in MOCK_COMMANDS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "HOME": str(tmp_path)}
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)
    assert (process.returncode, "has ended; submitting another" in process.stderr) == (0, True), process.stderr
    assert_same_result(hopool.load(tmp_path / "run"), trained_run)


@pytest.fixture
def slurm_prefix(tmp_path_factory):
    """The command prefix that enters the network namespace of a new one-node Slurm cluster."""
    programs = "munged", "slurmctld", "slurmd", "sbatch", "ip", "nsenter"
    if not all(map(shutil.which, programs)) or subprocess.run(["unshare", "--net", "true"]).returncode:
        pytest.skip(f"requires root and the programs {', '.join(programs)}")
    directory = tmp_path_factory.mktemp("slurm")
    host = socket.gethostname().partition(".")[0]
    (directory / "slurm.conf").write_text(SLURM_CONFIG.format(directory=directory, host=host))
    (directory / "munge.key").write_bytes(os.urandom(128))
    munge_files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
    munged = ["munged", "--foreground", "--force", *(f"--{k}={directory}/munge.{v}" for k, v in munge_files.items())]
    # Slurm's resolver accepts IPv4 only if an address other than 127.0.0.1 is configured.
    set_up = 'ip link set lo up && ip address add 127.0.0.2/8 dev lo && exec "$@"'
    with ExitStack() as stack:
        owner = stack.enter_context(
            start_process(["unshare", "--net", "sh", "-c", set_up, "sh", *munged], directory / "log")
        )
        wait_until((directory / "munge.socket").exists, 30)
        prefix = ["nsenter", f"--target={owner.pid}", "--net", "env", f"SLURM_CONF={directory}/slurm.conf"]
        for daemon in ("slurmctld", "slurmd"):
            stack.enter_context(start_process([*prefix, daemon, "-D"], directory / "log"))
        wait_until(lambda: b"idle" in subprocess.run([*prefix, "sinfo"], capture_output=True).stdout, 60)
        yield prefix
        subprocess.run([*prefix, "scancel", "--me", "--signal=KILL", "--full"], check=True)


def test_slurm_script_survives_a_killed_job_on_real_slurm(slurm_prefix, textures, trained_run, tmp_path):
    command = [*slurm_prefix, f"HOME={tmp_path}", *build_slurm_command(textures, tmp_path / "run")]
    with start_process(command, tmp_path / "log", cwd=tmp_path) as process:
        wait_until(lambda: process.poll() is not None or "sample descriptors" in (tmp_path / "log").read_text(), 200)
        subprocess.run([*slurm_prefix, "scancel", "--signal=KILL", "--full", "1"], check=True)
        process.wait(200)
    log = (tmp_path / "log").read_text()
    assert (process.returncode, "job 1 has ended" in log, "Traceback" in log) == (0, True, False), log
    assert_same_result(hopool.load(tmp_path / "run"), trained_run)
    wait_until(lambda: not subprocess.check_output([*slurm_prefix, "squeue", "--noheader"]), 60)


def test_container_files_name_this_release_and_publish_ports_only_on_loopback():
    services = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
    cluster = next(yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text()))["spec"]
    containers = [cluster[role]["spec"]["containers"][0] for role in ("scheduler", "worker")]
    images = {service["image"] for service in (*containers, services["scheduler"], services["worker"])}
    assert images == {f"hopool:{hopool.__version__}"}
    assert all(port.startswith("127.0.0.1:") for service in services.values() for port in service.get("ports", ()))
