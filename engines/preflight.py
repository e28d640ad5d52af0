"""Whether this machine can build an engine, found out before the long build starts."""

from __future__ import annotations

import shutil
import sys
from collections.abc import Collection
from pathlib import Path
from types import ModuleType

from engines import toolchain
from engines.job import Job
from thor_trt.contracts import Op
from thor_trt.errors import Error, amount
from thor_trt.kernels import tactics
from thor_trt.kernels.node import CheckedNode
from thor_trt.machine import gpu_driver, host_memory
from thor_trt.runtime.trt import installation


def check_plugin_support(trt: ModuleType) -> None:
    if toolchain.uses_rtx():
        raise Error(
            "TensorRT-RTX has no plugin layers. Unset THOR_TRT_BUILDER or export with --no-plugins."
        )
    installation.check_plugin_library(trt)


def check_tactics(ops: Collection[Op], *, allow_portable: bool) -> None:
    """Judges the tactics that have no verdict, and prints those that TensorRT will be offered."""
    lines, untuned = set(), set()
    for node in tactics.settle(ops):
        best = node.best_tactic()
        names = [one.tactic.name for one in node.standings() if one.state == "offered"]
        choice = f"the fastest of {', '.join(names)}" if names[1:] else f"the {best.name} tactic"
        lines.add(f"{node.name} runs on {choice} ({best.arithmetic})")
        # A memory-bound op has the portable tactic alone, and loses nothing by it.
        if best.name == "portable" and len(node.tactics) > 1:
            untuned.add(node.name)
    print(*sorted(lines), sep="\n", flush=True)
    if untuned and not allow_portable:
        raise Error(
            f"only the portable tactic is left for {', '.join(sorted(untuned))}. It is correct, "
            "but far slower than the GPU's tensor cores allow. `thor-trt selftest` shows which "
            "tactics work here. To build anyway, add --allow-portable."
        )


def failed_tactics(ops: Collection[Op]) -> list[str]:
    standings = ((node, one) for node in map(CheckedNode, set(ops)) for one in node.standings())
    return sorted({f"{node.name} {x.tactic.name}" for node, x in standings if x.state == "failed"})


def check_memory(job: Job) -> None:
    advice = "Close other programs."
    if job.embeds_weights and job.plugins:
        advice = "Close other programs, or build without --embed-weights."
    host_memory.require(job.memory_bytes, f"building {job.paths.engine.name}", advice)


def clear_file_cache(job: Job) -> None:
    """On Thor, CUDA counts cached files as used, and TensorRT skips tactics that seem not to fit.

    An export has just filled the cache with the bundle and with the checkpoint that it downloaded.
    """
    if not gpu_driver.shares_host_memory():
        return
    from huggingface_hub import constants

    downloads = Path(constants.HF_HUB_CACHE).glob("models--*/blobs/*")
    for path in (*job.paths.engine.parent.iterdir(), *downloads):
        if path.is_file():
            host_memory.release_file_cache(path)
    memory = host_memory.measure()
    if memory and memory.free < job.memory_bytes:
        print(
            f"warning: TensorRT sees only {amount(memory.free)} of free memory (MemFree), and this "
            f"build needs {amount(job.memory_bytes)}. If it fails, run `{host_memory.DROP_CACHES}` "
            "and build again.",
            file=sys.stderr,
        )


def check_disk(job: Job) -> None:
    folder = job.paths.engine.parent
    free = shutil.disk_usage(folder).free
    if free < job.baked_bytes:
        raise Error(
            f"{job.paths.engine.name} needs about {job.baked_bytes / 1e9:.1f} GB, and {folder} has "
            f"{free / 1e9:.1f} GB free. Free some space, or move the bundle."
        )
