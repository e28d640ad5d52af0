"""The bytes that a call moves to and from memory, by three rules.

1. Each input is read once, and each output is written once. That is all for most new ops.
2. What one stage of an op hands to the next is written once and read once. Nothing stays in L2.
3. A matrix product takes its weights in shards that fit L2, and reads its activations for each.

Padding is left out, and so is what a kernel spends on dividing its work among thread blocks.
"""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Iterator
from dataclasses import astuple, dataclass

from thor_trt import contracts
from thor_trt.contracts import GEMV_ROWS, HEAD_WIDTH, WeightFormat
from thor_trt.contracts.attention import count_blocks
from thor_trt.contracts.base import count_rows, count_tokens
from thor_trt.contracts.gated_delta_net import CONV_TAPS, DELTA_HEAD_WIDTH
from thor_trt.contracts.linear import NVFP4_BLOCK
from thor_trt.contracts.video import VideoOp
from thor_trt.contracts.vsa import TILE_SLOTS
from thor_trt.costs.calls import Call

_BF16, _FP32 = 2, 4
ELEMENT_BYTES = {"bf16": _BF16, "fp8": 1, "nvfp4": 1 / 2 + 1 / NVFP4_BLOCK}
_WEIGHT = re.compile(r"(weight|bias|gain|router|bound|a_log|(block|global)_scales|output_scale)$")
# A shape, a few columns, or a LoRA's inputs, which are counted as at rank 0.
_BARELY_READ = re.compile(r"like|gates|modulation(_table)?|(\w+_)?lora|lora_factors")


@dataclass(frozen=True)
class Cost:
    flops: int = 0  # Of matrix products alone.
    activation_bytes: int = 0  # Read and written, workspace included.
    weight_bytes: int = 0
    state_bytes: int = 0  # Caches and recurrent states.

    @property
    def bytes(self) -> int:
        return self.activation_bytes + self.weight_bytes + self.state_bytes

    def __add__(self, other: Cost) -> Cost:
        return Cost(*map(operator.add, astuple(self), astuple(other)))


@dataclass(frozen=True)
class Gpu:
    shard_bytes: int
    has_fp4: bool  # Without it, NVFP4 matrices are first widened to FP8.


THOR = Gpu(shard_bytes=16 << 20, has_fp4=True)  # Half of its L2.


@dataclass(frozen=True)
class Buffer:
    """Traffic beyond the first rule: a part of the workspace, or more passes over a port."""

    bytes: float
    passes: int = 2
    is_port: bool = False


def cost_of(call: Call, gpu: Gpu = THOR) -> Cost:
    if isinstance(call.op, VideoOp):
        return _video_cost(call, call.op, gpu)
    states = [port for port in call.ports if f"next_{port.removeprefix('next_')}" in call.ports]
    others = (port for port in call.ports if port not in states and not _WEIGHT.search(port))
    moved = call.bytes(*(port for port in others if not _BARELY_READ.fullmatch(port)))
    moved += round(sum(buffer.bytes * buffer.passes for buffer in buffers(call, gpu)))
    state = call.bytes(*states)
    if isinstance(call.op, contracts.GatedAttention):  # Only the new tokens are written.
        state = state // 2 + state // 2 * call.shapes["x"][1] // call.shapes["key_cache"][2]
    if isinstance(call.op, contracts.GatedDeltaNet):
        state = _delta_net_state_bytes(call, call.op)
    return Cost(call.op.flops(call.shapes, call.kept_blocks), moved, weight_bytes(call), state)


def _delta_net_state_bytes(call: Call, op: contracts.GatedDeltaNet) -> int:
    """A step touches only its own drafts' rows, and as many of the step before."""
    slots, tokens = call.shapes["state"][0], call.shapes["x"][1]
    drafts = tokens - 1 if tokens <= 1 + op.max_drafts else 0
    conv = _BF16 * (CONV_TAPS - 1 + drafts) * op.conv_width
    records = _FP32 * op.value_heads * 2 * drafts * DELTA_HEAD_WIDTH
    return 2 * (call.bytes("state") + slots * (conv + records))


def _video_cost(call: Call, op: VideoOp, gpu: Gpu) -> Cost:
    """Of a ring, only the frames that the call touches. They count as state."""
    x, weights = call.shapes["x"], weight_bytes(call)
    x_bytes, result = call.bytes("x"), _BF16 * math.prod(op.sums_shape(x))
    from_ring, result_passes = False, 1
    if isinstance(op, contracts.VideoConv):
        if from_ring := bool(op.frames):
            x_bytes = x_bytes // x[0] * (op.frames + op.past)
        if 3 * call.bytes("weight") > 2 * gpu.shard_bytes:  # They pass L2 one tile at a time.
            x_bytes *= op.channel_tiles
        if op.activation == "norm" or (op.activation == "norm_silu" and op.channel_tiles > 1):
            result_passes += 1 if op.keeps_sums else 2  # The norm is a pass of its own.
    moved = [(x_bytes, from_ring), (result * result_passes, op.has_cache)]
    moved.append((result * op.keeps_sums, False))
    if "residual" in call.ports:
        moved.append((result, True) if op.residual == "ring" else (call.bytes("residual"), False))
    state = sum(size for size, in_ring in moved if in_ring)
    return Cost(op.flops(call.shapes), sum(size for size, _ in moved) - state, weights, state)


def weight_bytes(call: Call, chosen_experts: int | None = None) -> int:
    """By default, no two choices meet the same expert until all are chosen."""
    total = call.bytes(*filter(_WEIGHT.search, call.ports))
    if not isinstance(call.op, contracts.FusedMoe):
        return total
    experts = call.shapes["router"][0]
    chosen = chosen_experts or min(experts, count_rows(call.shapes["x"]) * call.op.top_k)
    routed = call.bytes(*(port for port in call.ports if port.startswith(("gate_up_", "down_"))))
    return total - routed * (experts - chosen) // experts


def buffers(call: Call, gpu: Gpu = THOR) -> Iterator[Buffer]:
    op, shapes = call.op, call.shapes
    if "y" not in call.ports:
        return
    batch, rows, width = shapes["y"][0], count_rows(shapes["y"]), shapes["y"][-1]
    tokens = count_tokens(shapes["y"])

    def product(
        form: WeightFormat, inputs: int, outputs: int, shards: int, reads_x: bool = False
    ) -> Iterator[Buffer]:
        if form == "nvfp4" and not gpu.has_fp4:
            form = "fp8"
            yield Buffer(inputs * outputs)
        row_bytes = inputs * ELEMENT_BYTES[form]
        shards = shards or -int(-outputs * row_bytes // gpu.shard_bytes)
        yield Buffer(rows * row_bytes, shards - 1 if reads_x else shards + 1, reads_x)

    def rope_table(readers: int) -> Buffer:
        return Buffer(_FP32 * HEAD_WIDTH * tokens, 1 + readers)

    def attention(heads: int, form: str, queries: int, keys: int) -> Buffer:
        scales = _FP32 * queries if form == "fp8" else 0  # Those of K and V are too few to count.
        operands = HEAD_WIDTH * (queries + 2 * keys) * ELEMENT_BYTES[form]
        return Buffer(batch * heads * (operands + scales))

    def choice(heads: int, query_blocks: int, key_blocks: int) -> Buffer:
        """Each block's mean, and the lists of chosen blocks."""
        numbers = HEAD_WIDTH * (query_blocks + key_blocks) + query_blocks * key_blocks
        return Buffer(_FP32 * batch * heads * numbers)

    def block_attention(heads: int, form: str, query_block: int) -> Iterator[Buffer]:
        keys = shapes["context"][1] if "context" in call.ports else tokens
        yield attention(heads, form, tokens, keys)
        if "context" not in call.ports:
            yield rope_table(2)
            yield choice(heads, *count_blocks(tokens, query_block))

    def residual() -> Buffer:
        return Buffer(call.bytes("x"), passes=1, is_port=True)

    match op:
        case contracts.FusedLinear() if op.rounds_inputs and (rows > GEMV_ROWS or op.has_lora):
            reads_x = op.weight_format == "bf16" and op.norm == "none"
            yield from product(op.weight_format, shapes["x"][-1], width, op.shards, reads_x)
            if op.has_side:
                yield Buffer(call.bytes("x"), passes=1, is_port=True)
                yield from product("bf16", shapes["x"][-1], shapes["side_y"][-1], op.shards)
        case contracts.Fp8DualGemm() if rows > GEMV_ROWS:
            yield from product(op.weight_format, shapes["x"][-1], 2 * width, op.shards)
        case contracts.Nvfp4SplitNFfn():
            yield from product("nvfp4", width, shapes["up_weight"][0], op.shards)
            yield from product("nvfp4", shapes["up_weight"][0], width, op.shards)
            yield residual()
        case contracts.SparseAttention():
            yield from block_attention(op.heads, op.precision, op.query_block)
        case contracts.ProjectedAttention():
            inner = op.heads * HEAD_WIDTH
            if op.mode == "cross":
                yield from product("nvfp4", width, inner, op.shards)
                yield Buffer(rows * inner * (1 if gpu.has_fp4 else _BF16))  # Q before its norm.
                yield residual()
            yield from block_attention(op.heads, "fp8", op.query_block)
            # With FP4 the heads' results are in NVFP4 already, and only their scales are joined.
            scales = _FP32 * op.heads + inner // NVFP4_BLOCK
            yield Buffer(rows * (scales if gpu.has_fp4 else _BF16 * inner))
            yield from product("nvfp4", inner, width, op.shards)
        case contracts.QkNormRope():
            yield rope_table(1)
        case contracts.Mxfp8Attention():
            yield attention(op.heads, "bf16", tokens, tokens)
        case contracts.VsaAttention():
            slots = shapes["query"][2]
            yield Buffer(call.bytes("query", "key", "value"), passes=1, is_port=True)  # For means.
            yield choice(op.heads, slots // TILE_SLOTS, slots // TILE_SLOTS)
            yield attention(op.heads, op.precision, slots, slots)
        case contracts.GatedDeltaNet() if tokens > 1 + op.max_drafts:
            yield Buffer(_BF16 * rows * 2 * op.key_heads * DELTA_HEAD_WIDTH)  # Normed q and k.
            yield Buffer(call.bytes("y"), is_port=True)  # Before its norm.
        case contracts.FusedMoe():
            routed, shared = op.hidden_features(shapes)
            yield Buffer(rows * (_FP32 * shapes["router"][0] + _BF16 * (routed + shared)))
            yield residual()
            # norm(x) goes to the router, the shared expert and each chosen one.
            yield Buffer(call.bytes("x"), 3 + op.top_k if rows > GEMV_ROWS else 2)
            if rows > GEMV_ROWS:
                yield Buffer((1 + op.top_k) * call.bytes("y"))  # Each expert's result.
                if op.expert_format != "bf16" and op.rounds_inputs:
                    inputs = op.top_k * width + routed
                    yield Buffer(rows * inputs * ELEMENT_BYTES[op.expert_format])
