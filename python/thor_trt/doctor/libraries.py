"""Our compiled libraries, and the TensorRT that loads them."""

from __future__ import annotations

import collections
import os
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from thor_trt import contracts, library
from thor_trt.doctor.finding import Finding, problem_if
from thor_trt.doctor.hardware import OLDEST_CAPABILITY
from thor_trt.errors import Error
from thor_trt.kernels import abi
from thor_trt.kernels.node import CheckedNode
from thor_trt.machine import description
from thor_trt.runtime.trt import installation


def check_all(capability: int) -> Iterator[Finding]:
    """`capability` is the GPU's, or 0 without one."""
    runs_kernels = capability >= OLDEST_CAPABILITY
    has_tensorrt = find_spec("tensorrt") is not None
    yield check_tensorrt()
    kernels = check_library("kernels", capability, needed=runs_kernels)
    yield kernels
    needed = runs_kernels and (has_tensorrt or description.is_jetson())
    yield check_library("plugins", capability, needed=needed)
    if runs_kernels and kernels.level == "ok":
        yield check_tactics()


def check_tensorrt() -> Finding:
    if find_spec("tensorrt") is None:
        level = problem_if(description.is_jetson())
        return Finding("TensorRT", "not installed", level, installation.HOW_TO_GET)
    try:
        trt = installation.import_tensorrt()
        installation.version(trt)
    except Error as error:
        return Finding("TensorRT", "unusable", "PROBLEM", str(error))
    folder = Path(trt.__file__ or "").parent
    fact = f"{trt.__version__}, in {folder}"
    if not description.version("cuda-bindings"):
        return Finding("TensorRT", fact, "PROBLEM", "To run engines, `pip install cuda-python`.")
    # JetPack's own is linked into the environment.
    own_copy = folder.resolve().is_relative_to(Path(sys.prefix).resolve())
    if description.is_jetson() and sys.prefix != sys.base_prefix and own_copy:
        fix = "This one is not JetPack's. Uninstall it, and run `python scripts/link-tensorrt`."
        return Finding("TensorRT", fact, "note", fix)
    return Finding("TensorRT", fact)


def check_library(kind: library.Kind, capability: int, *, needed: bool) -> Finding:
    subject = kind.capitalize()
    try:
        path = library.find(kind)
    except Error as error:
        misdirected = kind == "kernels" and bool(os.environ.get("THOR_TRT_LIBRARY_DIR"))
        return Finding(subject, "none", problem_if(needed or misdirected), str(error))
    fact = str(path)
    try:
        label = library.read_label(path)
        fact = f"for {', '.join(label.architectures) or 'no GPU'}, build {label.build}, in {path}"
        _require_fit(label, capability)
        _require_loadable(kind, path)
    except Error as error:
        return Finding(subject, fact, "PROBLEM", str(error))
    return Finding(subject, fact)


def _require_fit(label: library.Label, capability: int) -> None:
    installed = description.version()
    if installed and label.version != installed:
        raise Error(
            f"it is from thor-trt {label.version}, and this is {installed}. Reinstall thor-trt, "
            "or point THOR_TRT_LIBRARY_DIR at a build of this release."
        )
    wanted = f"{capability}a" if capability >= 90 else str(capability)
    if capability >= OLDEST_CAPABILITY and wanted not in label.architectures:
        raise Error(
            f"it has no code for this GPU. Reinstall thor-trt with THOR_TRT_ARCHS={wanted}."
        )


def _require_loadable(kind: library.Kind, path: Path) -> None:
    if kind == "kernels":
        abi.load(path)
        return
    try:
        trt = installation.import_tensorrt()
    except Error:
        return  # TensorRT's own line says so.
    installation.check_plugin_library(trt)


def check_tactics() -> Finding:
    """By the stored verdicts. It launches nothing."""
    tactics = collections.defaultdict(list)
    try:
        for op in contracts.OPS.values():
            node = CheckedNode(CheckedNode(op()).cases()[0])
            for one in node.standings():
                tactics[one.state].append(f"{node.name} {one.tactic.name}")
    except Error as error:
        return Finding("Tactics", "unknown", "PROBLEM", str(error))
    fact = f"{len(tactics['offered'])} offered"
    if failed := tactics["failed"]:
        fix = "Run `thor-trt selftest` with the GPU idle, and report its table if they fail again."
        return Finding("Tactics", f"{fact}; failed: {', '.join(failed)}", "PROBLEM", fix)
    if unchecked := tactics["unchecked"]:
        fact += f", {len(unchecked)} not yet checked on this GPU"
        return Finding("Tactics", fact, "note", "Run `thor-trt selftest`.")
    return Finding("Tactics", fact)
