"""Docstring examples write relative paths, so they run in a temporary directory, which they share to resume runs."""

import pytest


@pytest.fixture(autouse=True)
def change_to_example_directory(tmp_path_factory: pytest.TempPathFactory, monkeypatch: pytest.MonkeyPatch) -> None:
    directory = tmp_path_factory.getbasetemp() / "examples"
    directory.mkdir(exist_ok=True)
    monkeypatch.chdir(directory)
