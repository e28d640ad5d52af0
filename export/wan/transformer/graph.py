"""From a Wan transformer's configuration to its graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from onnx import TensorProto

from export.rounding.precision import Layer
from export.surgery.leftovers import require_count, require_fused
from export.surgery.lowering import lower
from export.surgery.plan import Plan
from export.surgery.tensors import downstream, onnx_type
from export.surgery.weights import Weight, export_plan
from export.wan.options import Attention, attention_arithmetic
from export.wan.rewrites import rules, self_attention_rule
from export.wan.rewrites.context import WanContext
from export.wan.transformer.tracing import CONTEXT, block_boundary, trace
from thor_trt.contracts import WeightFormat

_FIX = "This diffusers release builds Wan in a new way; install the pinned one."


def build_plan(
    config: Mapping[str, Any],
    *,
    precision: WeightFormat,
    attention: Attention,
    per_frame_timestep: bool,
    plugins: bool,
    has_gate: bool = False,
    layers: Mapping[str, Layer] | None = None,
) -> Plan:
    """`layers` overrides `precision`. Without `plugins` it is diffusers' BF16 graph regardless."""
    graph = trace(config, per_frame_timestep)
    if not plugins:
        return export_plan(graph)
    arithmetic = attention_arithmetic(attention, precision)
    format_of = weight_formats(precision, layers)
    context = WanContext(graph, config["patch_size"], format_of, arithmetic, has_gate, layers)
    fuse(context, config["num_layers"], attention)
    plan = export_plan(graph)
    lower(plan)
    return plan


def weight_formats(
    precision: WeightFormat, layers: Mapping[str, Layer] | None = None
) -> Callable[[str], WeightFormat]:
    """By layer. The embedders and the head hold few of the weights, and stay in BF16."""

    def format_of(layer: str) -> WeightFormat:
        if layers and layer in layers:
            return layers[layer].weight_format
        return precision if layer.startswith("blocks.") else "bf16"

    return format_of


def fuse(context: WanContext, blocks: int, attention: Attention = "fp8") -> None:
    graph = context.graph
    keep_time_in_fp32(context)
    outcomes = {rule.name: rule.apply(graph, context) for rule in rules(attention)}
    context.join_plugins({CONTEXT, *map(block_boundary, range(blocks + 1))})
    require_fused(graph, [context.latents, context.text], outcomes.values())
    if not context.kept_blocks.outputs:
        graph.inputs.pop()

    def blocks_with_nvfp4(*layers: str) -> int:
        formats = ({context.format_of(f"blocks.{i}.{x}") for x in layers} for i in range(blocks))
        return sum(found == {"nvfp4"} for found in formats)

    expected = {
        self_attention_rule(attention).name: blocks,
        "cross_attention": blocks,
        "nvfp4_ffn": blocks_with_nvfp4("ffn.net.0.proj", "ffn.net.2"),
    }
    if context.attention == "fp8":
        expected["projected_cross_attention"] = blocks_with_nvfp4("attn2.to_q", "attn2.to_out.0")
    if attention == context.attention == "fp8":
        expected["projected_self_attention"] = blocks_with_nvfp4("attn1.to_out.0")
    for rule, count in expected.items():
        require_count(rule, outcomes[rule], count, _FIX)


def keep_time_in_fp32(context: WanContext) -> None:
    """diffusers narrows the time MLP to BF16 halfway; the plugins take its result in FP32."""
    region = downstream([context.timestep]) - downstream([context.latents, context.text])
    for node in [node for node in context.graph.nodes if node.outputs[0].name in region]:
        for tensor in (*node.inputs, *node.outputs):
            if tensor.dtype is None or onnx_type(tensor) != TensorProto.BFLOAT16:
                continue
            if isinstance(tensor, Weight):
                tensor.retype(TensorProto.FLOAT)
            else:
                tensor.dtype = TensorProto.FLOAT
        if node.op == "Cast":
            context.bypass(node)
    context.graph.cleanup()
