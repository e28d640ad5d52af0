"""The two samples that use TensorRT, as far as they go without its builder."""

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import onnx
import pytest
import torch

from tests.plugins.tensorrt.test_library import HEADER_FOLDERS, folder, lean, major  # noqa: F401
from tests.support import nvidia, trt_driver
from tests.support.host_build import ROOT
from thor_trt import definitions
from thor_trt.runtime.eager.graph_runner import GraphRunner
from thor_trt.runtime.eager.initializers import read_inline


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, **options)


@pytest.fixture
def with_trtexec(tmp_path):
    """What the sample did with a `trtexec` that echoes its arguments and gives the status 7."""
    (tmp_path / "trtexec").write_text('#!/bin/sh\necho "$@"\nexit 7\n')
    (tmp_path / "trtexec").chmod(0o755)
    built = trt_driver.built_folder(sanitize=False)
    environment = nvidia.environment(THOR_TRT_LIBRARY_DIR=built, PATH=tmp_path)
    script = ROOT / "samples/plugin_with_trtexec.py"
    return run(sys.executable, script, cwd=tmp_path, env=environment), built


def test_trtexec_gets_the_library_and_a_graph_that_does_what_it_says(with_trtexec, tmp_path):
    done, built = with_trtexec
    assert done.returncode == 7, done.stderr
    given = set(done.stdout.splitlines()[-1].split())
    assert {"--onnx=linear.onnx", f"--dynamicPlugins={built}/libthor_trt_plugins.so"} < given
    model = onnx.load(tmp_path / "linear.onnx")
    onnx.checker.check_model(model)
    weight, bias = (read_inline(tensor).float() for tensor in model.graph.initializer)
    x = torch.randn(3, 1024, generator=torch.Generator().manual_seed(0)).bfloat16()
    y = GraphRunner(model, {}, definitions.run)({"x": x})["y"]
    expected = torch.nn.functional.gelu(x.float() @ weight.T + bias, approximate="tanh")
    torch.testing.assert_close(y.float(), expected, atol=0.01, rtol=0.01)


@nvidia.needs_rtx
def test_nvidias_parser_creates_the_samples_plugin(with_trtexec, tmp_path):
    code = """
        logger = trt.Logger(trt.Logger.INTERNAL_ERROR)
        builder = trt.Builder(logger)
        builder.get_plugin_registry().load_library(sys.argv[1])
        network = builder.create_network(0)
        trt.OnnxParser(network, logger).parse_from_file(sys.argv[2])
    """
    _, built = with_trtexec
    files = built / "libtrt_spy.so", tmp_path / "linear.onnx"
    done = nvidia.python(nvidia.RTX, code, *files, SPY_TARGET=built / "libthor_trt_plugins.so")
    assert re.search("created linear .*epilogue=gelu", done.stdout)


def includes(built, headers=None):
    found = dict.fromkeys(re.findall(r"-isystem (\S+)", (built / "build.ninja").read_text()))
    return [*filter(None, [headers]), *found]


def compile_sample(paths, *options):
    flags = ["-std=c++17", "-Wall", "-Wextra", "-Werror", *(f"-isystem{path}" for path in paths)]
    done = run("c++", *flags, "samples/run_engine.cpp", *options, cwd=ROOT)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("headers", [None, *HEADER_FOLDERS], ids=["system", *HEADER_FOLDERS])
def test_run_engine_compiles(headers):
    compile_sample(includes(trt_driver.built_folder(sanitize=False), headers), "-fsyntax-only")


@nvidia.needs_lean
def test_run_engine_links_and_loads_the_plugins(folder, lean, major, tmp_path):  # noqa: F811
    runtime = Path(find_spec("tensorrt_lean_libs").origin).with_name(f"libnvinfer_lean.so.{major}")
    paths, program = includes(folder), tmp_path / "run_engine"
    search = [f"-L{Path(path).parent / name}" for path in paths for name in ("lib", "lib64")]
    libraries = [runtime, f"-Wl,-rpath,{runtime.parent}", *search, "-lcudart_static", "-ldl"]
    compile_sample(paths, *libraries, "-o", program)
    done = run(program, folder / "libthor_trt_plugins.so", tmp_path / "none.engine")
    assert (done.returncode, done.stdout) == (1, "Loaded the plugins\n")
    assert re.search("cannot (start TensorRT|open the engine)", done.stderr)  # No GPU, or one.
    assert "cannot load the plugins" in run(program, os.devnull, os.devnull).stderr
