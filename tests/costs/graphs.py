"""Graphs to count: one block of A14B, and the shared miniatures."""

import functools

from export.wan.source.config import DEFAULTS
from export.wan.transformer.graph import build_plan
from tests.support import exports, qwen_models
from thor_trt.bundle.manifest import read_manifest
from thor_trt.bundle.onnx_files import read_model
from thor_trt.costs.steps import steps

VIDEO = {"size": (832, 480), "frames": 81}
BUNDLES = {
    "nvfp4": lambda: exports.bundle("t2v", "--precision", "nvfp4"),
    "bf16": lambda: exports.bundle("t2v", "--precision", "bf16"),
    "vsa": lambda: exports.bundle("fastwan", "--precision", "nvfp4", "--attention", "vsa"),
    "mxfp8": lambda: exports.bundle("ti2v", "--attention", "mxfp8"),
    "qwen": lambda: qwen_models.bundle("next", *qwen_models.NVFP4),
    "qwen-bf16": lambda: qwen_models.bundle("next", *qwen_models.BF16),
}


def miniature(name):
    """The main graph and its steps."""
    folder = BUNDLES[name]()
    part, sizes = ("decoder", {}) if name.startswith("qwen") else ("transformer", VIDEO)
    model = read_model(folder / f"{part}.onnx")
    return model, steps(read_manifest(folder), part, model, sizes)


@functools.cache
def a14b():
    options = {"precision": "nvfp4", "attention": "fp8", "per_frame_timestep": False}
    model = build_plan({**DEFAULTS, "num_layers": 1}, **options, plugins=True).model
    for tensor in model.graph.initializer:
        if not tensor.raw_data:  # A plan's weights are not filled in.
            tensor.data_location = tensor.EXTERNAL
    return model


def a14b_step(sizes=VIDEO):
    """A miniature's manifest serves, since it has A14B's strides and patches."""
    manifest = read_manifest(BUNDLES["nvfp4"]())
    manifest["config"]["text_tokens"] = 512
    (step,) = steps(manifest, "transformer", a14b(), sizes)
    return step
