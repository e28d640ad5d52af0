"""From a Qwen text model's configuration to its graph, which serves prefill and decode."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_graphsurgeon as gs
from onnx import TensorProto

from export.qwen.config import Config
from export.qwen.derived import Derived
from export.qwen.options import Options
from export.qwen.rewrites import RULES
from export.qwen.rewrites.context import BATCH_AXIS, QwenContext
from export.qwen.tracing import layer_boundary, trace
from export.rounding.precision import Layer
from export.surgery.editing import Shape
from export.surgery.leftovers import require_count
from export.surgery.lowering import lower
from export.surgery.plan import Plan
from export.surgery.tensors import producer
from export.surgery.weights import export_plan
from thor_trt.contracts import DOMAIN
from thor_trt.errors import Error
from thor_trt.models.qwen import CANDIDATES

_FIX = "This transformers release builds the model in a new way; install the pinned one."


def build_plan(
    config: Config, options: Options, layers: Mapping[str, Layer] | None = None
) -> tuple[Plan, dict[str, Derived]]:
    """The plan, and the tensors that its recipes ask for besides the checkpoint's."""
    context = QwenContext(trace(config), config, options, layers)
    fuse(context)
    _free_sizes(context.graph)
    _select_rows(context)
    _cut_padding(context)
    _add_candidates(context)
    plan = export_plan(context.graph)
    del plan.model.opset_import[1:]
    plan.model.opset_import[0].domain = ""
    plan.model.opset_import.add(domain=DOMAIN, version=1)
    lower(plan)
    return plan, context.derived


def fuse(context: QwenContext) -> None:
    layers = context.config.layers
    attentions = sum(layer.has_attention for layer in layers)
    mlps = sum(not layer.has_experts for layer in layers)
    expected = {
        "delta_net": len(layers) - attentions,
        "attention": attentions,
        "moe": len(layers) - mlps,
        "gated_mlp": mlps,
        "residual": len(layers) + mlps,
        "head": 1,
    }
    for rule in RULES:
        require_count(rule.name, rule.apply(context.graph, context), expected[rule.name], _FIX)
    for node in context.graph.nodes:
        embeds = node.op == "Gather" and node.outputs[0].name == layer_boundary(0)
        if node.domain != DOMAIN and not embeds and node.name not in context.standard_nodes:
            raise Error(f"no plugin covers the {node.op} node {node.name}. {_FIX}")


def _free_sizes(graph: gs.Graph) -> None:
    """Nothing that is left depends on the traced batch and length."""
    for tensor in (graph.inputs[0], *(node.outputs[0] for node in graph.nodes)):
        tensor.shape = [BATCH_AXIS, "tokens", *tensor.shape[2:]]


def _select_rows(context: QwenContext) -> None:
    """Only the tokens that `logit_rows` names, counting across the batch, reach the head."""
    logits, width = context.graph.outputs[0], context.config.width
    head = producer(logits)
    rows = gs.Variable("logit_rows", TensorProto.INT32, ["rows"])
    context.graph.inputs.insert(1 + len(context.counts), rows)
    stream = head.inputs[0]
    sizes = context.integers(-1, width)
    flat = context.add("Reshape", [stream, sizes], stream.dtype, ["all_tokens", width])
    head.inputs[0] = context.add("Gather", [flat, rows], stream.dtype, ["rows", width])
    logits.shape = ["rows", context.config.vocabulary]


def _cut_padding(context: QwenContext) -> None:
    """The head may have more rows than there are tokens, and nothing after it may see them."""
    logits, tokens = context.graph.outputs[0], context.config.vocabulary
    head = producer(logits)
    if (columns := context.config.head_rows) > tokens:
        head.outputs[0] = gs.Variable("padded_logits", logits.dtype, ["rows", columns])
        start, end, axis = map(context.integers, (0, tokens, 1))
        inputs = [head.outputs[0], start, end, axis]
        context.substitute(logits, context.add("Slice", inputs, logits.dtype, logits.shape))


def _add_candidates(context: QwenContext) -> None:
    """Each row's best logits and then their ids, all in FP32, so that sampling needs one copy."""
    count = min(CANDIDATES, context.config.vocabulary)
    logits = context.cast(context.graph.outputs[0], TensorProto.FLOAT)
    inputs = [logits, context.integers(count)]
    best = context.add("TopK", inputs, TensorProto.FLOAT, ["rows", count], "best_logits", axis=1)
    ids = gs.Variable("best_ids", TensorProto.INT64, best.shape)
    producer(best).outputs.append(ids)
    halves = [best, context.cast(ids, TensorProto.FLOAT)]  # It holds integers up to 2^24.
    shape: Shape = ["rows", 2 * count]
    candidates = context.add("Concat", halves, TensorProto.FLOAT, shape, "candidates", axis=1)
    context.graph.outputs.insert(1, candidates)
