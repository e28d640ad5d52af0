"""The definition of `SparseAttention`."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from thor_trt.contracts import KEY_BLOCK, SparseAttention
from thor_trt.definitions.attention_operands import (
    round_keys_by_sixteen,
    round_queries,
    round_values,
)
from thor_trt.definitions.block_attention import (
    attend,
    block_sizes,
    in_blocks,
    resolve_arithmetic,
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


def block_scores(q: Tensor, k: Tensor, query_block: int) -> Tensor:
    """[B, heads, query blocks, key blocks]: products of the blocks' means."""

    def means(x: Tensor, size: int) -> Tensor:
        return in_blocks(x, size).sum(3) / block_sizes(x.shape[2], size, x.device).unsqueeze(-1)

    return means(q, query_block) @ means(k, KEY_BLOCK).mT


def selection_scores(op: SparseAttention, tensors: Mapping[str, Tensor]) -> Tensor:
    q, k, _ = project(op, tensors)
    return block_scores(q, smooth(k), op.query_block)


def _by_key_block(rounding: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return rounding(in_blocks(x, KEY_BLOCK)).flatten(2, 3)[:, :, : x.shape[2]]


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
        blocks = select_blocks(block_scores(q, k, op.query_block), kept)
    if arithmetic == "fp8":
        q = round_queries(q)
        k, v = _by_key_block(round_keys_by_sixteen, k), _by_key_block(round_values, v)
    elif arithmetic == "bf16":
        q, k = q.bfloat16().float(), k.bfloat16().float()
    y = join_heads(attend(q, k, v, arithmetic, blocks, op.query_block), tensors["x"])
    return [y, blocks] if op.output_blocks else [y]
