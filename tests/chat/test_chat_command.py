"""`thor-trt chat`, and the sample."""

import io
import os
import pty
import re
import runpy
import select
import signal
import subprocess
import sys
from unittest.mock import Mock

import pytest

import thor_trt
from tests.support import qwen_models
from tests.support.exports import ROOT
from thor_trt.cli import main

SHORT = ("--max-new-tokens", "8")


@pytest.fixture
def folder():
    return qwen_models.bundle("dense", *qwen_models.BF16)


@pytest.fixture(autouse=True)
def nothing_is_pasted(monkeypatch):
    monkeypatch.setattr("thor_trt.cli.chat._is_pasting", lambda: False)


def chat(folder, *words):
    return main(["chat", str(folder), "--backend", "reference", *words])


def test_one_prompt(folder, capsys):
    assert (
        chat(folder, "--system", "Hm", "--prompt", "Grüß dich", "--seed", "3", "--top-k", "9") == 0
    )
    printed = capsys.readouterr()
    messages = [{"role": "system", "content": "Hm"}, {"role": "user", "content": "Grüß dich"}]
    answer = thor_trt.LanguageModel(folder, "reference").chat(messages, seed=3, top_k=9)
    assert printed.out == "".join(answer) + "\n"
    assert re.search(rf"Answer: {len(answer.tokens)} tokens at [\d.]+ tokens a second", printed.err)


def test_each_line_is_a_turn(folder, capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hello\n\nMore\n/new\nAfresh\n"))
    assert chat(folder, *SHORT, "--temperature", "0") == 0
    summaries = capsys.readouterr().err.splitlines()
    assert ["reused" in line for line in summaries] == [False, True, False]
    assert "raise --max-new-tokens" in summaries[0]


def test_a_full_context_keeps_the_answer_and_says_why_it_ended(folder, capsys):
    assert chat(folder, "--prompt", "Hello", "--max-context", "26", "--temperature", "0") == 0
    assert re.search("Answer: 3 tokens.*context of 26 tokens is full", capsys.readouterr().err)


def piped(data):
    return io.TextIOWrapper(io.BytesIO(data), "utf-8", newline="\n")


def test_a_file_from_windows_asks_the_same(folder, monkeypatch):
    take_turn = Mock()
    monkeypatch.setattr("thor_trt.cli.chat._take_turn", take_turn)
    monkeypatch.setattr(sys, "stdin", piped("狐\r\n\r\n/new\r\n🦊".encode("utf-8-sig")))
    assert chat(folder) == 0
    monkeypatch.setattr(sys, "stdin", piped("a\r\n\r\n/new\r\n".encode("utf-8-sig")))
    assert chat(folder, "--system", "\ufeffHm", "--prompt", "\ufeffHi") == 0
    assert [call.args[2] for call in take_turn.call_args_list] == ["狐", "🦊", "Hi\n\na\n\n/new"]
    assert take_turn.call_args.args[1] == [{"role": "system", "content": "Hm"}]


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16"])
def test_input_in_another_encoding_is_refused(folder, capsys, monkeypatch, encoding):
    monkeypatch.setattr(sys, "stdin", piped("café\n".encode(encoding)))
    assert chat(folder, *SHORT) == 2
    assert "line 1 of the input is not UTF-8" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("data", "message"),
    [(b"caf\xe9", "piped text is not UTF-8"), (b"y\n" * 10**5, "Shorten it")],
    ids=["latin-1", "endless"],
)
def test_bad_piped_text_is_refused_before_the_load(folder, capsys, monkeypatch, data, message):
    monkeypatch.setattr("thor_trt.chat.language_model.open_backend", pytest.fail)
    monkeypatch.setattr(sys, "stdin", piped(data))
    assert chat(folder, "--prompt", "Summarise") == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("mode", [os.O_RDONLY, os.O_WRONLY], ids=["empty", "nohup"])
def test_no_input_adds_nothing_to_the_prompt(folder, monkeypatch, mode):
    monkeypatch.setattr("thor_trt.cli.chat._take_turn", take_turn := Mock())
    with os.fdopen(os.open(os.devnull, mode)) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        assert chat(folder, "--prompt", "Hi") == 0
    assert take_turn.call_args.args[2] == "Hi"


ECHO_TURNS = """
from thor_trt.cli import chat
chat._take_turn = lambda model, messages, question, settings: print("turn", ascii(question))
chat._converse(None, [], {})
"""


def test_a_paste_at_a_terminal_is_one_turn():
    ours, theirs = pty.openpty()
    environment = {"PYTHONPATH": str(ROOT / "python"), "TERM": "xterm", "INPUTRC": os.devnull}
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    child = subprocess.Popen([sys.executable, "-c", ECHO_TURNS], env=environment, **streams)

    def reply(keys, last):
        os.write(ours, keys)
        shown = b""
        while not re.search(last + rb".*> $", shown, re.DOTALL):
            assert select.select([ours], [], [], 60)[0], shown
            shown += os.read(ours, 4096)
        return shown

    try:
        assert b"\x1b[?2004h" in reply(b"", b"quits")  # It asks the terminal to bracket pastes.
        assert rb"turn 'a\n\n\tb\n/exit!'" in reply(
            b"\x1b[200~a\r\r\tb\r/exit\x1b[201~!\r", b"turn"
        )
        assert rb"turn 'c\n\n\td\ne'" in reply(b"c\r\r\td\re\r", b"turn")
        assert b"turn '" not in reply(b"/help\r", b"new conversation")
        os.write(ours, b"/exit\r")
        assert child.wait(60) == 0
    finally:
        child.kill()
        os.close(ours)
        os.close(theirs)


def test_a_terminal_outlives_a_full_context_and_ctrl_c(folder, capsys, monkeypatch):
    def deltas(self):
        self._take(next(self._generation))
        yield "content", "\x1b[2J"
        if next(interrupts):
            raise KeyboardInterrupt

    interrupts = iter([True, False])
    monkeypatch.setattr("thor_trt.chat.answer.Answer.deltas", deltas)
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hello" * 20 + "\nHello\nMore\n"))
    for stream in (sys.stdin, sys.stdout):
        monkeypatch.setattr(stream, "isatty", lambda: True)
    assert chat(folder, "--max-context", "80", "--seed", "0") == 0
    printed = capsys.readouterr()
    assert "the context is full" in printed.err
    assert "after 13 reused" in printed.err.partition("Stopped.")[2]
    assert "\N{REPLACEMENT CHARACTER}[2J" in printed.out


def test_ctrl_c_at_the_prompt_keeps_the_model(folder, capsys, monkeypatch):
    monkeypatch.setattr("builtins.input", Mock(side_effect=[KeyboardInterrupt, "Hi", EOFError]))
    monkeypatch.setattr(sys, "stdin", Mock(isatty=lambda: True))
    assert chat(folder, *SHORT) == 0
    assert "Answer: " in capsys.readouterr().err


@pytest.mark.parametrize("during", ["builtins.input", "thor_trt.chat.answer.Answer.deltas"])
def test_kill_ends_a_chat_at_a_terminal(folder, monkeypatch, during):
    def kill(*_):
        monkeypatch.setattr("builtins.input", Mock(side_effect=EOFError))
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(sys, "stdin", Mock(isatty=lambda: True))
    monkeypatch.setattr("builtins.input", lambda _: "Hi")
    monkeypatch.setattr(during, kill)
    assert chat(folder) == 130


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--max-context", "9"], "the context is full: it holds 9 tokens"),
        (["--max-context", "5000"], "1 to 4096"),
        (["--temperature", "nan"], "temperature is nan"),
        (["--top-p", "0"], "top_p is 0"),
        (["--drafts", "8"], "drafts is 8"),
        (["--seed", "-1"], "seed is -1"),
        (["--max-new-tokens", "0"], "positive integer"),
        (["--prompt", "caf\udce9"], "--prompt is not UTF-8"),
        (["--system", "caf\udce9"], "--system is not UTF-8"),
    ],
)
def test_bad_options(folder, capsys, words, message):
    assert chat(folder, "--prompt", "Hello", *words) == 2
    assert message in capsys.readouterr().err


def test_a_switch_that_the_template_lacks_is_refused_before_the_load(folder, capsys, monkeypatch):
    monkeypatch.setattr("thor_trt.chat.language_model.open_backend", pytest.fail)
    assert chat(folder, "--no-thinking") == 2
    assert "does not use enable_thinking" in capsys.readouterr().err


def test_the_sample(folder, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["chat.py", str(folder)])
    runpy.run_path(str(ROOT / "samples/chat.py"), run_name="__main__")
    first, second = capsys.readouterr().out.split("> And at sunset?")
    assert "reused" not in first and "reused" in second
