"""Builds each part of a bundle in a child process, because TensorRT's builder can crash."""

from __future__ import annotations

import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from engines import builder, preflight, toolchain
from engines.job import Job
from engines.planning import plan_jobs
from engines.profiles import Size
from thor_trt.errors import Error


def build(
    bundle: Path,
    sizes: Sequence[Size] | None,
    frames: int | None,
    max_context: int | None,
    *,
    allow_portable: bool,
) -> None:
    """Writes `<part>.engine` into the bundle. A failure leaves that part's old engine as it was."""
    jobs = plan_jobs(bundle, sizes, frames, max_context)
    version = toolchain.version(toolchain.import_tensorrt())
    if ops := {op for job in jobs for op in job.plugins.values()}:
        preflight.check_plugins(version, ops, allow_portable=allow_portable)
    for job in jobs:
        labels = "; ".join(profile.label for profile in job.profiles)
        print(f"Building {job.engine.name} for {labels}", flush=True)
        start = time.monotonic()
        try:
            build_part(job, version)
        except OSError as error:
            raise Error(f"cannot write {job.engine}: {error.strerror}.") from error
        megabytes = job.engine.stat().st_size / 1e6
        print(f"Wrote {job.engine} ({megabytes:,.1f} MB) in {time.monotonic() - start:.0f} s")


def build_part(job: Job, version: toolchain.Version) -> None:
    folder = job.engine.parent
    free = shutil.disk_usage(folder).free
    if free < job.weight_bytes:
        raise Error(
            f"{job.engine.name} needs about {job.weight_bytes / 1e9:.1f} GB, and {folder} has "
            f"{free / 1e9:.1f} GB free. Free some space, or move the bundle."
        )
    with tempfile.TemporaryDirectory(prefix=".building-", dir=folder) as name:
        scratch = Path(name)
        status = _run_builder(job, scratch, version)
        # Timings are worth keeping even from a build whose engine failed its check.
        if (scratch / builder.CACHE).exists():
            (scratch / builder.CACHE).replace(job.timing_cache)
        if status != 0:
            raise Error(f"{job.engine.name} was not built: {_explain(status, scratch)}")
        (scratch / builder.ENGINE).replace(job.engine)


def _run_builder(job: Job, scratch: Path, version: toolchain.Version) -> int:
    command = [sys.executable, "-P", "-W", "ignore::DeprecationWarning", "-m", builder.__name__]
    environment = os.environ | toolchain.compiler_environment(version)
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    child = subprocess.Popen(command, stdin=subprocess.PIPE, env=environment)
    try:
        child.communicate(pickle.dumps((job, scratch)))
    finally:  # After an interrupt, it must be gone before its folder is removed.
        child.kill()
        child.wait()
    return child.returncode


def _explain(status: int, scratch: Path) -> str:
    if (scratch / builder.MESSAGE).exists():
        return (scratch / builder.MESSAGE).read_text()
    if status == -signal.SIGKILL:
        return (
            "the builder was killed (SIGKILL), which usually means that memory ran out. "
            "Close other programs, or build fewer sizes."
        )
    names = {-member.value: member.name for member in signal.Signals}
    cause = names.get(status, f"exit status {status}")
    return (
        f"TensorRT's builder crashed ({cause}). "
        "To report it, add --verbose to the trtexec command that --dry-run prints."
    )
