"""Objects that TensorRT calls. Their base classes exist only once it has been imported."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any, BinaryIO

from tqdm import tqdm


def progress_monitor(trt: ModuleType) -> Any:
    """A bar for each running phase on a terminal, and a line for each outermost one elsewhere."""
    base: Any = trt.IProgressMonitor
    bars: dict[str, tqdm] = {}

    class Monitor(base):
        def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
            if not parent_phase and not sys.stderr.isatty():
                print(f"{phase_name}...", file=sys.stderr, flush=True)
            bars[phase_name] = tqdm(desc=phase_name, total=num_steps, leave=False, disable=None)

        def step_complete(self, phase_name: str, step: int) -> bool:
            if phase_name in bars:
                bars[phase_name].update(step + 1 - bars[phase_name].n)
            return True  # False would cancel the build.

        def phase_finish(self, phase_name: str) -> None:
            if phase_name in bars:
                bars.pop(phase_name).close()

    return Monitor()


def file_writer(trt: ModuleType, file: BinaryIO, failures: list[OSError]) -> Any:
    """TensorRT swallows exceptions from a writer, so they go to `failures`."""
    base: Any = trt.IStreamWriter

    class Writer(base):
        def write(self, data: bytes) -> int:
            try:
                return file.write(data)
            except OSError as error:
                failures.append(error)
                return 0

    return Writer()
