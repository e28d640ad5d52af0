"""Puts the stand-in TensorRT, and on a CPU the fake CUDA runtime, into this process."""

import functools
import math
import os
import shutil
import subprocess
import sys

from engines import build, builder, planning, preflight
from engines.__main__ import main
from tests.support.fake_cuda import FakeCuda
from tests.support.stand_in import tensorrt
from thor_trt import library
from thor_trt.machine import gpu_driver
from thor_trt.runtime.trt import device


def plugin_library(folder):
    """The stand-in computes without it, so it need only say which TensorRT it is for."""
    path = folder / "libthor_trt_plugins.so"
    source = b"int thor_trt_tensorrt_major(void) { return 10; }"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", path], input=source, check=True)
    return path


def install(patch, plugins, *, fake_cuda=True):
    """Gives the fake runtime, if there is one. Every part counts as large."""
    find = library.find
    patch.setattr(library, "find", lambda kind: plugins if kind == "plugins" else find(kind))
    patch.setitem(sys.modules, "tensorrt", tensorrt)
    patch.setattr(planning, "LARGE_PART_BYTES", 1)
    patch.setattr(preflight, "check_tactics", lambda ops, allow_portable: None)
    patch.setattr(preflight, "failed_tactics", lambda ops: [])
    patch.setattr(build, "_try_block", lambda job, name, version: None)
    patch.setattr(build, "_run_builder", _build_here)
    tensorrt.get_plugin_registry.cache_clear()
    device.open_device.cache_clear()
    if not fake_cuda:
        return None
    cuda = FakeCuda()
    patch.setitem(sys.modules, "cuda.bindings.runtime", cuda)
    patch.setattr("thor_trt.runtime.trt.backend.Launch", functools.partial(_launch, cuda))
    patch.setattr(gpu_driver, "first_gpu", lambda: gpu_driver.Gpu("Fake (sm_110)", False))
    return cuda


def _launch(cuda, op, shapes):
    if os.environ.get("STAND_IN") != "zeros":
        from tests.support.stand_in.tensorrt.computing import launch_on_cpu

        return launch_on_cpu(cuda, op, shapes)

    def end_with_one_token(addresses):  # It needs no torch.
        ports = zip((*op.inputs(), *op.outputs()), addresses, shapes, strict=True)
        for port, address, shape in list(ports)[len(op.inputs()) :]:
            cuda.memory(address, 4 * math.prod(shape)).view("i4").fill(port == "counts")

    def launch(addresses, workspace, stream):
        cuda.enqueue(stream, lambda: end_with_one_token(addresses))

    launch.workspace_bytes = 0
    return launch


def with_engines(bundle, folder, *options):
    shutil.copytree(bundle, folder)
    assert main(["build", os.fspath(folder), *options]) == 0
    tensorrt.get_plugin_registry.cache_clear()  # As in a new process.
    return folder


def _build_here(job, scratch, version):
    builder.build_engine(tensorrt, job, scratch)
    return 0
