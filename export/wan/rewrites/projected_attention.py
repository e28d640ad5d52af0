"""Rules that make a `ProjectedAttention` of FP8 attention and the NVFP4 layers next to it."""

from __future__ import annotations

from typing import Any

import onnx_graphsurgeon as gs

from export.surgery.editing import read_plugin
from export.surgery.patterns import Found, Pattern, Rule, node, require, reshaped
from export.surgery.tensors import origin, producer
from export.wan.rewrites.context import WanContext
from export.wan.rewrites.fused_linear import output_bound, prefixed, require_one_reader
from thor_trt.contracts import ProjectedAttention

_query = node("FusedLinear", name="query", weight_format="nvfp4", norm="affine", epilogue="none")


def _pattern(mode: str, epilogue: str) -> Pattern:
    out = node("FusedLinear", weight_format="nvfp4", norm="none", epilogue=epilogue)
    attention = reshaped(node("SparseAttention", name="attention", mode=mode, precision="fp8"))

    def match(tensor: gs.Tensor, found: Found) -> None:
        out(tensor, found)
        attention(read_plugin(tensor)[1]["x"], found)
        if mode == "cross":
            _query(read_plugin(found["attention"])[1]["x"], found)

    return match


def _replace(found: Found, context: WanContext, new_ports: Found, **attributes: Any) -> None:
    root, attention = found["root"], found["attention"]
    (inner, ports), (out_op, out) = read_plugin(attention), read_plugin(root)
    op = ProjectedAttention(
        inner.heads,
        inner.mode,
        inner.epsilon,
        inner.rope_theta,
        out_op.gate_row,
        has_attended_bound=out_op.has_input_bound,
        query_block=inner.query_block,
        **attributes,
    )
    ports = out | prefixed("out_", out) | ports | new_ports
    if op.has_attended_bound:
        ports["attended_bound"] = out["input_bound"]
    context.substitute(root, context.plugin(producer(attention).name, op, ports, root.shape))


SELF_ATTENTION: Rule[WanContext] = Rule(
    "projected_self_attention",
    "FusedLinear",
    _pattern("self", "gated_residual"),
    lambda found, _: require_one_reader(found["attention"]),
    lambda found, context: _replace(found, context, {}),
)


def _check_cross(found: Found, context: WanContext) -> None:
    require_one_reader(found["attention"])
    require_one_reader(found["query"])
    query_op, query = read_plugin(found["query"])
    residual = read_plugin(found["root"])[1]["residual"]
    require(origin(residual) is origin(query["x"]), "the residual is not the query's input")
    inner, _ = read_plugin(found["attention"])
    require(query_op.epsilon == inner.epsilon, "the norms' epsilons differ")


def _replace_cross(found: Found, context: WanContext) -> None:
    query_op, query = read_plugin(found["query"])
    bound = output_bound(query, f"{producer(found['query']).name}.query_bound")
    ports = {**query, **prefixed("query_", query), "query_bound": bound}
    _replace(found, context, ports, has_input_bound=query_op.has_input_bound)


CROSS_ATTENTION = Rule(
    "projected_cross_attention",
    "FusedLinear",
    _pattern("cross", "residual"),
    _check_cross,
    _replace_cross,
)
