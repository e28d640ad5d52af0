"""The definition of `SparseAttention`."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from thor_trt.contracts import HEAD_WIDTH, KEY_BLOCK, QUERY_BLOCK, SparseAttention
from thor_trt.errors import Error
from thor_trt.formats import E4M3_MAX, round_to_e4m3

ROPE_PAIRS = (22, 21, 21)  # Of a head's 64 pairs: frame, row, column.
SMOOTHING_SAMPLES = 128
PROBABILITY_SCALE = 256.0  # Moves softmax weights up into E4M3's normal range.
SMALLEST_BOUND = 2.0**-30  # Keeps the ratio of two blocks' scales finite.
_SCORES_AT_ONCE = 2**26


def rope_angles(grid: Sequence[int], theta: float, device: torch.device) -> Tensor:
    """[tokens, 64] in FP64."""
    axes = [torch.arange(size, dtype=torch.float64, device=device) for size in grid]
    angles = []
    for position, pairs in zip(torch.meshgrid(*axes, indexing="ij"), ROPE_PAIRS, strict=True):
        exponents = torch.arange(pairs, dtype=torch.float64, device=device) / pairs
        angles.append(position.reshape(-1, 1) * theta**-exponents)
    return torch.cat(angles, -1)


def project(op: SparseAttention, tensors: Mapping[str, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """Q and K after norm and RoPE, and V, each [B, heads, tokens, 128] in FP32."""
    x = tensors["x"]
    context = tensors["context"] if op.mode == "cross" else x
    width = op.heads * HEAD_WIDTH

    def heads(source: Tensor, offset: int, gain: Tensor | None = None) -> Tensor:
        rows = source.flatten(1, -2)[..., offset : offset + width].float()
        if gain is not None:
            rows = torch.nn.functional.rms_norm(rows, (width,), gain.float(), op.epsilon)
        return rows.unflatten(-1, (op.heads, HEAD_WIDTH)).transpose(1, 2)

    q = heads(x, op.query_offset, tensors["query_gain"])
    k = heads(context, op.key_offset, tensors["key_gain"])
    if op.mode == "self":
        angles = rope_angles(x.shape[1:4], op.rope_theta, x.device)
        cos, sin = angles.cos().float(), angles.sin().float()

        def rotate(z: Tensor) -> Tensor:
            a, b = z[..., 0::2], z[..., 1::2]
            return torch.stack((a * cos - b * sin, a * sin + b * cos), -1).flatten(-2)

        q, k = rotate(q), rotate(k)
    return q, k, heads(context, op.value_offset)


def smooth(k: Tensor) -> Tensor:
    """Subtract a typical key, which softmax ignores. A sample finds one without a pass over K."""
    tokens = k.shape[2]
    samples = min(tokens, SMOOTHING_SAMPLES)
    index = torch.arange(samples, device=k.device) * tokens // samples
    return k - k[:, :, index].mean(2, keepdim=True)


def in_blocks(x: Tensor, size: int) -> Tensor:
    """[B, heads, tokens, 128] to [B, heads, blocks, size, 128], padded with zeros."""
    return pad(x, (0, 0, 0, -x.shape[2] % size)).unflatten(2, (-1, size))


def block_scores(q: Tensor, k: Tensor) -> Tensor:
    """[B, heads, query blocks, key blocks]: products of the blocks' means."""

    def means(x: Tensor, size: int) -> Tensor:
        starts = torch.arange(0, x.shape[2], size, device=x.device)
        return in_blocks(x, size).sum(3) / (x.shape[2] - starts).clamp(max=size).unsqueeze(-1)

    return means(q, QUERY_BLOCK) @ means(k, KEY_BLOCK).mT


def select_blocks(scores: Tensor, kept: int) -> Tensor:
    """The best `kept` key blocks in ascending order, padded with -1. Ties go to the earlier."""
    count = scores.shape[-1]
    kept = count if kept <= 0 else min(kept, count)
    best = scores.argsort(dim=-1, descending=True, stable=True)[..., :kept]
    return pad(best.sort(-1).values, (0, count - kept), value=-1).int()


def _round_bounded(x: Tensor, bound: Tensor) -> Tensor:
    scale = bound.clamp(min=SMALLEST_BOUND) * (1 / E4M3_MAX)
    return round_to_e4m3(x * (1 / scale)) * scale


def _round_operands(
    q: Tensor, k: Tensor, v: Tensor, tensors: Mapping[str, Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    """E4M3. Q and K have a scale per head, bounded from the gains; V has one per head and block."""

    def bound(gain: Tensor) -> Tensor:
        largest = gain.float().abs().view(-1, 1, HEAD_WIDTH).amax(-1, keepdim=True)
        return largest * math.sqrt(len(gain))

    blocks = in_blocks(v, KEY_BLOCK)
    blocks = _round_bounded(blocks, blocks.abs().amax((3, 4), keepdim=True))
    return (
        _round_bounded(q, bound(tensors["query_gain"])),
        _round_bounded(k, 2 * bound(tensors["key_gain"])),  # Smoothing can double a value.
        blocks.flatten(2, 3)[:, :, : v.shape[2]],
    )


def _attend(q: Tensor, k: Tensor, v: Tensor, blocks: Tensor, keys: int, arithmetic: str) -> Tensor:
    """One block of queries [B, h, rows, 128] over its `blocks` [B, h, kept] of K and V."""
    index = blocks.long()[..., None, None]
    k, v = (x.take_along_dim(index, 2).flatten(2, 3) for x in (k, v))
    positions = blocks.unsqueeze(-1) * KEY_BLOCK + torch.arange(KEY_BLOCK, device=q.device)
    scores = (q @ k.mT / math.sqrt(HEAD_WIDTH)).unflatten(-1, (-1, KEY_BLOCK))
    scores.masked_fill_((positions >= keys).unsqueeze(2), -math.inf)

    # A block's weights are rounded relative to the largest score seen up to that block.
    running_max = scores.amax(-1, keepdim=True).cummax(-2).values
    weights = (scores - running_max).exp()
    decay = (running_max - running_max[..., -1:, :]).exp()
    total = (weights * decay).sum((-2, -1)).unsqueeze(-1)
    if arithmetic == "fp8":
        weights = round_to_e4m3(weights * PROBABILITY_SCALE) / PROBABILITY_SCALE
    elif arithmetic == "bf16":
        weights = weights.bfloat16().float()
    return (weights * decay).flatten(-2) @ v / total


def sparse_attention(
    op: SparseAttention,
    tensors: Mapping[str, Tensor],
    arithmetic: str | None,
    blocks: Tensor | None = None,
) -> list[Tensor]:
    """`blocks` overrides the choice, so that a near tie cannot decide a comparison."""
    arithmetic = arithmetic or op.precision
    if arithmetic not in (op.precision, "exact"):
        raise Error(f"{op.precision} attention has no arithmetic {arithmetic!r}.")
    q, k, v = project(op, tensors)
    k = smooth(k)
    if blocks is None:
        kept = int(tensors["kept_blocks"]) if op.mode == "self" else 0
        blocks = select_blocks(block_scores(q, k), kept)
    if arithmetic == "fp8":
        q, k, v = _round_operands(q, k, v, tensors)
    elif arithmetic == "bf16":
        q, k = q.bfloat16().float(), k.bfloat16().float()

    keys = k.shape[2]
    k, v = in_blocks(k, KEY_BLOCK), in_blocks(v, KEY_BLOCK)
    chosen = blocks[..., : int((blocks[0, 0, 0] >= 0).sum())]
    y = torch.empty_like(q)
    step = max(1, _SCORES_AT_ONCE // (len(q) * QUERY_BLOCK * chosen.shape[-1] * KEY_BLOCK))
    for first in range(0, op.heads, step):
        h = slice(first, first + step)
        for block in range(chosen.shape[2]):
            rows = slice(block * QUERY_BLOCK, (block + 1) * QUERY_BLOCK)
            y[:, h, rows] = _attend(
                q[:, h, rows], k[:, h], v[:, h], chosen[:, h, block], keys, arithmetic
            )
    y = y.transpose(1, 2).reshape(*tensors["x"].shape[:-1], -1).bfloat16()
    return [y, blocks] if op.output_blocks else [y]
