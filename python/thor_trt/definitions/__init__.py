"""Each op in plain PyTorch. These are the specifications that the kernels are tested against."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import Tensor

from thor_trt import contracts
from thor_trt.definitions import (
    fp8_dual_gemm,
    fused_linear,
    fused_moe,
    gated_attention,
    gated_delta_net,
    mxfp8,
    nvfp4_split_n_ffn,
    projected_attention,
    qk_norm_rope,
    sparse_attention,
    vsa,
)

_DEFINITIONS: dict[type[contracts.Op], Callable[..., list[Tensor]]] = {
    contracts.FusedLinear: fused_linear.fused_linear,
    contracts.Nvfp4SplitNFfn: nvfp4_split_n_ffn.nvfp4_split_n_ffn,
    contracts.SparseAttention: sparse_attention.sparse_attention,
    contracts.ProjectedAttention: projected_attention.projected_attention,
    contracts.QkNormRope: qk_norm_rope.qk_norm_rope,
    contracts.Mxfp8Pack: mxfp8.mxfp8_pack,
    contracts.Mxfp8Attention: mxfp8.mxfp8_attention,
    contracts.Vsa64Tile: vsa.vsa64_tile,
    contracts.VsaAttention: vsa.vsa_attention,
    contracts.GatedDeltaNet: gated_delta_net.gated_delta_net,
    contracts.GatedAttention: gated_attention.gated_attention,
    contracts.FusedMoe: fused_moe.fused_moe,
    contracts.Fp8DualGemm: fp8_dual_gemm.fp8_dual_gemm,
}


def run(op: contracts.Op, inputs: Sequence[Tensor], arithmetic: str | None = None) -> list[Tensor]:
    """The outputs of `op` for `inputs` in the contract's order, on the inputs' device.

    `arithmetic` is a tactic's (docs/reference/plugins.md), or "exact" for unrounded activations.
    The default is Thor's.
    """
    return _DEFINITIONS[type(op)](op, dict(zip(op.inputs(), inputs, strict=True)), arithmetic)
