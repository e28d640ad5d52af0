"""Attention over chosen blocks of keys, in each arithmetic: what all modes share."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from thor_trt.contracts import HEAD_WIDTH, KEY_BLOCK
from thor_trt.errors import Error
from thor_trt.formats import round_to_e4m3

PROBABILITY_SCALE = 256.0  # Moves softmax weights up into E4M3's normal range.
LAG = 0.8 * math.log(2)  # By this much a score may pass its reference: 256 becomes nearly 448.
RUN_KEYS = 16
_SCORES_AT_ONCE = 2**26
_DENSE_QUERIES_AT_ONCE = 256


def resolve_arithmetic(precision: str, arithmetic: str | None) -> str:
    if arithmetic not in (None, precision, "exact"):
        raise Error(f"{precision} attention has no arithmetic {arithmetic!r}.")
    return arithmetic or precision


def in_blocks(x: Tensor, size: int) -> Tensor:
    """[B, heads, tokens, 128] to [B, heads, blocks, size, 128], padded with zeros."""
    return pad(x, (0, 0, 0, -x.shape[2] % size)).unflatten(2, (-1, size))


def block_sizes(tokens: int, size: int, device: torch.device) -> Tensor:
    return (tokens - torch.arange(0, tokens, size, device=device)).clamp(max=size)


def select_blocks(scores: Tensor, kept: int) -> Tensor:
    """The best `kept` key blocks in ascending order, padded with -1. Ties go to the earlier."""
    count = scores.shape[-1]
    kept = count if kept <= 0 else min(kept, count)
    best = scores.argsort(dim=-1, descending=True, stable=True)[..., :kept]
    return pad(best.sort(-1).values, (0, count - kept), value=-1).int()


def references(maxima: Tensor) -> Tensor:
    """What each step's weights are relative to, from its largest score; steps are on axis -2.

    It is an earlier step's, until one passes that by more than `LAG`.
    """
    running = maxima.cummax(-2).values
    found = running[..., :1, :].expand_as(running)
    while (passed := running > found + LAG).any():
        found = running.where(passed, math.inf).amin(-2, keepdim=True).where(passed, found)
    return found


def _attend_one(
    q: Tensor, k: Tensor, v: Tensor, sizes: Tensor, blocks: Tensor, arithmetic: str
) -> Tensor:
    """One block of queries [B, h, rows, 128] over its `blocks` [B, h, kept] of K and V."""
    slots = torch.arange(k.shape[3], device=q.device)
    real = sizes[blocks].unsqueeze(-1)
    # Runs of keys that hold nothing real take no place among the 128 keys of a step.
    order = (slots // RUN_KEYS * RUN_KEYS >= real).flatten(2).int().argsort(stable=True)
    missing = (slots >= real).flatten(2).gather(2, order)
    keys = (blocks.unsqueeze(-1) * len(slots) + slots).flatten(2).gather(2, order)
    k, v = (x.flatten(2, 3).take_along_dim(keys.unsqueeze(-1), 2) for x in (k, v))
    scores = (q @ k.mT / math.sqrt(HEAD_WIDTH)).masked_fill_(missing.unsqueeze(2), -math.inf)
    scores = pad(scores, (0, -k.shape[2] % KEY_BLOCK), value=-math.inf).unflatten(
        -1, (-1, KEY_BLOCK)
    )

    reference = references(scores.amax(-1, keepdim=True))
    weights = (scores - reference).exp()
    decay = (reference - reference[..., -1:, :]).exp()
    total = (weights * decay).sum((-2, -1)).unsqueeze(-1)
    if arithmetic == "fp8":
        weights = round_to_e4m3(weights * PROBABILITY_SCALE) / PROBABILITY_SCALE
    elif arithmetic == "bf16":
        weights = weights.bfloat16().float()
    return (weights * decay).flatten(-2)[..., : k.shape[2]] @ v / total


def attend_blocks(
    q: Tensor, k: Tensor, v: Tensor, sizes: Tensor, blocks: Tensor, arithmetic: str
) -> Tensor:
    """Q, K and V are [B, heads, blocks, size, 128]. Key block j has `sizes[j]` real keys."""
    chosen = blocks[..., : int((blocks[0, 0, 0] >= 0).sum())].long()
    batch, heads, query_blocks, rows, _ = q.shape
    step = max(
        1, _SCORES_AT_ONCE // (batch * max(rows, HEAD_WIDTH) * chosen.shape[-1] * k.shape[3])
    )
    y = torch.empty_like(q)
    for h in (slice(first, first + step) for first in range(0, heads, step)):
        for i in range(query_blocks):
            y[:, h, i] = _attend_one(
                q[:, h, i], k[:, h], v[:, h], sizes, chosen[:, h, i], arithmetic
            )
    return y


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    arithmetic: str,
    blocks: Tensor | None = None,
    query_block: int = _DENSE_QUERIES_AT_ONCE,
) -> Tensor:
    """For consecutive tokens, [B, heads, tokens, 128]. Without `blocks` it is dense."""
    sizes = block_sizes(k.shape[2], KEY_BLOCK, k.device)
    queries = in_blocks(q, min(query_block, q.shape[2]))
    if blocks is None:
        blocks = torch.arange(len(sizes), device=k.device).expand(*queries.shape[:3], -1)
    k, v = in_blocks(k, KEY_BLOCK), in_blocks(v, KEY_BLOCK)
    return attend_blocks(queries, k, v, sizes, blocks, arithmetic).flatten(2, 3)[:, :, : q.shape[2]]
