"""Dense attention on operands in cuDNN's MXFP8 layouts."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from thor_trt.contracts.attention import HEAD_WIDTH
from thor_trt.contracts.ports import Ports, Shape

MX_BLOCK = 32
MX_TOKEN_PADDING = 128

_PACKED: Ports = {
    f"{operand}{part}": "int8" for operand in ("query", "key", "value") for part in ("", "_scales")
}


@dataclass(frozen=True)
class Mxfp8Pack:
    """BF16 Q, K and V to E4M3, with a power-of-two scale for each 32 values.

    source "fused": they are columns of `x` [B, ..., C]. source "strided": each is
    [B, S, heads, 128] with any strides. With P being S rounded up to 128, the outputs are `query`
    and `key` [B, heads, P, 128], scaled along the head by swizzled [B, heads, P, 4], and `value`
    [B, heads, S, 128], scaled along the sequence by swizzled [B, heads, P / 32, 128].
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

    def output_shapes(self, shapes: Mapping[str, Shape]) -> list[Shape]:
        batch, *grid = shapes["x"][:-1] if self.source == "fused" else shapes["q"][:2]
        tokens, heads = math.prod(grid), (batch, self.heads)
        padded = -(-tokens // MX_TOKEN_PADDING) * MX_TOKEN_PADDING
        along_head = [(*heads, padded, HEAD_WIDTH), (*heads, padded, HEAD_WIDTH // MX_BLOCK)]
        along_sequence = [(*heads, tokens, HEAD_WIDTH), (*heads, padded // MX_BLOCK, HEAD_WIDTH)]
        return [*along_head, *along_head, *along_sequence]


@dataclass(frozen=True)
class Mxfp8Attention:
    """Dense attention on `Mxfp8Pack`'s outputs.

    Only the shape of `like` [B, ..., C] is read: `y` is [B, ..., heads * 128].
    """

    heads: int = 1

    def inputs(self) -> Ports:
        return {**_PACKED, "like": "bfloat16"}

    def outputs(self) -> Ports:
        return {"y": "bfloat16"}

    def output_shapes(self, shapes: Mapping[str, Shape]) -> list[Shape]:
        return [(*shapes["like"][:-1], self.heads * HEAD_WIDTH)]
