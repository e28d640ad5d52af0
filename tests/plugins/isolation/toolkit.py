"""The CUDA toolkit's programs: compute-sanitizer, cuobjdump and nvcc."""

import dataclasses
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from thor_trt.errors import Error

ROOT = Path(__file__).parents[3]
_COMMON_FLAGS = (
    *("--report-api-errors", "no"),  # The library checks its own calls; cuBLASLt probes with them.
    *("--destroy-on-device-error", "kernel"),
    *("--print-limit", "10", "--show-backtrace", "device"),
    *("--max-connections", "128"),  # Each sanitizer that runs at once takes a port.
)
# Unowned bytes after each allocation, so that no overrun lands in the next.
TOOLS = {"racecheck": (), "memcheck": ("--padding", "4096")}


def program(name):
    home = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    found = shutil.which(name) or shutil.which(home / "bin" / name)
    if not found:
        raise Error(f"{name} is not on PATH. Install the CUDA toolkit, or set CUDA_HOME.")
    return found


def output_of(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise Error(f"{command[0]} failed: {done.stderr.strip()}")
    return done.stdout


def headers():
    """nvcc is asked, since the one on PATH may be a script that lies outside the toolkit."""
    command = [program("nvcc"), "--dryrun", "-E", "-x", "cu", os.devnull]
    plan = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    found = re.search(r'^#\$ INCLUDES="-I([^"]+)"', plan, re.MULTILINE)
    return Path(found[1] if found else "/usr/include")  # Where a distribution's package has them.


def kernels_in(library, capability):
    """The symbols of all kernels that `library` has for this GPU."""
    listing = output_of(program("cuobjdump"), "-res-usage", library)
    symbols, is_ours = set(), False
    for arch, symbol in re.findall(r"^arch = sm_(\d+)|^ *Function (\w+):", listing, re.MULTILINE):
        if arch:
            is_ours = int(arch) == capability
        elif is_ours:
            symbols.add(symbol)
    if not symbols:
        raise Error(f"{library} has no kernel for sm_{capability}. Build it on this machine.")
    return symbols


@dataclasses.dataclass(frozen=True)
class Outcome:
    log: Path
    seconds: float
    findings: int  # By the sanitizer's own summary.
    problem: str  # Empty only if the child finished and the sanitizer found nothing.
    launched: frozenset[str]


def read_log(log, status, seconds):
    """`status` is None if the child ran out of time."""
    text = log.read_text(errors="replace")
    counts = re.findall(r"^=+ (?:ERROR|RACECHECK) SUMMARY: (\d+)", text, re.MULTILINE)
    findings = max(map(int, counts), default=0)
    reports = re.findall(r"^=+ (?!COMPUTE-SANITIZER)\s*(\S.*)", text, re.MULTILINE)
    last_case = ["before its first case", *re.findall(r"^(case \S+)", text, re.MULTILINE)][-1]
    if status is None:
        problem = f"ran out of time ({last_case})"
    elif findings:
        problem = f"{findings} reports, first: {' '.join(reports[:2])}"
    elif status or not counts or not re.search("^finished", text, re.MULTILINE):
        errors = re.findall(r"^[\w.]*Error: .*", text, re.MULTILINE)
        problem = f"status {status} ({last_case}): {' '.join(errors[-1:] or reports[:2])}"
    else:
        problem = ""
    launched = frozenset(re.findall(r"^launched (\w+)$", text, re.MULTILINE))
    return Outcome(log, seconds, findings, problem, launched)


def sanitize(tool, arguments, log, seconds):
    """Runs `replay` with these arguments under the tool."""
    command = [program("compute-sanitizer"), "--tool", tool, *_COMMON_FLAGS, *TOOLS[tool]]
    # racecheck faults in a kernel of cuBLASLt's that it does not watch.
    if tool != "racecheck" or "--preload" not in arguments:
        command += ["--kernel-name", "kns=thor_trt"]
    command += [sys.executable, "-m", "tests.plugins.isolation.replay", *map(str, arguments)]
    paths = filter(None, (str(ROOT), str(ROOT / "python"), os.environ.get("PYTHONPATH")))
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    start, status = time.monotonic(), None
    with log.open("w") as file:
        child = subprocess.Popen(
            command, env=environment, stdout=file, stderr=file, start_new_session=True
        )
        try:
            status = child.wait(seconds)
        except subprocess.TimeoutExpired:
            os.killpg(child.pid, signal.SIGKILL)
            child.wait()
    return read_log(log, status, time.monotonic() - start)
