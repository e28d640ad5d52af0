"""The miniature's graph part of the way through the surgery, and a way to run it."""

import functools
import tempfile
from pathlib import Path

import torch

from export.output.writer import write_part
from export.surgery.weights import export_plan
from export.wan.rewrites import rules
from export.wan.rewrites.context import WanContext
from export.wan.source import miniature
from export.wan.source.part import Part
from export.wan.source.shapes import tensor_shapes
from export.wan.transformer.graph import keep_time_in_fp32, weight_formats
from export.wan.transformer.tracing import trace
from export.wan.verify.bundle import Case, random_inputs
from thor_trt import definitions
from thor_trt.runtime.eager.backend import read_model, read_weights
from thor_trt.runtime.eager.graph_runner import GraphRunner

CASE = Case((2, 3, 4), text_tokens=7, batch=1)


def part(variant="t2v", blocks=1):
    config = miniature.VARIANTS[variant].config(num_layers=blocks)
    return Part(config, miniature.RandomWeights(tensor_shapes(config), "transformer", 0))


def traced(variant="t2v", blocks=1, format_of=None, attention="bf16"):
    config = part(variant, blocks).config
    graph = trace(config, variant == "ti2v")
    return WanContext(graph, config["patch_size"], format_of or weight_formats("bf16"), attention)


def before(rule, variant="t2v", format_of=None):
    """One block, with the rules in front of `rule` applied."""
    attention = "fp8" if rule.name.startswith("projected_") else "bf16"
    context = traced(variant, format_of=format_of, attention=attention)
    keep_time_in_fp32(context)
    order = rules(rule.name.removesuffix("_attention"))
    for earlier in order[: order.index(rule)]:
        earlier.apply(context.graph, context)
    return context


def filled(plan, source):
    """The model and its weights, as a bundle holds them."""
    with tempfile.TemporaryDirectory() as folder:
        files = write_part(Path(folder), "part", plan, source.weights, lambda count: None)
        path = Path(folder, files["onnx"])
        model = read_model(path)
        return model, read_weights(model, path, "cpu")


def inputs(variant="t2v"):
    """For diffusers, and for the graph."""
    theirs = random_inputs(part(variant).config, CASE, variant == "ti2v")
    ours = dict(theirs)
    if variant == "ti2v":
        ours["timestep"] = theirs["timestep"].view(1, CASE.grid[0], -1)[..., 0]
    return theirs, ours


def run(graph, variant="t2v", blocks=1):
    """The plugins leave their activations unrounded, so only BF16 storage adds noise."""
    model, weights = filled(export_plan(graph), part(variant, blocks))
    runner = GraphRunner(model, weights, functools.partial(definitions.run, arithmetic="exact"))
    dense = {"kept_blocks": torch.zeros(1, dtype=torch.int32)}
    return runner(inputs(variant)[1] | dense)["sample"]
