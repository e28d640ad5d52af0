"""One benchmark's process, as the scheduler sees it."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass
from multiprocessing.connection import Pipe
from pathlib import Path
from typing import Any

_SHOWN_LINES = 25


@dataclass
class Outcome:
    module: str
    seconds: float = 0  # From its start to its end.
    seconds_alone: float = 0
    seconds_waiting: float = 0  # For memory.
    failure: str | None = None
    is_fault: bool = False  # As opposed to something that the machine lacks.
    lacked_memory: bool = False
    runs_again: bool = False
    output: str = ""  # The last lines.

    @property
    def name(self) -> str:
        return self.module.rpartition(".")[2]


class Child:
    """It leads a process group, so that a signal also reaches the compilers that it starts."""

    def __init__(self, module: str, log: Path, environment: Mapping[str, str]) -> None:
        self.outcome = Outcome(module)
        self.gib = 0.0  # Of GPU memory: what it may use, or while it waits, what it holds.
        self.wanted_gib: float | None = None
        self._log, self._start = log, time.monotonic()
        self.socket, theirs = Pipe()
        command = [sys.executable, "-u", "-m", "benchmarks.runner.worker", module]
        with theirs, log.open("wb") as output:
            self._process = subprocess.Popen(
                [*command, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=environment,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )

    def receive(self) -> dict[str, Any] | None:
        """Without waiting. A death is a message too."""
        has_died = self._process.poll() is not None
        try:
            if self.socket.poll():
                return json.loads(self.socket.recv_bytes())
        except (EOFError, OSError):
            has_died = True
        if not has_died:
            return None
        self.signal(signal.SIGKILL)
        status = self._process.wait()
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        result = {"failure": f"its process died ({cause}).", "is_fault": True}
        return {"kind": "end", "result": result}

    def answer(self, **values: Any) -> None:
        with contextlib.suppress(OSError):  # `receive` reports its death.
            self.socket.send_bytes(json.dumps(values).encode())

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def end(self) -> Outcome:
        """On return its GPU memory is free."""
        self.signal(signal.SIGKILL)
        self._process.communicate()
        self.socket.close()
        lines = self._log.read_text(errors="replace").splitlines()
        self.outcome.output = "\n".join(lines[-_SHOWN_LINES:])
        self.outcome.seconds = time.monotonic() - self._start
        return self.outcome
