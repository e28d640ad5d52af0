"""The trtexec commands that build the same engines."""

from __future__ import annotations

import shlex
import shutil
from collections.abc import Sequence

from engines import toolchain
from engines.job import Job
from engines.profiles import Shapes
from thor_trt import library
from thor_trt.errors import Error
from thor_trt.runtime.trt.network import WORKSPACE_MIB
from thor_trt.units import amount


def script(jobs: Sequence[Job]) -> str:
    """A shell script, with comments on whatever had to be assumed."""
    lines = []
    if toolchain.is_installed() and not toolchain.uses_rtx():
        version = toolchain.version(toolchain.import_tensorrt())
    else:
        version = toolchain.OLDEST
        lines.append("# TensorRT is not installed here, so these switches are those for 10.13.")
    plugins = "libthor_trt_plugins.so"
    if any(job.plugins for job in jobs):
        try:
            plugins = str(library.find("plugins"))
        except Error:
            lines.append(f"# {plugins} is not built here; put its path on Thor in its place.")
    for job in jobs:
        lines += [
            f"# `engines build` needs {amount(job.memory_bytes)} of memory or more, with "
            f"{job.describe_weights()}. trtexec embeds them all.",
            _command(job, version, plugins),
        ]
    return "\n".join(lines)


def _command(job: Job, version: toolchain.Version, plugins: str) -> str:
    # JetPack does not put trtexec on the PATH.
    program = shutil.which("trtexec", path="/usr/src/tensorrt/bin") or "trtexec"
    environment = toolchain.compiler_environment(version)
    words = [
        program,
        f"--onnx={job.paths.onnx}",
        f"--saveEngine={job.paths.engine}",
        "--stronglyTyped",
    ]
    if job.plugins:
        words += [f"--dynamicPlugins={plugins}", "--maxAuxStreams=0"]
    for index, profile in enumerate(job.profiles):
        words += [
            f"--profile={index}",
            f"--minShapes={_shapes(profile.smallest)}",
            f"--optShapes={_shapes(profile.largest)}",
            f"--maxShapes={_shapes(profile.largest)}",
        ]
    words += [
        f"--memPoolSize=workspace:{WORKSPACE_MIB}",
        f"--timingCacheFile={job.timing_cache}",
        "--profilingVerbosity=detailed",
        "--skipInference",
    ]
    settings = [f"{name}={shlex.quote(value)}" for name, value in environment.items()]
    return " ".join([*settings, shlex.join(words)])


def _shapes(shapes: Shapes) -> str:
    return ",".join(f"{name}:{'x'.join(map(str, shape))}" for name, shape in shapes.items())
