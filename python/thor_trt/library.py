"""Where the compiled libraries are."""

from __future__ import annotations

import importlib.metadata
import os
from pathlib import Path
from typing import Literal

from thor_trt.errors import Error

Kind = Literal["kernels", "plugins", "plugins_static"]


def _installed_folder() -> Path:
    # An editable install keeps its libraries apart from its sources.
    try:
        return Path(str(importlib.metadata.distribution("thor-trt").locate_file("thor_trt/lib")))
    except importlib.metadata.PackageNotFoundError:
        return Path(__file__).with_name("lib")


def find(kind: Kind) -> Path:
    """The library in THOR_TRT_LIBRARY_DIR if that is set, or else the installed one."""
    name = f"libthor_trt_{kind}.so"
    if folder := os.environ.get("THOR_TRT_LIBRARY_DIR"):
        path = Path(folder, name).absolute()
        if not path.is_file():
            raise Error(f"THOR_TRT_LIBRARY_DIR is {folder}, which has no {name}. Fix or unset it.")
        return path
    path = _installed_folder() / name
    if not path.is_file():
        headers = "" if kind == "kernels" else " and TensorRT's headers (or TENSORRT_ROOT)"
        raise Error(
            f"this installation has no {name}. Reinstall thor-trt on a machine with nvcc{headers}; "
            "without a GPU there, also set THOR_TRT_ARCHS (110a for Thor)."
        )
    return path
