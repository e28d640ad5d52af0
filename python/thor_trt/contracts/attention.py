"""Wan's attention over blocks of consecutive tokens."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from thor_trt.contracts.ports import Ports, Shape
from thor_trt.errors import Error

HEAD_WIDTH = 128
QUERY_BLOCK = 256
KEY_BLOCK = 128


@dataclass(frozen=True)
class SparseAttention:
    """RMS norm of Q and K across all heads, then attention with heads of 128.

    Attributes:
        heads: At most 64.
        mode: `self`: Q and K get 3D RoPE, and each block of 256 queries attends to the blocks of
            128 keys whose means have the largest product with its own. `cross`: dense, no RoPE.
        precision: Of the products.
        query_offset, key_offset, value_offset: The first column of each, a multiple of 8.
        epsilon: Of the norms.
        output_blocks: Only in mode `self`.

    Inputs:
        x [B, ..., C]: `self`: Q, K and V over the token axes F, H, W. `cross`: Q.
        context [B, T, D]: K and V.
        query_gain, key_gain [heads * 128]
        kept_blocks [1]: The key blocks for each query block; 0 or less keeps all.

    Outputs:
        y [B, ..., heads * 128]
        blocks [B, heads, M, N]: For each of M query blocks, its choice among N key blocks:
            ascending, and padded with -1.
    """

    heads: int = 1
    mode: Literal["self", "cross"] = "self"
    precision: Literal["fp8", "bf16"] = "fp8"
    query_offset: int = 0
    key_offset: int = 0
    value_offset: int = 0
    epsilon: float = 1e-6
    rope_theta: float = 10000.0
    output_blocks: int = 0

    def inputs(self) -> Ports:
        gains: Ports = {"query_gain": "bfloat16", "key_gain": "bfloat16"}
        if self.mode == "cross":
            return {"x": "bfloat16", "context": "bfloat16", **gains}
        return {"x": "bfloat16", **gains, "kept_blocks": "int32"}

    def outputs(self) -> Ports:
        return {"y": "bfloat16", "blocks": "int32"} if self.output_blocks else {"y": "bfloat16"}

    def output_shapes(self, shapes: Mapping[str, Shape]) -> list[Shape]:
        batch, *grid, _ = shapes["x"]
        result = [(batch, *grid, self.heads * HEAD_WIDTH)]
        if self.output_blocks:
            tokens = math.prod(grid)
            result.append((batch, self.heads, -(-tokens // QUERY_BLOCK), -(-tokens // KEY_BLOCK)))
        return result


@dataclass(frozen=True)
class QkNormRope:
    """The norm and RoPE of `SparseAttention` alone. The attributes mean the same.

    Inputs:
        x [B, F, H, W, C]: Q's and K's columns must not overlap.
        query_gain, key_gain [heads * 128]

    Outputs:
        y [B, F, H, W, C]: x, with Q's and K's columns replaced.
    """

    heads: int = 1
    query_offset: int = 0
    key_offset: int = 0
    epsilon: float = 1e-6
    rope_theta: float = 10000.0

    def inputs(self) -> Ports:
        return {"x": "bfloat16", "query_gain": "bfloat16", "key_gain": "bfloat16"}

    def outputs(self) -> Ports:
        return {"y": "bfloat16"}

    def output_shapes(self, shapes: Mapping[str, Shape]) -> list[Shape]:
        return [shapes["x"]]


def check_sparsity(sparsity: float) -> None:
    if not 0 <= sparsity < 1:
        raise Error(f"sparsity is {sparsity}; use a value from 0 (dense) up to, but not, 1.")


def kept_blocks(tokens: int, sparsity: float) -> int:
    """The `kept_blocks` input for a sparsity, rounded as the sparse checkpoints were trained."""
    check_sparsity(sparsity)
    if sparsity == 0:
        return 0
    return max(1, int((1 - sparsity) * -(-tokens // KEY_BLOCK)))
