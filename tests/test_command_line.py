"""All three commands end the same way."""

import logging
import signal

import pytest

import engines.__main__
import export.__main__
from engines import cli as engines_cli
from thor_trt import Error, cli
from thor_trt.cli import inspect

# Each command's words, and the function that does its work.
COMMANDS = {
    "thor-trt": (cli.main, ["inspect", "x"], inspect, "run"),
    "export": (export.__main__.main, ["verify", "x"], export.__main__, "_verify"),
    "engines": (engines.__main__.main, ["build", "x"], engines_cli, "build_from_args"),
}


def throw(error):
    raise error


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    ("event", "status", "message"),
    [
        (lambda: throw(Error("a cause.")), 2, "error: a cause."),
        (lambda: open("/"), 2, "Is a directory: '/'"),  # noqa: SIM115, PTH123
        (lambda: __import__("absent_package"), 2, "`thor-trt doctor` says"),
        (lambda: signal.raise_signal(signal.SIGTERM), 130, "interrupted"),
    ],
    ids=["mistake", "file", "package", "kill"],
)
def test_an_ending(command, event, status, message, monkeypatch, capsys):
    def work(*_):
        logging.getLogger("thor_trt.part").info("a notice")
        event()

    main, words, owner, name = COMMANDS[command]
    monkeypatch.setattr(owner, name, work)
    on_kill = signal.getsignal(signal.SIGTERM)
    assert main(words) == status
    notice, last = capsys.readouterr().err.splitlines()
    assert notice == "a notice" and message in last
    assert signal.getsignal(signal.SIGTERM) is on_kill
