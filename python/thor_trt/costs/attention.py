"""Wan's attention ops. A head's K and V count once, since its query blocks run together."""

from __future__ import annotations

import math

from thor_trt.contracts import (
    HEAD_WIDTH,
    KEY_BLOCK,
    QUERY_BLOCK,
    Mxfp8Attention,
    Mxfp8Pack,
    ProjectedAttention,
    QkNormRope,
    SparseAttention,
    Vsa64Tile,
    VsaAttention,
)
from thor_trt.contracts.vsa import TILE_SLOTS
from thor_trt.costs.counting import BF16, FP32, Call, Cost, ceil_div, round_up
from thor_trt.costs.linear import NVFP4_BLOCK, nvfp4_gemm

_ELEMENT_BYTES = {"fp8": 1, "bf16": BF16}
_INDEX_BYTES = 4
_ROPE_BYTES = FP32 * HEAD_WIDTH  # For each token.


def sparse_attention(op: SparseAttention, call: Call) -> Cost:
    ends = Cost(0, 2 * call.bytes("y"), call.bytes("query_gain", "key_gain"))  # Q and y.
    return _between_query_and_result(op, call, op.precision) + ends


def projected_attention(op: ProjectedAttention, call: Call) -> Cost:
    rows, inner, width = call.rows(), op.heads * HEAD_WIDTH, call.shapes["y"][-1]
    unpacked = BF16 * rows * inner
    cost = _between_query_and_result(op, call, "fp8") + nvfp4_gemm(call, op.shards, inner, width)
    if call.gpu.has_fp4:  # The heads' scales are written and read; the blocks' are rewritten.
        moved = 2 * rows * (FP32 * op.heads + inner // NVFP4_BLOCK)
    else:
        moved = 2 * unpacked
    moved += 2 * call.bytes("y")  # With the residual.
    if op.mode == "cross":
        cost += nvfp4_gemm(call, op.shards, width, inner)
        queries = rows * (inner + FP32) if call.gpu.has_fp4 else unpacked
        moved += call.bytes("x") + 2 * queries
    else:
        moved += unpacked  # Q.
    activations = "x", "residual", "context", "modulation_table", "modulation"
    return cost + Cost(0, moved, call.bytes_of_inputs_but(*activations))


def _between_query_and_result(
    op: SparseAttention | ProjectedAttention, call: Call, precision: str
) -> Cost:
    batch, queries = call.shapes["x"][0], _tokens(call, "x")
    keys = queries if op.mode == "self" else _tokens(call, "context")
    channels = batch * op.heads * HEAD_WIDTH
    moved = channels * (2 * BF16 * keys + _tile_bytes(precision, queries, keys))
    flops = 4 * channels * queries * _kept_keys(call, keys, KEY_BLOCK)
    if op.mode == "self":
        query_blocks, key_blocks = ceil_div(queries, QUERY_BLOCK), ceil_div(keys, KEY_BLOCK)
        sums = query_blocks * QUERY_BLOCK // KEY_BLOCK + key_blocks
        choices = batch * op.heads * query_blocks * key_blocks
        moved += 3 * _ROPE_BYTES * queries + 2 * (FP32 * channels * sums + _INDEX_BYTES * choices)
        flops += 2 * HEAD_WIDTH * choices
    return Cost(flops, moved)


def qk_norm_rope(op: QkNormRope, call: Call) -> Cost:
    moved = 2 * _ROPE_BYTES * _tokens(call, "x") + call.bytes("x", "y")
    return Cost(0, moved, call.bytes("query_gain", "key_gain"))


def mxfp8_pack(op: Mxfp8Pack, call: Call) -> Cost:
    return Cost(activation_bytes=3 * BF16 * call.bytes("value") + call.bytes(*op.outputs()))


def mxfp8_attention(op: Mxfp8Attention, call: Call) -> Cost:
    tokens, channels = _tokens(call, "y"), call.shapes["y"][0] * op.heads * HEAD_WIDTH
    moved = call.bytes_of_inputs_but("like") + channels * _tile_bytes("bf16", tokens, tokens)
    return Cost(4 * channels * tokens**2, moved + call.bytes("y"))


def vsa64_tile(op: Vsa64Tile, call: Call) -> Cost:
    if op.source == "strided":
        return Cost(activation_bytes=call.bytes(*op.inputs(), *op.outputs()))
    gathered = len(op.outputs()) * BF16 * call.rows() * op.heads * HEAD_WIDTH
    return Cost(activation_bytes=gathered + call.bytes(*op.outputs()))


def vsa_attention(op: VsaAttention, call: Call) -> Cost:
    batch, _, slots, _ = call.shapes["query"]
    tiles, channels = slots // TILE_SLOTS, batch * op.heads * HEAD_WIDTH
    means, choices = BF16 * channels * tiles, batch * op.heads * tiles**2
    # The operands are read for their means, and again to be packed.
    moved = 2 * call.bytes("query", "key", "value") + (3 + 2) * means + 2 * _INDEX_BYTES * choices
    moved += channels * _tile_bytes(op.precision, slots, slots) + call.bytes("gate", "y")
    tokens = _tokens(call, "y")
    flops = 4 * channels * tokens * (tokens * _kept_keys(call, slots, TILE_SLOTS) // slots)
    flops += 2 * HEAD_WIDTH * choices
    if op.has_gate:  # The coarse branch packs three means, and its output is written and read.
        moved += (3 + 2) * means + channels * _tile_bytes("bf16", tiles, tiles)
        flops += 4 * HEAD_WIDTH * choices
    return Cost(flops, moved)


def _tokens(call: Call, port: str) -> int:
    return math.prod(call.shapes[port][1:-1])


def _tile_bytes(precision: str, queries: int, keys: int) -> int:
    """For each channel, to write Q, K and V as a core takes them, and for the core to read them."""
    padded = round_up(queries, QUERY_BLOCK) + 2 * round_up(keys, KEY_BLOCK)
    return 2 * _ELEMENT_BYTES[precision] * padded


def _kept_keys(call: Call, keys: int, block: int) -> int:
    is_sparse = "kept_blocks" in call.shapes and call.kept_blocks > 0
    return min(keys, call.kept_blocks * block) if is_sparse else keys
