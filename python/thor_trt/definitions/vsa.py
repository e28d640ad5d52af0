"""The definitions of `Vsa64Tile` and `VsaAttention`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from thor_trt.contracts import Vsa64Tile, VsaAttention
from thor_trt.contracts.vsa import TILE_EDGE, TILE_SLOTS
from thor_trt.definitions.attention_operands import round_keys, round_queries, round_values
from thor_trt.definitions.block_attention import (
    attend,
    attend_blocks,
    in_blocks,
    resolve_arithmetic,
    select_blocks,
)
from thor_trt.definitions.qk_norm_rope import join_heads, split_heads


def source_index(grid: Sequence[int], device: torch.device | str = "cpu") -> Tensor:
    """[tiles, 64]: each tile's tokens in their own order, then -1."""
    frames, height, width = grid
    tokens = torch.arange(frames * height * width, device=device).view(*grid)
    padding = [side for size in reversed(grid) for side in (0, -size % TILE_EDGE)]
    padded = pad(tokens, padding, value=-1)
    split = padded.view([n for size in padded.shape for n in (size // TILE_EDGE, TILE_EDGE)])
    tiles = split.permute(0, 2, 4, 1, 3, 5).reshape(-1, TILE_SLOTS)
    return tiles.gather(1, (tiles < 0).int().argsort(dim=1, stable=True)).int()


def vsa64_tile(
    op: Vsa64Tile, tensors: Mapping[str, Tensor], arithmetic: str | None
) -> list[Tensor]:
    count = len(op.outputs())
    if op.source == "fused":
        x, offsets = tensors["x"], (op.query_offset, op.key_offset, op.value_offset, op.gate_offset)
        operands = [split_heads(x, offset, op.heads) for offset in offsets[:count]]
        index = source_index(x.shape[1:4], x.device).flatten()
    else:
        operands = [tensors[name].transpose(1, 2) for name in "qkvg"[:count]]
        index = tensors["source_index"]
    tokens = operands[0].shape[2]
    index = torch.where((index >= 0) & (index < tokens), index, tokens)
    return [pad(operand, (0, 0, 0, 1))[:, :, index].contiguous() for operand in operands]


def _tile_sizes(like: Tensor) -> Tensor:
    return (source_index(like.shape[1:4], like.device) >= 0).sum(1)


def _means(x: Tensor, like: Tensor) -> Tensor:
    """Rounded to BF16, as in training."""
    sums = in_blocks(x.float(), TILE_SLOTS).sum(3)
    return (sums / _tile_sizes(like).unsqueeze(-1)).bfloat16().float()


def selection_scores(op: VsaAttention, tensors: Mapping[str, Tensor]) -> Tensor:
    like = tensors["like"]
    return _means(tensors["query"], like) @ _means(tensors["key"], like).mT


def vsa_attention(
    op: VsaAttention,
    tensors: Mapping[str, Tensor],
    arithmetic: str | None,
    blocks: Tensor | None = None,
) -> list[Tensor]:
    """`blocks` overrides the choice, so that a near tie cannot decide a comparison."""
    arithmetic, like = resolve_arithmetic(op.precision, arithmetic), tensors["like"]
    operands = [tensors[name].float() for name in ("query", "key", "value")]
    query_means, key_means, value_means = (_means(x, like) for x in operands)
    if blocks is None:
        blocks = select_blocks(query_means @ key_means.mT, int(tensors["kept_blocks"]))
    q, k, v = (in_blocks(x, TILE_SLOTS) for x in operands)
    sizes = _tile_sizes(like)
    if arithmetic == "fp8":
        typical_key = key_means.mean(2)[:, :, None, None]  # Softmax ignores it.
        real = torch.arange(TILE_SLOTS, device=k.device) < sizes.unsqueeze(-1)
        q, k = round_queries(q), round_keys((k - typical_key) * real.unsqueeze(-1))
        v = round_values(v.flatten(2, 3)).view_as(v)  # One scale for each head.

    y = attend_blocks(q, k, v, sizes, blocks, arithmetic)
    if op.has_gate:
        coarse = attend(
            query_means, key_means, value_means, "exact" if arithmetic == "exact" else "bf16"
        )
        y += in_blocks(tensors["gate"], TILE_SLOTS) * coarse.bfloat16().float().unsqueeze(3)

    index = source_index(like.shape[1:4], like.device).flatten()
    slots = index.argsort()[int((index < 0).sum()) :]
    y = join_heads(y.flatten(2, 3)[:, :, slots], like)
    return [y, blocks] if op.output_blocks else [y]
