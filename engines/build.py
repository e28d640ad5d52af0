"""Builds each part of a bundle in a child process, because TensorRT's builder can crash."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType

from engines import block, builder, preflight, toolchain
from engines.job import Job
from engines.planning import plan_jobs
from thor_trt.bundle import bound_weights, integrity
from thor_trt.bundle.manifest import read_manifest
from thor_trt.errors import Error
from thor_trt.machine import host_memory
from thor_trt.runtime.trt import installation, records
from thor_trt.runtime.trt.records import Record


def build(bundle: Path, args: argparse.Namespace, words: list[str]) -> None:
    """Writes each `<part>.engine` that is missing or stale. `words` spell `args`, for its record.

    A part that fails keeps its old engine and does not stop the others. It raises Error at the end.
    """
    jobs = plan_jobs(bundle, vars(args), args.embed_weights)
    trt = toolchain.import_tensorrt()
    version = toolchain.version(trt)
    if any(job.plugins for job in jobs):
        preflight.check_plugin_support(trt)
    integrity.check(bundle, read_manifest(bundle))  # Damage would be built into an engine.
    wanted = [(job, _describe(job, trt, words)) for job in jobs]
    try:
        needed = [(job, record) for job, record in wanted if not _reuse(job, record)]
        if ops := {op for job, _ in needed for op in job.plugins.values()}:
            preflight.check_tactics(ops, allow_portable=args.allow_portable)
        failed = _build_all(needed, version)
    except BrokenPipeError:  # From a print, so the folder is not at fault.
        raise
    except OSError as error:
        raise Error(
            f"cannot write the engines into {bundle}: {error.strerror}. Fix that, or copy the "
            "bundle to another folder."
        ) from error
    if failed:
        outcome = "`--backend cuda` runs the bundle without TensorRT."
        if len(failed) < len(jobs):
            outcome = (
                "The other parts have engines. The default backend, auto, uses those, and runs a "
                "part that has none on `cuda`."
            )
        raise Error(f"could not build {', '.join(path.name for path in failed)}. {outcome}")


def _build_all(needed: Sequence[tuple[Job, Record]], version: toolchain.Version) -> list[Path]:
    """Gives the engines that were not built. All quick checks come before the first long build."""
    failed: list[Path] = []

    @contextlib.contextmanager
    def going_on(job: Job) -> Iterator[None]:
        try:
            yield
        except Error as error:
            print(f"error: {job.paths.engine.name} was not built: {error}", file=sys.stderr)
            failed.append(job.paths.engine)

    faults: dict[block.Kind, str | None] = {}
    for job, _ in needed:
        with going_on(job):
            preflight.check_memory(job)
            for kind, name in block.kinds(job).items():
                if kind not in faults:
                    faults[kind] = _try_block(job, name, version)
                if faults[kind]:
                    raise Error(f"{name} failed as an engine of its own: {faults[kind]}")
    for job, record in needed:
        if job.paths.engine not in failed:
            with going_on(job):
                _build_part(job, version, record)
    return failed


def _describe(job: Job, trt: ModuleType, words: list[str]) -> Record:
    """The record that the job's engine will have, but for what depends on the engine's file."""
    return Record(
        content_hash=bound_weights.content_hash(
            job.paths.onnx, embed_weights=job.embeds_weights, adjusts=job.adjusts
        ),
        embeds_weights=job.embeds_weights,
        profiles=job.profiles,
        machine=installation.describe(trt, plugins=bool(job.plugins)),
        switches=_switches(job, toolchain.version(trt)),
        options=words,
        adjusts=job.adjusts,
    )


def _switches(job: Job, version: toolchain.Version) -> dict[str, str]:
    """With the verdicts, so that an engine is built again when one of its tactics' has changed."""
    failed = preflight.failed_tactics(job.plugins.values())
    return toolchain.switches(version) | ({"failed tactics": ", ".join(failed)} if failed else {})


def _reuse(job: Job, wanted: Record) -> bool:
    try:
        found = records.read(job.paths)
    except records.Stale:
        return False
    if found != wanted:
        return False
    print(f"{job.paths.engine.name} is up to date")
    with contextlib.suppress(OSError):  # After a copy, new stamps spare each load a hash.
        records.write(job.paths, found)
    return True


def _try_block(job: Job, name: str, version: toolchain.Version) -> str | None:
    """Why it failed, if it did."""
    print(f"Building and verifying {name} of {job.paths.onnx.name} alone", flush=True)
    with tempfile.TemporaryDirectory(prefix=".building-", dir=job.paths.engine.parent) as folder:
        scratch = Path(folder)
        preflight.clear_file_cache(job)
        status = _run_builder(job, scratch, version, name)
        _keep_timings(job, scratch)
        return _explain(status, scratch) if status else None


def _keep_timings(job: Job, scratch: Path) -> None:
    """They are worth keeping even from a build whose engine failed its check."""
    if (scratch / builder.CACHE).exists():
        (scratch / builder.CACHE).replace(job.timing_cache)


def _build_part(job: Job, version: toolchain.Version, record: Record) -> None:
    preflight.check_disk(job)
    engine, start = job.paths.engine, time.monotonic()
    record = dataclasses.replace(record, switches=_switches(job, version))
    labels = "; ".join(profile.label for profile in job.profiles) or "its fixed sizes"
    print(f"Building {engine.name} for {labels} ({job.describe_weights()})", flush=True)
    with tempfile.TemporaryDirectory(prefix=".building-", dir=engine.parent) as name:
        scratch = Path(name)
        preflight.clear_file_cache(job)
        status = _run_builder(job, scratch, version)
        _keep_timings(job, scratch)
        if status != 0:
            raise Error(_explain(status, scratch))
        checksum = installation.checksum(scratch / builder.ENGINE)
        (scratch / builder.ENGINE).replace(engine)
        records.write(job.paths, dataclasses.replace(record, engine_checksum=checksum))
    megabytes = engine.stat().st_size / 1e6
    print(f"Wrote {engine} ({megabytes:,.1f} MB) in {time.monotonic() - start:.0f} s", flush=True)


def _run_builder(job: Job, scratch: Path, version: toolchain.Version, block_name: str = "") -> int:
    command = [sys.executable, "-P", "-W", "ignore::DeprecationWarning", "-m", builder.__name__]
    environment = os.environ | toolchain.compiler_environment(version)
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    child = subprocess.Popen(command, stdin=subprocess.PIPE, env=environment)
    try:
        child.communicate(pickle.dumps((job, scratch, block_name)))
    finally:  # After an interrupt, it must be gone before its folder is removed.
        child.kill()
        child.wait()
    if child.returncode == -signal.SIGPIPE:
        raise BrokenPipeError
    return child.returncode


def _explain(status: int, scratch: Path) -> str:
    if (scratch / builder.MESSAGE).exists():
        return (scratch / builder.MESSAGE).read_text()
    if status == -signal.SIGKILL:
        return (
            "the builder was killed (SIGKILL), which usually means that memory ran out. "
            f"Close other programs, run `{host_memory.DROP_CACHES}`, or build fewer sizes."
        )
    names = {-member.value: member.name for member in signal.Signals}
    cause = names.get(status, f"exit status {status}")
    return (
        f"TensorRT's builder crashed ({cause}). "
        "To report it, add --verbose to the trtexec command that --dry-run prints."
    )
