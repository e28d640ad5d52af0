"""Video sparse attention (VSA), over tiles of 4x4x4 tokens."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from thor_trt.contracts.attention import HEAD_WIDTH, check_sparsity
from thor_trt.contracts.ports import Ports, Shape

TILE_EDGE = 4
TILE_SLOTS = TILE_EDGE**3


def count_tiles(grid: Sequence[int]) -> int:
    return math.prod(-(-size // TILE_EDGE) for size in grid)


def kept_tiles(grid: Sequence[int], sparsity: float) -> int:
    """The `kept_blocks` input for a sparsity, rounded up as the VSA checkpoints were trained."""
    check_sparsity(sparsity)
    return math.ceil((1 - sparsity) * count_tiles(grid)) if sparsity else 0


def _tiled(has_gate: int) -> Ports:
    return dict.fromkeys(("query", "key", "value", "gate")[: 4 if has_gate else 3], "bfloat16")


@dataclass(frozen=True)
class Vsa64Tile:
    """Gathers Q, K, V and the gate into [B, heads, slots, 128].

    source "fused": they are columns of `x` [B, F, H, W, C], and the slots follow from that grid:
    64 for each tile, its tokens first and then zeros. source "strided": each is [B, S, heads, 128]
    with any strides, and `source_index` [slots] names each slot's token; one that is out of range
    gives zeros.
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

    def output_shapes(self, shapes: Mapping[str, Shape]) -> list[Shape]:
        if self.source == "fused":
            batch, slots = shapes["x"][0], count_tiles(shapes["x"][1:4]) * TILE_SLOTS
        else:
            batch, slots = shapes["q"][0], shapes["source_index"][0]
        return [(batch, self.heads, slots, HEAD_WIDTH)] * len(self.outputs())


@dataclass(frozen=True)
class VsaAttention:
    """y = untile(fine + gate * coarse), from `Vsa64Tile`'s outputs, whose pad slots are zero.

    Coarse is dense attention between the tiles' means. Fine is attention from each tile to the
    `kept_blocks` [1] tiles with the best coarse scores (0 or less: all). Only the shape of `like`
    [B, F, H, W, C] is read: `y` is [B, F, H, W, heads * 128]. `output_blocks` adds the choice as an
    output: ascending tiles, padded with -1.
    """

    heads: int = 1
    precision: Literal["fp8", "bf16"] = "fp8"
    has_gate: int = 0
    output_blocks: int = 0

    def inputs(self) -> Ports:
        return {**_tiled(self.has_gate), "like": "bfloat16", "kept_blocks": "int32"}

    def outputs(self) -> Ports:
        return {"y": "bfloat16", "blocks": "int32"} if self.output_blocks else {"y": "bfloat16"}

    def output_shapes(self, shapes: Mapping[str, Shape]) -> list[Shape]:
        batch, *grid, _ = shapes["like"]
        y, tiles = (batch, *grid, self.heads * HEAD_WIDTH), count_tiles(grid)
        return [y, (batch, self.heads, tiles, tiles)] if self.output_blocks else [y]
