"""One file of rules for each plugin. Every rule leaves a graph that gives the same result."""

from export.surgery.patterns import Rule
from export.wan.rewrites import (
    fused_linear,
    linear_neighbours,
    mxfp8,
    nvfp4_split_n_ffn,
    projected_attention,
    sparse_attention,
    vsa,
)
from export.wan.rewrites.context import WanContext


def self_attention_rule(attention: str) -> Rule[WanContext]:
    modes = {"mxfp8": mxfp8.MXFP8_ATTENTION, "vsa": vsa.VSA_ATTENTION}
    return modes.get(attention, sparse_attention.SELF_ATTENTION)


def rules(attention: str) -> tuple[Rule[WanContext], ...]:
    """In order: each linear layer first becomes a bare FusedLinear, and later rules grow those."""
    return (
        fused_linear.LINEAR,
        fused_linear.PATCH_EMBEDDING,
        sparse_attention.CROSS_ATTENTION,
        self_attention_rule(attention),
        linear_neighbours.MODULATED_NORM,
        linear_neighbours.AFFINE_NORM,
        linear_neighbours.GELU,
        linear_neighbours.GATED_RESIDUAL,
        linear_neighbours.RESIDUAL,
        nvfp4_split_n_ffn.FFN,
        projected_attention.SELF_ATTENTION,
        projected_attention.CROSS_ATTENTION,
    )
