"""The definition of `ProjectedAttention`."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from thor_trt import formats
from thor_trt.contracts import HEAD_WIDTH, ProjectedAttention, SparseAttention
from thor_trt.definitions.matmul import (
    SMALLEST_BOUND,
    layer_norm,
    linear,
    modulation_row,
    quantise_rows,
)
from thor_trt.definitions.sparse_attention import sparse_attention

_NVFP4_MAX = formats.E4M3_MAX * formats.E2M1_MAX


def inner_attention(op: ProjectedAttention) -> SparseAttention:
    width = op.heads * HEAD_WIDTH
    key_offset = width if op.mode == "self" else 0
    offsets = 0, key_offset, key_offset + width
    return SparseAttention(
        op.heads, op.mode, "fp8", *offsets, op.epsilon, op.rope_theta, query_block=op.query_block
    )


def queries(op: ProjectedAttention, tensors: Mapping[str, Tensor], arithmetic: str) -> Tensor:
    """Of cross-attention, before their norm. In `w4a4` the GEMM writes them in E4M3."""
    x = layer_norm(tensors["x"], op.epsilon) * tensors["norm_weight"] + tensors["norm_bias"]
    q = linear(x, tensors, "nvfp4", arithmetic, "query_", tensors.get("input_bound"))
    if arithmetic != "w4a4":
        return q.bfloat16()
    row_norm, largest_bias = tensors["query_bound"]  # Cauchy-Schwarz.
    return quantise_rows(q, "w8a8", x.norm(dim=-1, keepdim=True) * row_norm + largest_bias)


def project_out(
    op: ProjectedAttention, tensors: Mapping[str, Tensor], attended: Tensor, arithmetic: str
) -> Tensor:
    """In `w4a4` a row's global scale is a power of two, so kernels can settle it afterwards."""
    attended, bound = attended.float(), tensors.get("attended_bound")
    if bound is None and arithmetic == "w4a4":
        scale = attended.abs().amax(-1).clamp(min=SMALLEST_BOUND) * (1 / _NVFP4_MAX)
        bound = scale / torch.frexp(scale).mantissa * _NVFP4_MAX
    y = linear(attended, tensors, "nvfp4", arithmetic, "out_", bound)
    if op.mode == "cross":
        return (tensors["x"] + y).bfloat16()
    return (tensors["residual"] + modulation_row(tensors, op.gate_row) * y).bfloat16()


def projected_attention(
    op: ProjectedAttention, tensors: Mapping[str, Tensor], arithmetic: str | None
) -> list[Tensor]:
    arithmetic = arithmetic or "w4a4"
    x = queries(op, tensors, arithmetic) if op.mode == "cross" else tensors["x"]
    inner = "exact" if arithmetic == "exact" else "fp8"
    (attended,) = sparse_attention(inner_attention(op), {**tensors, "x": x}, inner)
    return [project_out(op, tensors, attended, arithmetic)]
