"""The trtexec commands that build and time the same engines, in a folder beside the bundle."""

from __future__ import annotations

import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path

from engines import toolchain
from engines.job import Job
from thor_trt import library
from thor_trt.bundle.onnx_files import ports, read_model
from thor_trt.errors import Error, amount
from thor_trt.models.description import Shapes
from thor_trt.runtime.trt.network import TIMING_ITERATIONS, WORKSPACE_MIB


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
            plugins = str(library.find("plugins").absolute())
        except Error:
            lines.append(f"# {plugins} is not built here; put its path on Thor in its place.")
    for job in jobs:
        # The backend refuses an engine from trtexec, so none may take the place of the bundle's.
        folder = Path(f"{job.paths.engine.parent.resolve()}.trtexec")
        values = _integer_inputs(job)
        steps = [shlex.join([*command, str(folder)]) for command in (["mkdir", "-p"], ["cd"])]
        steps += [_write_inputs(values)] if values else []
        steps.append(_command(job, version, plugins, folder, list(values)))
        lines += [
            f"# `engines build` needs {amount(job.memory_bytes)} of memory or more, with "
            f"{job.describe_weights()}. trtexec embeds them all.",
            f"({' && '.join(steps)})",
        ]
    return "\n".join(lines)


def _integer_inputs(job: Job) -> dict[str, str]:
    """A NumPy expression for each, at the shapes that trtexec times.

    Its own random integers would ask for any sparsity, length or position, or index past a table.
    """
    graph = read_model(job.paths.onnx, as_stored=True).graph
    inputs = {name: port for name, port in ports(graph.input).items() if port.dtype.kind == "i"}
    tuned = job.profiles[0].optimum if job.profiles else {}
    rows = {tensor.name: tensor.dims[0] for tensor in graph.initializer if tensor.dims}
    expressions = {}
    for name, port in inputs.items():
        tables = [rows[x.input[0]] for x in graph.node if name in x.input and x.input[0] in rows]
        # Indices differ, since equal tokens would all go to the same experts.
        value = job.typical_values.get(name, range(min(tables)) if tables else 0)
        shape = tuned.get(name, port.shape)
        expressions[name] = (
            f'np.resize(np.arange({len(value)}, dtype="{port.dtype}"), {shape})'
            if isinstance(value, range)
            else f'np.full({shape}, {value}, "{port.dtype}")'
        )
    return expressions


def _write_inputs(values: dict[str, str]) -> str:
    writes = [f'{value}.tofile("{index}.bin")' for index, value in enumerate(values.values())]
    return shlex.join(["python", "-c", "; ".join(["import numpy as np", *writes])])


def _command(
    job: Job, version: toolchain.Version, plugins: str, folder: Path, given: Sequence[str]
) -> str:
    # JetPack does not put trtexec on the PATH.
    program = shutil.which("trtexec", path="/usr/src/tensorrt/bin") or "trtexec"
    environment = toolchain.compiler_environment(version)
    words = [
        program,
        f"--onnx={job.paths.onnx}",
        f"--saveEngine={folder / job.paths.engine.name}",
        "--stronglyTyped",
    ]
    if job.plugins:
        words += [f"--dynamicPlugins={plugins}", "--maxAuxStreams=0"]
    for index, profile in enumerate(job.profiles):
        words += [
            f"--profile={index}",
            f"--minShapes={_shapes(profile.smallest)}",
            f"--optShapes={_shapes(profile.optimum)}",
            f"--maxShapes={_shapes(profile.largest)}",
        ]
    words += [
        f"--memPoolSize=workspace:{WORKSPACE_MIB}",
        f"--avgTiming={TIMING_ITERATIONS}",
        f"--timingCacheFile={folder / job.timing_cache.name}",
        "--profilingVerbosity=detailed",
    ]
    if given:  # By relative paths, since this option cannot take a comma or a colon in one.
        files = (f"{name}:{index}.bin" for index, name in enumerate(given))
        words.append(f"--loadInputs={','.join(files)}")
    settings = [f"{name}={shlex.quote(value)}" for name, value in environment.items()]
    return " ".join([*settings, shlex.join(words)])


def _shapes(shapes: Shapes) -> str:
    return ",".join(f"{name}:{'x'.join(map(str, shape))}" for name, shape in shapes.items())
