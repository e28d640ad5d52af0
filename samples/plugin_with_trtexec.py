"""Writes a graph of one plugin node, and has trtexec build and time it.

    python samples/plugin_with_trtexec.py

Without trtexec it prints the command. docs/reference/plugins/reference.md lists the other ops.
"""

import shlex
import shutil
import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from thor_trt import Error, library

ROWS, WIDTH = 4096, 1024

# y = gelu(x @ weight.T + bias). TensorRT finds the plugin by its type, version and namespace.
node = helper.make_node(
    "FusedLinear",
    ["x", "weight", "bias"],
    ["y"],
    name="linear",
    domain="thor_trt",
    plugin_namespace="thor_trt",
    plugin_version="1",
    weight_format="bf16",
    epilogue="gelu",
)
generator = np.random.default_rng(0)
weights = [
    numpy_helper.from_array(generator.normal(0, 0.03, shape).astype(ml_dtypes.bfloat16), name)
    for name, shape in {"weight": (WIDTH, WIDTH), "bias": (WIDTH,)}.items()
]
x, y = (helper.make_tensor_value_info(name, TensorProto.BFLOAT16, [ROWS, WIDTH]) for name in "xy")
graph = helper.make_graph([node], "one plugin", [x], [y], weights)
opsets = [helper.make_opsetid("", 22), helper.make_opsetid("thor_trt", 1)]
onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), "linear.onnx")

try:
    plugins = library.find("plugins")
except Error as error:
    sys.exit(f"Wrote linear.onnx, but {error}")
# JetPack does not put trtexec on the PATH.
trtexec = shutil.which("trtexec") or shutil.which("/usr/src/tensorrt/bin/trtexec")
options = ["--onnx=linear.onnx", "--stronglyTyped", f"--dynamicPlugins={plugins}", "--dumpProfile"]
print(shlex.join([trtexec or "trtexec", *options]), flush=True)
if trtexec:
    sys.exit(subprocess.run([trtexec, *options]).returncode)
