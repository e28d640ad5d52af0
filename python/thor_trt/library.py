"""Where the compiled libraries are, and what they were built for."""

from __future__ import annotations

import importlib.metadata
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from thor_trt.errors import Error

Kind = Literal["kernels", "plugins", "plugins_static"]

ABI_VERSION = 1
_LABEL = re.compile(rb"thor-trt label 1: version=(\S+) archs=(\S*) build=(\w+)")


@dataclass(frozen=True)
class Label:
    """What cmake/BuildId.cmake writes into each library."""

    version: str
    architectures: tuple[str, ...]  # As in THOR_TRT_ARCHS.
    build: str


def find(kind: Kind) -> Path:
    """The library in THOR_TRT_LIBRARY_DIR if that is set, or else the installed one."""
    name, chosen = f"libthor_trt_{kind}.so", os.environ.get("THOR_TRT_LIBRARY_DIR")
    folder = Path(chosen).absolute() if chosen else _installed_folder()
    # A wheel cannot hold the symbolic link from the plain name to the SONAME.
    for path in folder / name, folder / f"{name}.{ABI_VERSION}":
        if path.is_file():
            return path
    if chosen:
        raise Error(f"THOR_TRT_LIBRARY_DIR is {chosen}, which has no {name}. Fix or unset it.")
    headers = "" if kind == "kernels" else " and TensorRT's headers (or TENSORRT_ROOT)"
    raise Error(
        f"this installation has no {name}. Reinstall thor-trt on a machine with nvcc{headers}; "
        "without a GPU there, also set THOR_TRT_ARCHS (110a for Thor)."
    )


def read_label(path: Path) -> Label:
    """It loads nothing, so it also describes a library that cannot run here."""
    try:
        found = _LABEL.search(path.read_bytes())
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}. Reinstall thor-trt.") from error
    if not found:
        raise Error(f"{path} is damaged, or is not thor-trt's. Reinstall thor-trt.")
    version, architectures, build = (text.decode(errors="replace") for text in found.groups())
    return Label(version, tuple(filter(None, architectures.split(","))), build)


def _installed_folder() -> Path:
    beside = Path(__file__).with_name("lib")
    if beside.is_dir():
        return beside
    # An editable install keeps its libraries apart from its sources.
    try:
        return Path(str(importlib.metadata.distribution("thor-trt").locate_file("thor_trt/lib")))
    except importlib.metadata.PackageNotFoundError:
        return beside
