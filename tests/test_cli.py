"""The command line: output, exit statuses and start-up."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest

from hopool import cli
from samples import invoke_cli, read_csv, read_stored_signatures, run_cli

COMMAND_NAMES = [command.callback.__name__ for command in cli.app.registered_commands]
PRINT_HEAVY_MODULES_AFTER_HELP = """
import sys
from hopool.cli import app

for command in [[], *([name] for name in sys.argv[1:])]:
    app([*command, "--help"], prog_name="hopool", standalone_mode=False)
print(sorted({"numpy", "dask", "pyarrow", "hopool.job.settings"} & set(sys.modules)))
"""


@pytest.fixture
def run_failing_command(monkeypatch, capsys):
    """A function that calls `cli.main` in this process, and returns (exit status, stderr)."""
    monkeypatch.setattr(cli.signal, "signal", lambda *_: None)
    monkeypatch.setattr(cli.gc, "freeze", lambda: None)
    monkeypatch.setenv("ARROW_DEFAULT_MEMORY_POOL", "system")

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["hopool", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        return exit_info.value.code, capsys.readouterr().err

    return run_command


def test_demo_trains_on_a_local_cluster_and_prints_its_accuracy(tmp_path):
    process = run_cli("demo", cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    assert "dashboard: http://127.0.0.1:" in process.stderr
    metrics = json.loads((tmp_path / "runs/demo/metrics.json").read_text())
    assert metrics["mean_class_accuracy"] > 0.8
    assert f"mean class accuracy {metrics['mean_class_accuracy']:.1%}" in process.stdout


def test_predict_accepts_a_single_file(trained_run_copy, textures, tmp_path):
    invoke_cli("predict", trained_run_copy, textures / "moon/moon03.png", "--out", tmp_path / "scores.csv")
    assert [(row["id"], row["prediction"]) for row in read_csv(tmp_path / "scores.csv")] == [("moon03.png", "moon")]


def test_encode_stores_the_signatures_of_the_model(trained_run, textures, tmp_path):
    store = tmp_path / "store.zarr"
    assert "12 new or changed" in invoke_cli("encode", trained_run.folder, textures / "moon", "--out", store)
    expected = trained_run.encode(textures / "moon/moon03.png")[0]
    np.testing.assert_array_equal(read_stored_signatures(store)["moon03.png"], expected)


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("run --data absent --out run", "no directory or file"),
        ("run nonesuch --data . --out run", "neither a job file nor a preset"),
        ("run --data . --out run --set coder.alfa=1", "did you mean coder.alpha"),
        ("run --data . --out run --workers 2 --scheduler tcp://127.0.0.1:9", "mutually exclusive"),
        ("submit --data . --out run", "give --scheduler"),
        ("predict absent . --out a.csv", "neither a hopool run nor a model"),
        ("status absent", "not a hopool run"),
    ],
)
def test_invalid_request_prints_one_line_and_exits_with_2(
    run_failing_command, tmp_path, monkeypatch, command_line, message
):
    monkeypatch.chdir(tmp_path)
    exit_status, stderr = run_failing_command(*command_line.split())
    assert (exit_status, stderr.count("\n")) == (2, 1)
    assert message in stderr
    assert list(tmp_path.iterdir()) == []


def test_help_of_every_command_imports_no_heavy_module():
    command = [sys.executable, "-c", PRINT_HEAVY_MODULES_AFTER_HELP, *COMMAND_NAMES]
    stdout = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert stdout.splitlines()[-1] == "[]"
    assert re.findall(r"^Usage: hopool (\w+)", stdout, re.MULTILINE) == COMMAND_NAMES
    command_list = stdout.split("Commands:")[1].split("Usage:")[0]
    assert re.findall(r"^  (\w+) +\w", command_list, re.MULTILINE) == COMMAND_NAMES


def test_kernels_compile_without_a_writable_cache_directory():
    code = "import numba.core.caching as c, hopool; c.CacheImpl._locator_classes = []; "
    code += "print(hopool.dense_sift([[0, 1] * 20] * 40).values.shape)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "(29, 128)\n"


def test_report_overwrites_only_an_earlier_report(run_failing_command, trained_run, tmp_path):
    output_file = tmp_path / "copy.html"
    for _ in range(2):
        assert "mean class accuracy 100.0%" in invoke_cli("report", trained_run.folder, "--out", output_file)
    assert output_file.read_bytes() == (trained_run.folder / "report.html").read_bytes()
    output_file.write_text("user content")
    assert run_failing_command("report", trained_run.folder, "--out", output_file)[0] == 2
    assert output_file.read_text() == "user content"
