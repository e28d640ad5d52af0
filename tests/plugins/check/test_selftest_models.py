"""The self-test's whole miniatures."""

import shutil
import sys

import pytest

from engines import planning
from engines.__main__ import main as engines
from export.__main__ import main as export
from tests.runtime import stand_ins
from tests.support import exports
from thor_trt.bundle.bound_weights import BIND_VARIABLE
from thor_trt.kernels.children import Result
from thor_trt.selftest import models


def steps_with(monkeypatch, failing):
    """Each command that is run, but for its paths, when those with the word `failing` fail."""
    commands = []

    def python(*words):
        commands.append(" ".join(word for word in words if isinstance(word, str)))
        if "wan22" in words:
            bundle = exports.bundle("i2v", "--precision", "bf16")
            shutil.copytree(bundle, words[words.index("--out") + 1])
        return Result(failing not in words, "")

    monkeypatch.setattr(models, "_python", python)
    return [(step, result.passed) for _, step, result in models.check()], commands


def test_a_failed_build_is_followed_by_a_check_of_the_fallback(monkeypatch):
    rows, commands = steps_with(monkeypatch, "engines")
    assert rows == [("export", True), ("engines build", False), ("verify on cuda", True)] * 2
    assert commands[-1] == "-m export verify --backend cuda"


def test_one_models_failure_does_not_hide_the_other(monkeypatch):
    rows, _ = steps_with(monkeypatch, "-c")
    assert rows[:2] == [("export", False), ("export", True)]
    assert rows[-1] == ("verify on tensorrt", True)


def test_the_wan_miniatures_commands_build_and_verify_every_part(monkeypatch, tmp_path, capsys):
    """In this process, and in the precision whose traces other tests share."""
    large = planning.LARGE_PART_BYTES
    stand_ins.install(monkeypatch, stand_ins.plugin_library(tmp_path))
    monkeypatch.setattr(planning, "LARGE_PART_BYTES", large)
    monkeypatch.setenv(BIND_VARIABLE, "1")
    monkeypatch.setattr(models, "_EXPORT_OPTIONS", ("--precision", "bf16", "--no-build"))

    def python(flag, program, *words):
        words = [*map(str, words)]
        if flag == "-c":
            monkeypatch.setattr(sys, "argv", [flag, *words])
            exec(program, {})
            return Result(True, "")
        return Result({"export": export, "engines": engines}[program](words) == 0, "")

    monkeypatch.setattr(models, "_python", python)
    assert [result.passed for _, result in models._wan(tmp_path)] == [True] * 3
    said = capsys.readouterr().out
    assert "96x64 and other proportions" in said and "bound at load" in said
    for part in "transformer", "transformer_2", "text_encoder", "vae_decoder", "vae_encoder":
        assert f"ok   {part} on tensorrt" in said
    assert "ok   fast_decoder on tensorrt" in said


@pytest.mark.parametrize(
    ("code", "passed", "detail"),
    [
        ("print('ok   a\\nok   b')", True, "2 comparisons are within their limits"),
        ("print('ok   a\\nFAIL b: error 9\\nNo match.'); exit(1)", False, "FAIL b: error 9"),
        ("import no_such_module", False, "No module named 'no_such_module'"),
        ("import os; os.kill(os.getpid(), 9)", False, "its process died"),
        ("import time; time.sleep(60)", False, "no answer in 0.1 s"),
    ],
)
def test_a_commands_end_becomes_a_row(monkeypatch, code, passed, detail):
    monkeypatch.setattr(models, "STEP_SECONDS", 0.1 if "sleep" in code else 60)
    result = models._python("-c", code)
    assert result.passed is passed and detail in result.detail
