"""Why an emulated kernel failed. The kernel prints it, and CUDA then reports an assertion."""

import re
import subprocess
from collections.abc import Sequence


class KernelFailure(Exception):
    """The emulator ended a kernel. The message has a line for each warp that reported."""


def reports(output: str) -> list[str]:
    """The emulator's lines in a process's standard output, such as pytest's `capfd` holds."""
    return re.findall(r"^emulator: (.*)", output, re.M)


def run_isolated(command: Sequence[object], timeout: float = 60) -> str:
    """Runs a child process, as a failed kernel spoils its CUDA context. Returns its output."""
    words = [str(word) for word in command]
    try:
        done = subprocess.run(words, capture_output=True, text=True, timeout=timeout)
    except subprocess.TimeoutExpired as late:
        # A process whose kernel has failed sometimes never ends.
        if lines := reports((late.stdout or b"").decode()):
            raise KernelFailure("\n".join(lines)) from late
        raise
    if lines := reports(done.stdout):
        raise KernelFailure("\n".join(lines))
    if done.returncode:
        raise RuntimeError(f"{words[0]} ended with {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout
