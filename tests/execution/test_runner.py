"""The command runner: locks, stored status, cancellation and the display."""

import logging
import pickle
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

import pytest

import hopool
from hopool.execution.cluster import ClusterOptions
from hopool.execution.runner import Command, run_command
from hopool.files import Location
from hopool.store.directories import OutputDirectory


@dataclass(frozen=True)
class CallCommand(Command):
    """Calls a function with the execution context."""

    name = "call"
    directory: Location
    function: Callable

    @property
    def output_directory(self):
        return OutputDirectory(self.directory, "run")

    def validate(self):
        return ()

    def execute(self, inputs, context):
        return self.function(context)


class SharedCommand(CallCommand):
    name = "shared"
    is_exclusive = False


@pytest.fixture(autouse=True)
def _shorten_heartbeat(monkeypatch):
    monkeypatch.setattr("hopool.store.locks.HEARTBEAT_SECONDS", 0.01)


def call_in_command(directory, function, command_class=CallCommand, quiet=True):
    return run_command(command_class(Location.parse(directory), function), ClusterOptions(workers=0), quiet)


def test_status_shows_the_running_command_and_then_its_result(tmp_path):
    result = call_in_command(tmp_path, lambda _: hopool.status(tmp_path)["state"])
    status = hopool.status(tmp_path)
    assert (result, status["state"], status["command"], status["result"]) == ("running", "done", "call", "running")


def test_exclusive_command_blocks_only_other_exclusive_commands(tmp_path):
    def start_others(_):
        with pytest.raises(hopool.RunError, match="another command is running"):
            call_in_command(tmp_path, str)
        return call_in_command(tmp_path, lambda _: hopool.status(tmp_path)["command"], SharedCommand)

    assert call_in_command(tmp_path, start_others) == "call"
    assert call_in_command(tmp_path, lambda _: call_in_command(tmp_path, lambda _: 7), SharedCommand) == 7
    with pytest.raises(hopool.RunError, match="another command is running"):
        call_in_command(tmp_path, lambda _: hopool.clean(tmp_path), SharedCommand)


def test_cancellation_stops_a_stage_and_a_shared_command_does_not_hide_it(tmp_path):
    def run_until_cancelled(context):
        assert hopool.cancel(tmp_path)
        context.complete_stage("sleep", [lambda: time.sleep(0.01)] * 2000, [1] * 2000, "tasks")

    with pytest.raises(hopool.RunError, match="cancelled"):
        call_in_command(tmp_path, run_until_cancelled)
    assert call_in_command(tmp_path, lambda _: hopool.status(tmp_path)["command"], SharedCommand) == "shared"
    assert hopool.status(tmp_path)["state"] == "cancelled"


def log_and_count(context):
    context.add_note("name\x1b[2J")
    context.complete_stage("count", [lambda: time.sleep(0.2)] * 3, [2] * 3, "images")


def test_quiet_command_only_logs(tmp_path, capsys, caplog):
    with caplog.at_level(logging.INFO, "hopool"):
        call_in_command(tmp_path, log_and_count)
    assert (capsys.readouterr().err, caplog.messages[0]) == ("", "name\x1b[2J")


@pytest.mark.parametrize("is_terminal", [False, True])
def test_display_shows_a_bar_only_on_a_terminal(tmp_path, capsys, monkeypatch, is_terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("hopool.execution.display.PLAIN_INTERVAL_SECONDS", 0.1)
    call_in_command(tmp_path, log_and_count, quiet=False)
    output = capsys.readouterr().err
    assert ("━" in output, "\x1b" in output, "\x1b[2J" in output) == (is_terminal, is_terminal, False)
    for expected in (r"name\x1b[2J", " of 6 images", "count: 6 images in "):
        assert expected in output


def test_every_command_is_picklable(trained_run, textures, tmp_path, monkeypatch):
    commands = []
    monkeypatch.setattr("hopool.execution.dispatch.run_command", lambda command, *_, **__: commands.append(command))
    hopool.run("fast", textures, trained_run.folder.path)
    hopool.sweep("fast", textures, trained_run.folder.path, {"pooling.top": [3]})
    hopool.predict(trained_run, textures, tmp_path / "scores.csv")
    hopool.encode(trained_run, textures, tmp_path / "store.zarr")
    hopool.evaluate(trained_run, textures)
    hopool.search(trained_run.folder.path, next(textures.glob("*/*")))
    hopool.inspect(textures)
    hopool.plan("fast", textures)
    hopool.clean(trained_run.folder.path)
    copies = pickle.loads(pickle.dumps(commands))
    assert len({command.name for command in copies if command.validate() is not None}) == 9
