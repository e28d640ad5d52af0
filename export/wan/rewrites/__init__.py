"""One file of rules for each plugin. Every rule leaves a graph that gives the same result."""

from export.wan.rewrites import fused_linear, nvfp4_split_n_ffn, sparse_attention

# Each linear layer first becomes a bare FusedLinear, and later rules grow those.
RULES = (
    fused_linear.LINEAR,
    fused_linear.PATCH_EMBEDDING,
    sparse_attention.CROSS_ATTENTION,
    sparse_attention.SELF_ATTENTION,
    fused_linear.MODULATED_NORM,
    fused_linear.AFFINE_NORM,
    fused_linear.GELU,
    fused_linear.GATED_RESIDUAL,
    fused_linear.RESIDUAL,
    nvfp4_split_n_ffn.FFN,
)
