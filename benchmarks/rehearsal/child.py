"""Runs one command, and notes when it printed what and how much memory it took."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import re
import selectors
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

_SAMPLE_SECONDS = 0.05


@dataclass
class Run:
    status: int | None = None  # None: it was ended at its time limit.
    seconds: float = 0.0
    host_bytes: int = 0  # Peak resident memory, with the pages of files that it maps.
    gpu_bytes: int | None = None  # The peak of the whole GPU, above what was in use before.
    stdout: bytes = b""
    first_stdout_seconds: float | None = None
    log: list[tuple[float, str]] = field(default_factory=list)  # Both streams, as they came.

    @property
    def output(self) -> str:
        return "".join(text for _, text in self.log)


def run_child(
    command: Sequence[str], folder: Path, environment: Mapping[str, str], typed: str, limit: float
) -> Run:
    """`typed` is all of its standard input. `limit` is in seconds."""
    run, idle_gpu, start, pipe = Run(), _gpu_bytes(), time.perf_counter(), subprocess.PIPE
    with (
        subprocess.Popen(
            command,
            cwd=folder,
            env=environment,
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            process_group=0,
        ) as child,
        selectors.DefaultSelector() as streams,
    ):
        assert child.stdin and child.stdout and child.stderr
        try:
            with child.stdin:
                child.stdin.write(typed.encode())
            for stream in child.stdout, child.stderr:
                streams.register(stream, selectors.EVENT_READ)
            while streams.get_map() or child.poll() is None:
                ready = streams.select(_SAMPLE_SECONDS)
                run.seconds = time.perf_counter() - start
                if run.seconds > limit:
                    return run
                for key, _ in ready:
                    if not (data := os.read(key.fd, 1 << 16)):
                        streams.unregister(key.fileobj)
                        continue
                    run.log.append((round(run.seconds, 2), data.decode(errors="replace")))
                    if key.fileobj is child.stdout:
                        run.stdout += data
                        run.first_stdout_seconds = run.first_stdout_seconds or run.seconds
                run.host_bytes = max(run.host_bytes, _resident_bytes(child.pid))
                if idle_gpu is not None:
                    run.gpu_bytes = max(run.gpu_bytes or 0, (_gpu_bytes() or 0) - idle_gpu)
            run.status = child.returncode
            return run
        finally:
            if child.poll() is None:
                os.killpg(child.pid, signal.SIGKILL)


def _resident_bytes(pid: int) -> int:
    """The peak that `wait` reports would include ours from before `exec`."""
    with contextlib.suppress(OSError):
        status = Path(f"/proc/{pid}/status").read_text()
        return 1024 * max(map(int, re.findall(r"Vm(?:HWM|RSS):\s*(\d+)", status)), default=0)
    return 0


def _gpu_bytes() -> int | None:
    """In use on the first GPU. None without NVML, or where it does not say, as on Thor."""
    device, memory = ctypes.c_void_p(), (ctypes.c_ulonglong * 3)()  # Total, free and used.
    failed = (
        (nvml := _nvml()) is None
        or nvml.nvmlDeviceGetHandleByIndex_v2(0, ctypes.byref(device))
        or nvml.nvmlDeviceGetMemoryInfo(device, memory)
    )
    return None if failed else int(memory[2])


@functools.cache
def _nvml() -> ctypes.CDLL | None:
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    return None if nvml.nvmlInit_v2() else nvml
