"""Whether this machine can build a graph's plugins, found out before the long build starts."""

from __future__ import annotations

import ctypes
from collections.abc import Collection

from engines import toolchain
from thor_trt import abi, library
from thor_trt.contracts import Op
from thor_trt.errors import Error


def check_plugins(
    tensorrt: toolchain.Version, ops: Collection[Op], *, allow_portable: bool
) -> None:
    if toolchain.uses_rtx():
        raise Error(
            "TensorRT-RTX has no plugin layers. Unset THOR_TRT_BUILDER or export with --no-plugins."
        )
    _check_major_version(tensorrt[0])
    tactics, untuned = set(), set()
    for op in ops:
        node = abi.Node(op)
        best = node.best_tactic()
        tactics.add(f"{type(op).__name__} runs on the {best.name} tactic ({best.arithmetic})")
        # A memory-bound op has the portable tactic alone, and loses nothing by it.
        if best.name == "portable" and len(node.tactics) > 1:
            untuned.add(type(op).__name__)
    print(*sorted(tactics), sep="\n")
    if untuned and not allow_portable:
        raise Error(
            f"this GPU has only the portable tactic for {', '.join(sorted(untuned))}. It is "
            "correct, but far slower than the GPU's tensor cores allow. To build anyway, run "
            "`python -m engines build` on the bundle with --allow-portable."
        )


def _check_major_version(installed: int) -> None:
    path = library.find("plugins")
    try:
        built_for = ctypes.CDLL(str(path)).thor_trt_tensorrt_major()
    except (OSError, AttributeError) as error:
        raise Error(f"cannot load {path} ({error}). Install thor-trt again.") from error
    if built_for != installed:
        raise Error(
            f"{path} was built for TensorRT {built_for}, and TensorRT {installed} is installed. "
            f"Install thor-trt again with TENSORRT_ROOT set to a TensorRT {installed}."
        )
