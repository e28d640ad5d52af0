"""The rule that makes `QkNormRope`, `Mxfp8Pack` and `Mxfp8Attention` of self-attention."""

from __future__ import annotations

from dataclasses import replace

from export.surgery.patterns import Found
from export.wan.rewrites.context import WanContext
from export.wan.rewrites.qk_norm_rope import rotated_projections
from export.wan.rewrites.sparse_attention import SELF_ATTENTION, attention_name
from thor_trt.contracts import Mxfp8Attention, Mxfp8Pack


def _replace(found: Found, context: WanContext) -> None:
    root, query, name = found["root"], found["query"], attention_name(found)
    heads, width = root.shape[2], query.shape[-1]
    x = rotated_projections(found, context)
    pack = Mxfp8Pack(heads, key_offset=width, value_offset=2 * width)
    ports = context.packing_plugin(f"{name}.pack", pack, x) | {"like": x}
    context.substitute(root, context.plugin(name, Mxfp8Attention(heads), ports, query.shape))


MXFP8_ATTENTION = replace(SELF_ATTENTION, name="mxfp8_attention", replace=_replace)
