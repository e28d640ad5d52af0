"""Exports of quantised Wan checkpoints, and what their bundles hold."""

import json

import torch

import thor_trt
from export.__main__ import main
from export.wan.source.opening import open_source
from export.wan.verify.bundle import Case, random_inputs, relative_error
from export.wan.verify.upstream import run_exact
from tests.support import exports
from thor_trt.runtime.eager.backend import read_model, read_weights
from thor_trt.runtime.eager.initializers import read_inline

NVFP4_ERROR, FP8_ERROR = 0.25, 0.1  # Of the miniature's output. A misreading gives about 1.


def export(out, model, *options):
    return main(["wan22", "--no-build", "--out", str(out), "--model", str(model), *options])


def initializers(bundle):
    model = read_model(bundle / "transformer.onnx")
    inline = {x.name: read_inline(x) for x in model.graph.initializer if x.raw_data}
    return inline | read_weights(model, bundle / "transformer.onnx", "cpu")


def report(bundle):
    return json.loads((bundle / "quantisation.json").read_text())["parts"]["transformer"]


def unquantised():
    part = open_source(str(exports.checkpoint("ti2v"))).parts["transformer"]
    return part, random_inputs(part.config, Case((2, 4, 5), text_tokens=12, batch=1), True)


def error_from_unquantised(bundle):
    part, inputs = unquantised()
    sample = thor_trt.load(bundle, "reference")["transformer"](**inputs)["sample"]
    return relative_error(torch.from_numpy(sample), run_exact(part, inputs, "cpu"))


def assert_verifies(bundle, model, backend="reference"):
    assert main(["verify", str(bundle), "--model", str(model), "--backend", backend]) == 0
