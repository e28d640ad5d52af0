"""Dense attention on operands in cuDNN's MXFP8 layouts."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from thor_trt.contracts.attention import ATTENTION_LIMITS, HEAD_WIDTH
from thor_trt.contracts.base import Contract, Limits, Ports, Shape, Shapes, ceil_div, count_tokens

MX_BLOCK = 32
MX_TOKEN_PADDING = 128

_PACKED: Ports = {
    f"{operand}{part}": "int8" for operand in ("query", "key", "value") for part in ("", "_scales")
}


@dataclass(frozen=True)
class Mxfp8Pack(Contract):
    """BF16 Q, K and V to E4M3, with a power-of-two scale for each 32 values, in cuDNN's layouts.

    Attributes:
        source: Whether the operands are columns of `x`, or tensors of their own.
        query_offset, key_offset, value_offset: The first column of each in `x`, a multiple of 8.

    Inputs:
        x [B, ..., C]: With S tokens on its middle axes.
        q, k, v [B, S, heads, 128]

    Outputs:
        query, key [B, heads, P, 128]: P is S rounded up to 128. Padding is zero.
        query_scales, key_scales [B, heads, P, 4]: Along the head; swizzled.
        value [B, heads, S, 128]
        value_scales [B, heads, P / 32, 128]: Along the sequence; swizzled.
    """

    heads: int = 1
    source: Literal["fused", "strided"] = "fused"
    query_offset: int = 0
    key_offset: int = 0
    value_offset: int = 0

    def inputs(self) -> Ports:
        names = ("x",) if self.source == "fused" else ("q", "k", "v")
        return dict.fromkeys(names, "bfloat16")

    def outputs(self) -> Ports:
        return dict(_PACKED)

    def output_shapes(self, shapes: Shapes) -> list[Shape]:
        batch, *grid = shapes["x"][:-1] if self.source == "fused" else shapes["q"][:2]
        tokens, heads = math.prod(grid), (batch, self.heads)
        padded = ceil_div(tokens, MX_TOKEN_PADDING) * MX_TOKEN_PADDING
        along_head = [(*heads, padded, HEAD_WIDTH), (*heads, padded, HEAD_WIDTH // MX_BLOCK)]
        along_sequence = [(*heads, tokens, HEAD_WIDTH), (*heads, padded // MX_BLOCK, HEAD_WIDTH)]
        return [*along_head, *along_head, *along_sequence]

    def limits(self) -> Limits:
        return ATTENTION_LIMITS


@dataclass(frozen=True)
class Mxfp8Attention(Contract):
    """Dense attention on `Mxfp8Pack`'s outputs.

    Inputs:
        query, key [B, heads, P, 128]
        query_scales, key_scales [B, heads, P, 4]
        value [B, heads, S, 128]
        value_scales [B, heads, P / 32, 128]
        like [B, ..., C]: Only its shape is read, for the token axes.

    Outputs:
        y [B, ..., heads * 128]
    """

    heads: int = 1

    def inputs(self) -> Ports:
        return {**_PACKED, "like": "bfloat16"}

    def output_shapes(self, shapes: Shapes) -> list[Shape]:
        return [(*shapes["like"][:-1], self.heads * HEAD_WIDTH)]

    def flops(self, shapes: Shapes, kept_blocks: int = 0) -> int:
        return 4 * math.prod(shapes["value"]) * count_tokens(shapes["like"])

    def limits(self) -> Limits:
        return ATTENTION_LIMITS
