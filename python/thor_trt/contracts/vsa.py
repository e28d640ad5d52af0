"""Video sparse attention (VSA), over tiles of 4x4x4 tokens."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from thor_trt.contracts.attention import ATTENTION_LIMITS, HEAD_WIDTH, check_sparsity
from thor_trt.contracts.base import Contract, Limit, Limits, Ports, Shape, Shapes, ceil_div

TILE_EDGE = 4
TILE_SLOTS = TILE_EDGE**3

# So many tiles hold fewer tokens than attention takes.
_LIMITS = {"heads": ATTENTION_LIMITS["heads"], "B": ATTENTION_LIMITS["B"], "tiles": Limit(3072)}


def count_tiles(grid: Sequence[int]) -> int:
    return math.prod(ceil_div(size, TILE_EDGE) for size in grid)


def kept_tiles(grid: Sequence[int], sparsity: float) -> int:
    """The `kept_blocks` input for a sparsity, rounded up as the VSA checkpoints were trained."""
    check_sparsity(sparsity)
    return math.ceil((1 - sparsity) * count_tiles(grid)) if sparsity else 0


def _tiled(has_gate: int) -> Ports:
    return dict.fromkeys(("query", "key", "value", "gate")[: 4 if has_gate else 3], "bfloat16")


@dataclass(frozen=True)
class Vsa64Tile(Contract):
    """Gathers Q, K, V and the gate into tiles of 4x4x4 tokens.

    A tile has 64 slots: its tokens in their own order, then zeros.

    Attributes:
        source: Whether the operands are columns of `x`, or tensors of their own.
        query_offset, key_offset, value_offset, gate_offset: The first column of each in `x`, a
            multiple of 8.

    Inputs:
        x [B, F, H, W, C]: The L slots follow from this grid.
        q, k, v, g [B, S, heads, 128]
        source_index [L]: Each slot's token. One that is out of range gives zeros.

    Outputs:
        query, key, value, gate [B, heads, L, 128]
    """

    heads: int = 1
    source: Literal["fused", "strided"] = "fused"
    has_gate: int = 0
    query_offset: int = 0
    key_offset: int = 0
    value_offset: int = 0
    gate_offset: int = 0

    def inputs(self) -> Ports:
        if self.source == "fused":
            return {"x": "bfloat16"}
        operands: Ports = dict.fromkeys("qkvg"[: len(self.outputs())], "bfloat16")
        return {**operands, "source_index": "int32"}

    def outputs(self) -> Ports:
        return _tiled(self.has_gate)

    def output_shapes(self, shapes: Shapes) -> list[Shape]:
        if self.source == "fused":
            batch, slots = shapes["x"][0], count_tiles(shapes["x"][1:4]) * TILE_SLOTS
        else:
            batch, slots = shapes["q"][0], shapes["source_index"][0]
        return [(batch, self.heads, slots, HEAD_WIDTH)] * len(self.outputs())

    def limits(self) -> Limits:
        return _LIMITS if self.source == "fused" else ATTENTION_LIMITS


@dataclass(frozen=True)
class VsaAttention(Contract):
    """y = untile(fine + gate * coarse)

    Coarse is dense BF16 attention between the tiles' means, which leave the pads out; without a
    gate it is skipped. Fine is attention from each tile to those with the best coarse scores, with
    their pads masked.

    Attributes:
        precision: Of the fine branch's products.

    Inputs:
        query, key, value, gate [B, heads, L, 128]: From `Vsa64Tile`, with zeros in the pad slots.
        like [B, F, H, W, C]: Only its shape is read, for the token grid.
        kept_blocks [1]: The key tiles for each query tile; 0 or less keeps all.

    Outputs:
        y [B, F, H, W, heads * 128]
        blocks [B, heads, L / 64, L / 64]: Each tile's choice: ascending, and padded with -1.
    """

    heads: int = 1
    precision: Literal["fp8", "bf16"] = "fp8"
    has_gate: int = 0
    output_blocks: int = 0

    def inputs(self) -> Ports:
        return {**_tiled(self.has_gate), "like": "bfloat16", "kept_blocks": "int32"}

    def outputs(self) -> Ports:
        return {"y": "bfloat16", "blocks": "int32"} if self.output_blocks else {"y": "bfloat16"}

    def output_shapes(self, shapes: Shapes) -> list[Shape]:
        batch, *grid, _ = shapes["like"]
        y, tiles = (batch, *grid, self.heads * HEAD_WIDTH), count_tiles(grid)
        return [y, (batch, self.heads, tiles, tiles)] if self.output_blocks else [y]

    def flops(self, shapes: Shapes, kept_blocks: int = 0) -> int:
        batch, *grid, _ = shapes["like"]
        tokens, tiles = math.prod(grid), count_tiles(grid)
        keys = tokens * min(kept_blocks, tiles) // tiles if kept_blocks > 0 else tokens
        coarse = (3 if self.has_gate else 1) * tiles**2  # The choice, and the coarse branch's two.
        return 2 * batch * self.heads * HEAD_WIDTH * (2 * tokens * keys + coarse)

    def limits(self) -> Limits:
        return _LIMITS
