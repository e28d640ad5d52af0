"""Runs checks in child processes, one at a time and with a time limit."""

from __future__ import annotations

import collections
import contextlib
import json
import math
import os
import re
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from thor_trt.errors import Error

_WAITING = 3  # Starting Python and CUDA takes longer than most checks, so the next few do it early.
_START_SECONDS = 10
_STEPS = 4  # A child may take this many times the library's own limit for one step.


@dataclass(frozen=True)
class Check:
    action: Literal["judge", "time", "build", "run"]
    op: str
    subject: str  # A tactic's name, or an engine's path.
    module: str = "thor_trt.kernels.child"  # It is run as a program, and calls `child.serve`.


@dataclass(frozen=True)
class Result:
    passed: bool | None  # None: the check could not be made, which says nothing about a tactic.
    detail: str
    milliseconds: float | None = None


def run(checks: Sequence[Check]) -> Iterator[Result]:
    limit = _START_SECONDS + _STEPS * _step_seconds()
    started: collections.deque[subprocess.Popen[str]] = collections.deque()
    try:
        for index in range(len(checks)):
            for check in checks[index + len(started) : index + 1 + _WAITING]:
                started.append(_start(check))
            result = _finish(started[0], limit)
            # The driver's recovery from a bad kernel may have spoilt the waiting ones too.
            for _ in range(1 if result.passed else len(started)):
                _end(started.popleft())
            yield result
    finally:
        for child in started:
            _end(child)


def _step_seconds() -> float:
    setting = os.environ.get("THOR_TRT_CHECK_SECONDS") or "30"
    with contextlib.suppress(ValueError):
        if 0 < float(setting) < math.inf:
            return float(setting)
    raise Error(f"THOR_TRT_CHECK_SECONDS is {setting!r}; it must be a positive number.")


def _start(check: Check) -> subprocess.Popen[str]:
    python = [sys.executable, "-P", "-W", "ignore::DeprecationWarning"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    if check.subject == "cublaslt":
        folders = [*_cublaslt_folders(), os.environ.get("LD_LIBRARY_PATH")]
        environment["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))
    return subprocess.Popen(
        [*python, "-m", check.module, check.action, check.op, check.subject],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=environment,
        text=True,
    )


def _cublaslt_folders() -> list[str]:
    """A verdict is for this process's cuBLASLt, which is PyTorch's own once that is imported."""
    maps = os.fsdecode(Path("/proc/self/maps").read_bytes())
    return sorted(set(re.findall(r" (/.*)/libcublasLt\.so[.\d]+$", maps, re.MULTILINE)))


def _finish(child: subprocess.Popen[str], limit: float) -> Result:
    try:
        lines, _ = child.communicate("go\n", timeout=limit)
    except subprocess.TimeoutExpired:
        return Result(False, f"its process gave no answer in {limit:g} s")
    if child.returncode < 0:
        names = {member.value: member.name for member in signal.Signals}
        return Result(False, f"its process died ({names.get(-child.returncode, 'a signal')})")
    if child.returncode or not lines:
        return Result(None, f"its process ended with status {child.returncode}; see above")
    fields = {key: x for line in lines.splitlines() for key, x in json.loads(line).items()}
    return Result(**fields)


def _end(child: subprocess.Popen[str]) -> None:
    child.kill()
    with contextlib.suppress(subprocess.TimeoutExpired):  # One stuck in the driver cannot die.
        child.wait(_START_SECONDS)
    for pipe in child.stdin, child.stdout:
        if pipe:
            with contextlib.suppress(OSError):
                pipe.close()
