"""A14B at 480x832x81, which Wan's benchmarks share, and the peer for sparse attention."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from benchmarks.common.timing import Work, randn
from benchmarks.runner.gpu import reserve_memory
from thor_trt.contracts import HEAD_WIDTH

GRID, SHORT_GRID, LARGE_GRID = (21, 30, 52), (9, 30, 52), (21, 45, 80)
TOKENS = math.prod(GRID)
WIDTH, HIDDEN, HEADS = 5120, 13824, 40
TEXT_TOKENS, TEXT_WIDTH = 512, 4096
SPARSITY = 0.9
UMT5_XXL = {"vocab_size": 256384, "d_model": 4096, "d_ff": 10240, "num_layers": 24, "num_heads": 64}

_FIXED_GIB = 3  # Weights, scores in a definition, and the timer's buffers.


def reserve_rows(grid: Sequence[int], copies: float) -> None:
    """Memory for so many FP32 copies of the grid's rows, and for what no grid changes."""
    reserve_memory(_FIXED_GIB + copies * 4 * WIDTH * math.prod(grid) / 2**30)


def random_block_mask(blocks: int, size: int, kept: int) -> BlockMask:
    """Every kept block is whole."""
    order = torch.rand(1, HEADS, blocks, blocks, device="cuda").argsort(-1).int()
    order[..., :kept] = order[..., :kept].sort(-1).values
    counts = torch.full((1, HEADS, blocks), kept, device="cuda", dtype=torch.int32)
    return BlockMask.from_kv_blocks(torch.zeros_like(counts), order, counts, order, BLOCK_SIZE=size)


def flex_with_random_blocks(blocks: int, size: int, kept: int) -> Work:
    """FlexAttention in BF16, already compiled. Its mask is given."""
    q, k, v = (randn(1, HEADS, blocks * size, HEAD_WIDTH) for _ in range(3))
    mask = random_block_mask(blocks, size, kept)
    options = {"BLOCK_M": size, "BLOCK_N": size} if size < 128 else None
    compiled = torch.compile(flex_attention, dynamic=False)

    def peer() -> object:
        return compiled(q, k, v, block_mask=mask, kernel_options=options)  # type: ignore[arg-type]

    peer()
    return peer


def sizes(name: str) -> list[tuple[str, tuple[int, int, int]]]:
    """Row names and grids: 480x832x81 first, then 480x832x33 and 720x1280x81."""
    others = SHORT_GRID, LARGE_GRID
    return [(name, GRID), *((f"{name}_{math.prod(grid)}", grid) for grid in others)]
