"""The start of the self-attention modes that take Q and K already normalised and rotated."""

from __future__ import annotations

import onnx_graphsurgeon as gs

from export.surgery.patterns import Found
from export.wan.rewrites.context import WanContext
from export.wan.rewrites.sparse_attention import attention_name, join_projections, norm_epsilon
from thor_trt.contracts import QkNormRope


def rotated_projections(found: Found, context: WanContext, gate: str | None = None) -> gs.Variable:
    """Q, K, V and any `gate` layer's output side by side, for a match of self-attention."""
    x = join_projections(found, context, ("query", "key", "value"), gate)
    op = QkNormRope(
        heads=found["root"].shape[2],
        key_offset=found["query"].shape[-1],
        epsilon=norm_epsilon(found, "query"),
    )
    return context.plugin(f"{attention_name(found)}.norm_rope", op, found | {"x": x}, x.shape)
