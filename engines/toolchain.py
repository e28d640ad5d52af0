"""Finding TensorRT, and what each TensorRT version needs."""

from __future__ import annotations

import importlib
import importlib.util
import os
from types import ModuleType

from thor_trt.errors import Error
from thor_trt.runtime.trt import installation

Version = tuple[int, int]

OLDEST: Version = installation.OLDEST
COMPILER_VARIABLE = "__LUNOWUD"
TACTICS_VARIABLE = "THOR_TRT_TACTICS"


def uses_rtx() -> bool:
    """TensorRT-RTX builds with no GPU, which suits a trial of graphs that have no plugins."""
    choice = os.environ.get("THOR_TRT_BUILDER") or "tensorrt"
    if choice not in ("tensorrt", "rtx"):
        raise Error(f"THOR_TRT_BUILDER is {choice!r}; use tensorrt or rtx.")
    return choice == "rtx"


def is_installed() -> bool:
    return importlib.util.find_spec(_modules()[-1]) is not None


def import_tensorrt() -> ModuleType:
    if not uses_rtx():
        return installation.import_tensorrt()
    try:
        return [importlib.import_module(name) for name in _modules()][-1]
    except (ImportError, OSError) as error:
        raise Error(
            f"TensorRT-RTX cannot be imported ({error}). Install thor-trt's `test` extra."
        ) from error


def version(trt: ModuleType) -> Version:
    return installation.version(trt, (0, 0) if uses_rtx() else OLDEST)


def compiler_environment(tensorrt: Version) -> dict[str, str]:
    """Switches that avoid known faults in TensorRT's graph compiler. The user's own ones win.

    They are undocumented; NVIDIA's TensorRT Edge-LLM sets the same ones for the same versions.
    """
    flags = {}
    if tensorrt >= (10, 13):
        flags["-peep:fc_h_fusion"] = "off"  # Fusing sibling MatMuls gives wrong results.
    if (10, 13) <= tensorrt < (10, 15) or tensorrt >= (11, 0):
        flags["-peep:match_dual_gemm"] = "off"
    if tensorrt >= (10, 15):
        flags["-mlir:autotune:num_threads"] = "1"
        flags["-mlir:collective:fp4"] = "off"
        flags["-cask_fusion:async_policy"] = "1"
    if tensorrt >= (11, 1):
        flags["-kgen:codegen:cuda_tile"] = "0"  # All-zero MXFP8 blocks become NaN.
    own = os.environ.get(COMPILER_VARIABLE, "").split()
    taken = {flag.partition("=")[0] for flag in own}
    words = [*(f"{key}={value}" for key, value in flags.items() if key not in taken), *own]
    return {COMPILER_VARIABLE: " ".join(words)} if words else {}


def switches(tensorrt: Version) -> dict[str, str]:
    """Every environment variable that changes what the builder makes."""
    return compiler_environment(tensorrt) | {TACTICS_VARIABLE: os.environ.get(TACTICS_VARIABLE, "")}


def _modules() -> list[str]:
    return ["tensorrt_rtx_libs", "tensorrt_rtx_bindings"] if uses_rtx() else ["tensorrt"]
