"""The definition of `SparseAttention`."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from thor_trt.contracts import HEAD_WIDTH, KEY_BLOCK, QUERY_BLOCK, SparseAttention
from thor_trt.definitions.block_attention import (
    attend,
    block_sizes,
    in_blocks,
    resolve_arithmetic,
    round_bounded,
    select_blocks,
)
from thor_trt.definitions.qk_norm_rope import join_heads, norm_across_heads, rotate, split_heads

SMOOTHING_SAMPLES = 128


def project(op: SparseAttention, tensors: Mapping[str, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """Q and K after norm and RoPE, and V, each [B, heads, tokens, 128] in FP32."""
    x = tensors["x"]
    context = tensors["context"] if op.mode == "cross" else x
    q, k = split_heads(x, op.query_offset, op.heads), split_heads(context, op.key_offset, op.heads)
    q = norm_across_heads(q, tensors["query_gain"], op.epsilon)
    k = norm_across_heads(k, tensors["key_gain"], op.epsilon)
    if op.mode == "self":
        q, k = (rotate(z, x.shape[1:4], op.rope_theta) for z in (q, k))
    return q, k, split_heads(context, op.value_offset, op.heads).float()


def smooth(k: Tensor) -> Tensor:
    """Subtract a typical key, which softmax ignores. A sample finds one without a pass over K."""
    tokens = k.shape[2]
    samples = min(tokens, SMOOTHING_SAMPLES)
    index = torch.arange(samples, device=k.device) * tokens // samples
    return k - k[:, :, index].mean(2, keepdim=True)


def block_scores(q: Tensor, k: Tensor) -> Tensor:
    """[B, heads, query blocks, key blocks]: products of the blocks' means."""

    def means(x: Tensor, size: int) -> Tensor:
        return in_blocks(x, size).sum(3) / block_sizes(x.shape[2], size, x.device).unsqueeze(-1)

    return means(q, QUERY_BLOCK) @ means(k, KEY_BLOCK).mT


def selection_scores(op: SparseAttention, tensors: Mapping[str, Tensor]) -> Tensor:
    q, k, _ = project(op, tensors)
    return block_scores(q, smooth(k))


def _round_operands(
    q: Tensor, k: Tensor, v: Tensor, tensors: Mapping[str, Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    """E4M3. Q and K have a scale per head, bounded from the gains; V has one per head and block."""

    def bound(gain: Tensor) -> Tensor:
        largest = gain.float().abs().view(-1, 1, HEAD_WIDTH).amax(-1, keepdim=True)
        return largest * math.sqrt(len(gain))

    blocks = in_blocks(v, KEY_BLOCK)
    blocks = round_bounded(blocks, blocks.abs().amax((3, 4), keepdim=True))
    return (
        round_bounded(q, bound(tensors["query_gain"])),
        round_bounded(k, 2 * bound(tensors["key_gain"])),  # Smoothing can double a value.
        blocks.flatten(2, 3)[:, :, : v.shape[2]],
    )


def sparse_attention(
    op: SparseAttention,
    tensors: Mapping[str, Tensor],
    arithmetic: str | None,
    blocks: Tensor | None = None,
) -> list[Tensor]:
    """`blocks` overrides the choice, so that a near tie cannot decide a comparison."""
    arithmetic = resolve_arithmetic(op.precision, arithmetic)
    q, k, v = project(op, tensors)
    k = smooth(k)
    if blocks is None:
        kept = int(tensors["kept_blocks"]) if op.mode == "self" else 0
        blocks = select_blocks(block_scores(q, k), kept)
    if arithmetic == "fp8":
        q, k, v = _round_operands(q, k, v, tensors)
    elif arithmetic == "bf16":
        q, k = q.bfloat16().float(), k.bfloat16().float()
    y = join_heads(attend(q, k, v, arithmetic, blocks), tensors["x"])
    return [y, blocks] if op.output_blocks else [y]
