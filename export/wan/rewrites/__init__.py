"""One file of rules for each plugin. Every rule leaves a graph that gives the same result."""

from export.surgery.patterns import Rule
from export.wan.rewrites import fused_linear, mxfp8, nvfp4_split_n_ffn, sparse_attention, vsa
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
        fused_linear.MODULATED_NORM,
        fused_linear.AFFINE_NORM,
        fused_linear.GELU,
        fused_linear.GATED_RESIDUAL,
        fused_linear.RESIDUAL,
        nvfp4_split_n_ffn.FFN,
    )
