"""This machine's TensorRT and plugin library: what an engine is tied to."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import importlib
from pathlib import Path
from types import ModuleType
from typing import Any

from thor_trt import contracts, library
from thor_trt.errors import Error
from thor_trt.machine import gpu_driver

OLDEST = (10, 13)
HOW_TO_GET = (
    "On Jetson Thor, run `sudo apt install nvidia-jetpack` and then `scripts/setup-thor`, which "
    "lets the virtual environment see JetPack's TensorRT. Elsewhere, run "
    "`pip install tensorrt`. An engine runs only on the kind of machine that built it."
)


def import_tensorrt() -> ModuleType:
    try:
        return importlib.import_module("tensorrt")
    except (ImportError, OSError) as error:
        raise Error(f"TensorRT cannot be imported ({error}). {HOW_TO_GET}") from error


def version(trt: ModuleType, oldest: tuple[int, int] = OLDEST) -> tuple[int, int]:
    major, minor = (int(part) for part in trt.__version__.split(".")[:2])
    if (major, minor) < oldest:
        wanted = ".".join(map(str, oldest))
        raise Error(f"TensorRT {trt.__version__} is too old; {wanted} is the oldest. {HOW_TO_GET}")
    return major, minor


@functools.cache
def logger(trt: ModuleType) -> Any:
    """TensorRT keeps one for the process, which must outlive all of its objects."""
    return trt.Logger(trt.Logger.WARNING)


def describe(trt: ModuleType, *, plugins: bool) -> dict[str, str]:
    """An engine runs only where all of this is as it was at its build."""
    gpu = gpu_driver.first_gpu()
    facts = {"TensorRT": trt.__version__, "GPU": gpu.name if gpu else "none"}
    if plugins:
        # Its content, since one release's builds differ in their kernels and workspaces.
        facts["plugin library"] = checksum(library.find("plugins"))[:16]
    return facts


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_plugin_library(trt: ModuleType) -> None:
    path, installed = library.find("plugins"), int(trt.__version__.partition(".")[0])
    try:
        built_for = ctypes.CDLL(str(path)).thor_trt_tensorrt_major()
    except (OSError, AttributeError) as error:
        raise Error(f"cannot load {path} ({error}). Install thor-trt again.") from error
    if built_for != installed:
        raise Error(
            f"{path} was built for TensorRT {built_for}, and TensorRT {installed} is installed. "
            f"Install thor-trt again with TENSORRT_ROOT set to a TensorRT {installed}."
        )


def load_plugins(trt: ModuleType) -> None:
    """Into the global registry, which the builder's and the runtime's both fall back on."""
    check_plugin_library(trt)
    path = library.find("plugins")
    registry = trt.get_plugin_registry()
    # TensorRT refuses to load creators that it has already.
    names = {(creator.name, creator.plugin_namespace) for creator in registry.all_creators}
    if names >= {(name, contracts.DOMAIN) for name in contracts.OPS}:
        return
    if registry.load_library(str(path)) is None:
        raise Error(f"TensorRT could not load {path}. Install thor-trt again on this machine.")
