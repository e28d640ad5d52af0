"""Seeded inputs for `GatedAttention`."""

from dataclasses import replace
from functools import partial

import torch

from tests.plugins.ops.cases import normal, ordered
from thor_trt.contracts import GatedAttention
from thor_trt.contracts.gated_attention import GATED_HEAD_WIDTH


def gated_attention_case(
    lengths=(9,), positions=(7,), tokens=None, capacity=96, heads=(4, 2), seed=0, device="cpu"
):
    op, randn = GatedAttention(*heads), normal(seed, device)
    batch, width = len(lengths), GATED_HEAD_WIDTH
    tensors = {
        "x": randn(batch, tokens or max(lengths), 2 * (op.heads + op.key_heads) * width),
        "query_gain": 2 + randn(width) / 4,  # Sharp enough that each key matters.
        "key_gain": 1 + randn(width) / 4,
        "key_cache": randn(batch, op.key_heads, capacity, width),
        "value_cache": randn(batch, op.key_heads, capacity, width),
        "lengths": torch.tensor(lengths, device=device),
        "positions": torch.tensor(positions, device=device),
    }
    return ordered(op, tensors)


def pooled_case(**options):
    op, inputs = gated_attention_case((1, 1), (0, 5), **options)
    return replace(op, has_slots=1), [*inputs, inputs[-1].new_tensor([1, 0])]


EXAMPLES = {
    "gated-attention-prefill": partial(gated_attention_case, (70, 2), (0, 5)),
    "gated-attention-decode": partial(gated_attention_case, (1, 1), (0, 5)),
    "gated-attention-slots": pooled_case,
}
