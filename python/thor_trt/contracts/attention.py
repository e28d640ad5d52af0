"""Wan's attention over blocks of consecutive tokens."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from thor_trt.contracts.base import (
    Contract,
    Limit,
    Limits,
    Ports,
    Shape,
    Shapes,
    ceil_div,
    count_tokens,
)
from thor_trt.errors import Error

HEAD_WIDTH = 128
QUERY_BLOCK = 128  # What export chooses.
KEY_BLOCK = 128

ATTENTION_LIMITS = {"heads": Limit(64), "B": Limit(1023), "tokens": Limit(2**18)}


@dataclass(frozen=True)
class SparseAttention(Contract):
    """RMS norm of Q and K across all heads, then attention with heads of 128.

    Attributes:
        mode: `self`: Q and K get 3D RoPE, and each block of queries attends to the blocks of
            128 keys whose means have the largest product with its own. `cross`: dense, no RoPE.
        precision: Of the products. With `fp8`, Q and K are INT8.
        query_offset, key_offset, value_offset: The first column of each, a multiple of 8.
        epsilon: Of the norms.
        output_blocks: Only in mode `self`.
        query_block: The queries in a block, 128 or 256. Export sets 128, which keeps more of the
            keys that matter.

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
    query_block: int = 256

    def inputs(self) -> Ports:
        gains: Ports = {"query_gain": "bfloat16", "key_gain": "bfloat16"}
        if self.mode == "cross":
            return {"x": "bfloat16", "context": "bfloat16", **gains}
        return {"x": "bfloat16", **gains, "kept_blocks": "int32"}

    def outputs(self) -> Ports:
        return {"y": "bfloat16", "blocks": "int32"} if self.output_blocks else {"y": "bfloat16"}

    def output_shapes(self, shapes: Shapes) -> list[Shape]:
        batch, *grid, _ = shapes["x"]
        result = [(batch, *grid, self.heads * HEAD_WIDTH)]
        if self.output_blocks:
            tokens = math.prod(grid)
            result.append((batch, self.heads, *count_blocks(tokens, self.query_block)))
        return result

    def flops(self, shapes: Shapes, kept_blocks: int = 0) -> int:
        tokens = count_tokens(shapes["x"])
        if self.mode == "cross":
            products = 2 * tokens * shapes["context"][1]
        else:  # Each pair of blocks also gets a score.
            keys = min(tokens, kept_blocks * KEY_BLOCK) if kept_blocks > 0 else tokens
            products = 2 * tokens * keys + math.prod(count_blocks(tokens, self.query_block))
        return 2 * shapes["x"][0] * self.heads * HEAD_WIDTH * products

    def limits(self) -> Limits:
        return ATTENTION_LIMITS


@dataclass(frozen=True)
class QkNormRope(Contract):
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

    def limits(self) -> Limits:
        return ATTENTION_LIMITS


def count_blocks(tokens: int, query_block: int) -> tuple[int, int]:
    """Of queries, and of keys."""
    return ceil_div(tokens, query_block), ceil_div(tokens, KEY_BLOCK)


def check_sparsity(sparsity: float) -> None:
    if not 0 <= sparsity < 1:
        raise Error(f"sparsity is {sparsity}; use a value from 0 (dense) up to, but not, 1.")


def kept_blocks(tokens: int, sparsity: float) -> int:
    """The `kept_blocks` input for a sparsity, rounded as the sparse checkpoints were trained."""
    check_sparsity(sparsity)
    if sparsity == 0:
        return 0
    return max(1, int((1 - sparsity) * ceil_div(tokens, KEY_BLOCK)))
