"""Qwen's mixers. States are updated in place, and the call's last token fills the caches."""

from __future__ import annotations

from thor_trt.contracts import GatedAttention, GatedDeltaNet
from thor_trt.contracts.gated_attention import GATED_HEAD_WIDTH
from thor_trt.contracts.gated_delta_net import DELTA_HEAD_WIDTH
from thor_trt.costs.counting import BF16, FP32, Call, Cost, ceil_div

# From each op's kernels.h and tactics.cpp.
_CHUNK_TOKENS, _KEY_CHUNK_BYTES, _MIXING_BYTES = 64, 32768, 10752
_STEP_KEYS, _MOST_DECODE_GROUP, _PARTIAL_BYTES = 32, 16, FP32 * GATED_HEAD_WIDTH + 16
_BLOCKS_PER_MULTIPROCESSOR, _MOST_BLOCKS = 2, 384
_BLOCK_ROWS, _FEWEST_SPLIT_STEPS, _MOST_PREFILL_SPLITS = 64, 4, 64


def gated_delta_net(op: GatedDeltaNet, call: Call) -> Cost:
    batch, tokens, _ = call.shapes["x"]
    moved = call.bytes("x", "y") + 2 * BF16 * call.rows() * op.value_heads
    if tokens > 1:  # The chunks go through the workspace, and the norm reads and rewrites y.
        chunk = op.key_heads * _KEY_CHUNK_BYTES + op.value_heads * _MIXING_BYTES
        moved += 2 * (batch * ceil_div(tokens, _CHUNK_TOKENS) * chunk + call.bytes("y"))
    # As the recurrence has them: the state meets k, its update and q.
    flops = 3 * 2 * call.rows() * op.value_heads * DELTA_HEAD_WIDTH**2
    weights = call.bytes("conv_weight", "a_log", "dt_bias", "norm_gain")
    return Cost(flops, moved, weights, 2 * call.bytes("conv_state", "state"))


def gated_attention(op: GatedAttention, call: Call) -> Cost:
    (batch, tokens, _), context = call.shapes["x"], call.shapes["key_cache"][2]
    group, steps = op.heads // op.key_heads, ceil_div(context, _STEP_KEYS)
    decodes = tokens == 1 and group <= _MOST_DECODE_GROUP
    blocks = min(_BLOCKS_PER_MULTIPROCESSOR * call.gpu.multiprocessors, _MOST_BLOCKS)
    unsplit = batch * op.key_heads * ceil_div(tokens * group, _BLOCK_ROWS)
    most = steps if decodes else min(_MOST_PREFILL_SPLITS, ceil_div(steps, _FEWEST_SPLIT_STEPS))
    splits = max(1, min(blocks // unsplit, most))
    moved = call.bytes("x", "y")
    if decodes or splits > 1:
        moved += 2 * batch * tokens * op.heads * splits * _PARTIAL_BYTES
    scores = tokens * context - tokens * (tokens - 1) // 2
    caches = call.bytes("key_cache", "value_cache")
    return Cost(
        4 * batch * op.heads * GATED_HEAD_WIDTH * scores,
        moved,
        call.bytes("query_gain", "key_gain"),
        caches + caches * tokens // context,
    )
