import json
import re
import shlex
from pathlib import Path

import pytest
from typer.testing import CliRunner

from hopool.cli import app
from hopool.demo import fill_in_labels
from hopool.files import Location
from samples import TINY_JOB, format_set_options, invoke_cli, read_csv

ROOT = Path(__file__).parents[1]
PAGES = sorted(path.name for path in (ROOT / "docs").glob("*.md") if path.name != "index.md")


def read_code_blocks(path):
    """Return (language, code) for each fenced block of the Markdown file at `path`."""
    return re.findall(r"^```(\w+)\n(.*?)^```", path.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def test_tutorial_runs_as_written(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    outputs = {}
    for language, code in read_code_blocks(ROOT / "docs/tutorial.md"):
        if language == "toml":
            Path("job.toml").write_text(code, "utf-8")
        elif language == "python":
            exec(code, namespace)
            expected_lines = re.findall(r"^print\(.*\)  # (.*)$", code, re.MULTILINE)
            assert capsys.readouterr().out.splitlines() == expected_lines
        else:
            for line in code.splitlines():
                arguments = shlex.split(line)[1:]
                result = CliRunner().invoke(app, arguments, catch_exceptions=False)
                assert result.exit_code == 0, result.output
                outputs[arguments[0]] = result.stdout

    assert outputs["search"].split()[:2] == ["1.0000", "test/grass/000.png"]
    metrics = json.loads(Path("runs/first/metrics.json").read_text("utf-8"))
    assert (metrics["n_train"], metrics["n_test"]) == (65, 64)
    assert metrics["accuracy"] > 0.7
    for name in ("contact-sheet.html", "runs/first/report.html", "scores.csv", "similar.html", "runs/tuned/sweep.html"):
        assert Path(name).is_file()


@pytest.mark.parametrize("page", PAGES)
def test_readme_links_to_every_page(page):
    assert f"(docs/{page})" in (ROOT / "README.md").read_text("utf-8")


@pytest.mark.parametrize("page", ["architecture.md", "methods.md"])
def test_source_paths_in_docs_exist(page):
    paths = re.findall(r"`([\w/]+(?:\.py|/))`", (ROOT / "docs" / page).read_text("utf-8"))
    base_directories = [ROOT, ROOT / "pipeline/hopool", ROOT / "pipeline/hopool/methods"]
    assert paths
    assert [path for path in paths if not any((base / path).exists() for base in base_directories)] == []


@pytest.mark.usefixtures("skip_report")
def test_labelling_guide_runs_with_a_small_job(textures, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ((_, code),) = read_code_blocks(ROOT / "docs/labelling.md")
    code = re.sub(r"--count \d+", "--count 10", code).replace("photos/", str(textures))
    for line in code.replace("pretrained", shlex.join(format_set_options(TINY_JOB))).splitlines():
        arguments = shlex.split(line)[1:]
        output = invoke_cli(*arguments, "--workers", 0)
        if arguments[0] == "suggest":
            table = Path(arguments[arguments.index("--out") + 1])
            fill_in_labels(Location.parse(table), [row["id"] for row in read_csv(table)])
    assert "36 images: 0 new or changed" in output
    assert json.loads(Path("runs/a/metrics.json").read_text())["n_test"] == 10
    assert sum(row["prediction"] == row["id"].partition("/")[0] for row in read_csv(Path("scores.csv"))) > 30
