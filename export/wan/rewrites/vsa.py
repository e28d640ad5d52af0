"""The rule that makes `QkNormRope`, `Vsa64Tile` and `VsaAttention` of self-attention.

diffusers has no gate, so a checkpoint's gate is the one thing that a rule adds to the graph.
"""

from __future__ import annotations

from dataclasses import replace

from export.surgery.patterns import Found, require
from export.wan.rewrites.context import WanContext
from export.wan.rewrites.qk_norm_rope import rotated_projections
from export.wan.rewrites.sparse_attention import SELF_ATTENTION, attention_name
from thor_trt.contracts import Vsa64Tile, VsaAttention
from thor_trt.models.wan_names import GATE


def _gate(found: Found, context: WanContext) -> str | None:
    block = attention_name(found).rpartition(".")[0]
    return f"{block}.{GATE}" if context.has_gate else None


def _check(found: Found, context: WanContext) -> None:
    SELF_ATTENTION.check(found, context)
    if gate := _gate(found, context):
        require(
            context.format_of(gate) == context.format_of(f"{attention_name(found)}.to_q"),
            "the gate and the query have different weight formats",
        )


def _replace(found: Found, context: WanContext) -> None:
    root, query, name = found["root"], found["query"], attention_name(found)
    heads, width, has_gate = root.shape[2], query.shape[-1], int(context.has_gate)
    x = rotated_projections(found, context, _gate(found, context))
    offsets = {"key_offset": width, "value_offset": 2 * width, "gate_offset": has_gate * 3 * width}
    tile = Vsa64Tile(heads, "fused", has_gate, **offsets)
    ports = context.packing_plugin(f"{name}.tile", tile, x)
    ports |= {"like": x, "kept_blocks": context.kept_blocks}
    op = VsaAttention(heads, context.attention, has_gate)
    context.substitute(root, context.plugin(name, op, ports, query.shape))


VSA_ATTENTION = replace(SELF_ATTENTION, name="vsa_attention", check=_check, replace=_replace)
