"""Each op in plain PyTorch. These are the specifications that the kernels are tested against."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import Tensor

from thor_trt.contracts import FusedLinear, Nvfp4SplitNFfn, Op, SparseAttention
from thor_trt.definitions.fused_linear import fused_linear
from thor_trt.definitions.nvfp4_split_n_ffn import nvfp4_split_n_ffn
from thor_trt.definitions.sparse_attention import sparse_attention

_DEFINITIONS: dict[type[Op], Callable[..., list[Tensor]]] = {
    FusedLinear: fused_linear,
    Nvfp4SplitNFfn: nvfp4_split_n_ffn,
    SparseAttention: sparse_attention,
}


def run(op: Op, inputs: Sequence[Tensor], arithmetic: str | None = None) -> list[Tensor]:
    """The outputs of `op` for `inputs` in the contract's order, on the inputs' device.

    `arithmetic` is a tactic's (see docs/plugins.md), or "exact" to leave activations unrounded.
    The default is Thor's.
    """
    return _DEFINITIONS[type(op)](op, dict(zip(op.inputs(), inputs, strict=True)), arithmetic)
