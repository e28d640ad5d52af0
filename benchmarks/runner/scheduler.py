"""Lets benchmarks prepare side by side within the GPU's memory, and be timed one at a time."""

from __future__ import annotations

import getpass
import math
import os
import signal
import tempfile
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from benchmarks.common.row import Row
from benchmarks.runner.child import Child, Outcome

_POLL_SECONDS = 0.2
# Without these, each process would start threads and compilers for every core.
_SIDE_BY_SIDE = {
    "OMP_NUM_THREADS": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "3",
    "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",
}


class Scheduler:
    """`turn_limit` keeps a benchmark that hangs in its turn from holding up the others."""

    def __init__(
        self,
        on_row: Callable[[Row], None],
        on_end: Callable[[Outcome], None],
        jobs: int,
        time_limit: float,
        turn_limit: float = 60,
    ) -> None:
        self._on_row, self._on_end, self._jobs = on_row, on_end, jobs
        self._deadline, self._turn_limit = time.monotonic() + time_limit, turn_limit
        self._children: list[Child] = []
        self._budget_gib = math.inf  # The first benchmark to ask for memory tells it.
        self._shared: dict[str, Any] = {}
        self._lacked_memory: list[str] = []

    def run(self, modules: Sequence[str]) -> None:
        """Earlier modules go first. One that runs out of memory in company runs again alone."""
        with tempfile.TemporaryDirectory(prefix="thor-trt-", ignore_cleanup_errors=True) as folder:
            try:
                self._jobs = min(self._jobs, len(modules))
                self._run_all(list(modules), Path(folder))
                self._jobs = 1
                self._run_all(self._lacked_memory, Path(folder))
            finally:
                for child in self._children:
                    child.signal(signal.SIGKILL)
                while self._children:
                    self._children.pop().end()

    def _run_all(self, queue: list[str], folder: Path) -> None:
        while (queue or self._children) and time.monotonic() < self._deadline:
            while queue and len(self._children) < self._jobs:
                module = queue.pop(0)
                self._children.append(Child(module, folder / module, self._environment(folder)))
            start, waiting = time.monotonic(), self._grant_memory()
            wait([child.socket for child in self._children], _POLL_SECONDS)
            for child in list(self._children):
                self._handle(child, child.receive())
            for child in waiting:
                child.outcome.seconds_waiting += time.monotonic() - start
        late = "the time limit passed; raise --time-limit."
        for child in list(self._children):
            self._end(child, failure=late, is_fault=True)
        for module in queue:
            self._on_end(Outcome(module, failure=late, is_fault=True))

    def _environment(self, folder: Path) -> dict[str, str]:
        """A killed benchmark's files go with `folder`. The compiler's cache stays where it was."""
        cache = Path(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}")
        defaults = _SIDE_BY_SIDE if self._jobs > 1 else {}
        return {
            "TORCHINDUCTOR_CACHE_DIR": str(cache),
            **defaults,
            **os.environ,
            "TMPDIR": str(folder),
        }

    def _handle(self, child: Child, message: dict[str, Any] | None) -> None:
        match message:
            case {"kind": "row", "row": row}:
                self._on_row(Row.from_json(row).with_details(benchmark=child.outcome.name))
            case {"kind": "memory", "held": held, "wanted": wanted, "budget": budget}:
                child.gib, child.wanted_gib, self._budget_gib = held, wanted, budget
            case {"kind": "shared", "values": values}:
                self._shared |= values
                child.answer(**self._shared)
            case {"kind": "turn"}:
                self._serve_turn(child)
            case {"kind": "end", "result": result}:
                self._end(child, **result)

    def _grant_memory(self) -> list[Child]:
        """Gives those that must wait on. If all would, the least demanding goes ahead."""
        wanted = {x: x.wanted_gib for x in self._children if x.wanted_gib is not None}

        def grant(child: Child) -> None:
            child.gib, child.wanted_gib = wanted.pop(child), None
            child.answer()

        for child, gib in list(wanted.items()):
            if gib + sum(x.gib for x in self._children if x is not child) <= self._budget_gib:
                grant(child)
        if wanted and len(wanted) == len(self._children):
            grant(min(wanted, key=wanted.__getitem__))
        return list(wanted)

    def _serve_turn(self, child: Child) -> None:
        others, start = [x for x in self._children if x is not child], time.monotonic()
        for other in others:
            other.signal(signal.SIGSTOP)
        child.answer(stopped_others=bool(others))
        while child in self._children and time.monotonic() < self._deadline:
            wait([child.socket], _POLL_SECONDS)
            if (message := child.receive()) == {"kind": "end of turn"}:
                break
            self._handle(child, message)
            if not message and others and time.monotonic() - start > self._turn_limit:
                failure = f"it held up the others for {self._turn_limit:g} s; try --jobs 1."
                self._end(child, failure=failure, is_fault=True)
        child.outcome.seconds_alone += time.monotonic() - start
        for other in others:
            other.signal(signal.SIGCONT)

    def _end(self, child: Child, **result: Any) -> None:
        outcome = child.end()
        self._children.remove(child)
        vars(outcome).update(result)
        outcome.runs_again = outcome.lacked_memory and self._jobs > 1
        if outcome.runs_again:
            self._lacked_memory.append(outcome.module)
        self._on_end(outcome)
