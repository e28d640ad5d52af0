"""All three commands end the same way."""

import logging
import os
import signal
import subprocess
import sys
import time

import pytest

import engines.__main__
import export.__main__
from engines import cli as engines_cli
from tests.support.exports import ROOT
from thor_trt import Error, cli, interrupts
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


@pytest.fixture
def usual_handlers():
    """pytest itself may run in the background, or under nohup."""
    usual = {signal.SIGINT: signal.default_int_handler, signal.SIGHUP: lambda *_: None}
    earlier = {number: signal.signal(number, handler) for number, handler in usual.items()}
    yield
    for number, handler in earlier.items():
        signal.signal(number, handler)


class Garbage:
    def __init__(self, number):
        self.number = number

    def __del__(self):
        signal.raise_signal(self.number)


@pytest.mark.usefixtures("usual_handlers")
@pytest.mark.parametrize("send", [signal.raise_signal, Garbage], ids=["plain", "in a finaliser"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
@pytest.mark.parametrize("work_seconds", [0, 5])
def test_a_signal_interrupts_and_only_ctrl_c_is_no_kill(send, number, work_seconds):
    before = signal.getsignal(number), sys.unraisablehook
    with pytest.raises(KeyboardInterrupt) as caught, interrupts.raised():
        send(number)
        time.sleep(work_seconds)
    assert interrupts.is_kill(caught.value) == (number != signal.SIGINT)
    assert (signal.getsignal(number), sys.unraisablehook) == before


@pytest.mark.usefixtures("usual_handlers")
@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(("under_nohup", "status"), [(False, 130), (True, 0)])
def test_a_lost_terminal(command, under_nohup, status, monkeypatch):
    main, words, owner, name = COMMANDS[command]
    monkeypatch.setattr(owner, name, lambda *_: signal.raise_signal(signal.SIGHUP) or 0)
    if under_nohup:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    assert main(words) == status


TALKER = """
import sys
from thor_trt.command_line import exit_status

def talk():
    print("in:", sys.stdin.read(), file=sys.stderr)
    print("\\u72d0 \\udce9")
    return 0

sys.exit(exit_status(talk))
"""
SAID = "\\u72d0 \\udce9\n"


@pytest.mark.parametrize(
    ("redirection", "status", "out", "err"),
    [
        ("", 0, SAID, "in: \n"),
        ("<&-", 0, SAID, "in: \n"),
        (">&-", 0, "", "in: \n"),
        ("2>&-", 0, SAID, ""),
        (">/dev/full", 2, "", "in: \nerror: [Errno 28] No space left on device\n"),
        ("2>/dev/full", 2, "", ""),
        (">&{unread}", 141, "", "in: \n"),
        (">&{unread} 2>&1", 141, "", ""),
    ],
)
def test_streams_that_are_closed_full_or_ascii(redirection, status, out, err):
    reader, unread = os.pipe()
    os.close(reader)
    script = f'"$0" -c "$1" </dev/null {redirection.format(unread=unread)}'
    done = subprocess.run(
        ["/bin/bash", "-c", script, sys.executable, TALKER],
        env={"PYTHONPATH": str(ROOT / "python"), "PYTHONIOENCODING": "ascii"},
        pass_fds=[unread],
        capture_output=True,
        text=True,
    )
    os.close(unread)
    assert (done.returncode, done.stdout, done.stderr) == (status, out, err)
