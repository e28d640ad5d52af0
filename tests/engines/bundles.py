"""One-layer bundles with a Wan transformer's inputs, and the command that builds them."""

import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tests.support import nvidia
from thor_trt.bundle.manifest import write_manifest

STAND_IN = Path(__file__).parents[1] / "support/stand_in"
CONFIG = {
    "vae_stride": [4, 8, 8],
    "patch": [1, 2, 2],
    "per_frame_timestep": False,
    "text_tokens": 512,
}


def weight(features=32, seed=0):
    """Small integers, so that products with others are exact in BF16."""
    return np.random.default_rng(seed).integers(-3, 4, (features, 16)).astype(ml_dtypes.bfloat16)


def write(folder, *, plugin=False, features=32, last_op="Identity", seed=0):
    """The layer maps each latent pixel's 16 channels to `features`."""
    nodes = [helper.make_node("Transpose", ["hidden_states"], ["x"], perm=[0, 2, 3, 4, 1])]
    matrix = weight(features, seed)
    if plugin:
        attributes = {"has_bias": 0, "plugin_version": "1", "plugin_namespace": "thor_trt"}
        ends = ["x", "weight"], ["y"]
        nodes.append(
            helper.make_node("FusedLinear", *ends, "layer", None, "thor_trt", **attributes)
        )
    else:
        nodes.append(helper.make_node("MatMul", ["x", "weight"], ["y"]))
    nodes.append(helper.make_node(last_op, ["y"], ["sample"]))
    graph = helper.make_graph(
        nodes,
        "one layer",
        [helper.make_tensor_value_info("hidden_states", TensorProto.BFLOAT16, [1, 16, *"fhw"])],
        [helper.make_tensor_value_info("sample", TensorProto.BFLOAT16, [1, *"fhw", features])],
        [numpy_helper.from_array(matrix if plugin else matrix.T, "weight")],
    )
    opsets = [helper.make_opsetid("", 22), helper.make_opsetid("thor_trt", 1)]
    part = {"onnx": "transformer.onnx", "data": "transformer.onnx.data"}
    folder.mkdir(exist_ok=True)
    (folder / part["data"]).unlink(missing_ok=True)  # ONNX would append to it.
    onnx.save(
        helper.make_model(graph, opset_imports=opsets, ir_version=10),
        folder / part["onnx"],
        save_as_external_data=True,
        location=part["data"],
        size_threshold=0,
    )
    manifest = {
        "format_version": 1,
        "model": "wan22",
        "source": {},
        "options": {"precision": "bf16", "attention": "bf16", "sparsity": 0.0, "plugins": plugin},
        "config": CONFIG,
        "parts": {"transformer": part},
        "files": {name: (folder / name).stat().st_size for name in part.values()},
    }
    write_manifest(folder, manifest)
    return folder


def command(bundle, *options):
    return [sys.executable, "-m", "engines", "build", str(bundle), *options]


def build(bundle, *options, tensorrt=STAND_IN, cwd=None, **variables):
    """`tensorrt` is a folder to put first on the path, or "rtx"."""
    if tensorrt == "rtx":
        environment = nvidia.environment(THOR_TRT_BUILDER="rtx", **variables)
    else:
        environment = nvidia.environment(tensorrt, **variables)
    return subprocess.run(
        command(bundle, *options), env=environment, cwd=cwd, capture_output=True, text=True
    )


def error_of(done):
    assert done.returncode == 2 and "Traceback" not in done.stderr, done.stdout + done.stderr
    return done.stderr


def contents(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}
