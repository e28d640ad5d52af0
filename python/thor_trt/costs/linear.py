"""The ops around weight matrices."""

from __future__ import annotations

from thor_trt.contracts import (
    GEMV_ROWS,
    Fp8DualGemm,
    FusedLinear,
    FusedMoe,
    Nvfp4SplitNFfn,
    WeightFormat,
    weight_ports,
)
from thor_trt.costs.counting import BF16, FP32, Call, Cost, ceil_div, round_up

NVFP4_BLOCK, _SCALE_TILE_ROWS = 16, 128
_TILE_COLUMNS = 256  # Of the first tactic, on both GPUs.
_GEMV_COLUMNS = 24576
_MOE_TOKENS_PER_PASS = 8192
_MOE_LISTS = 4  # Each choice's expert, weight, place and token.


def fused_linear(op: FusedLinear, call: Call) -> Cost:
    rows, inputs, outputs = call.rows(), call.shapes["x"][-1], call.shapes["y"][-1]
    cost = Cost(2 * rows * inputs * outputs, call.bytes("residual", "y"), _weights(call))
    if _takes_gemv(call):
        passes = 1 if op.norm in ("none", "rms") else 3  # A layer norm is a launch of its own.
        return cost + Cost(activation_bytes=passes * call.bytes("x"))
    operand, widening = _operand_format(op.weight_format, call, inputs * outputs)
    packed = _packed_bytes(operand, rows, inputs)
    if operand != "bf16" or op.norm != "none":
        cost += Cost(activation_bytes=call.bytes("x") + packed)
    shards = _shards(call, op.shards, outputs, _row_bytes(operand, inputs))
    return cost + widening + Cost(activation_bytes=shards * packed)


def nvfp4_gemm(call: Call, asked_shards: int, inputs: int, outputs: int) -> Cost:
    """Its products, the writing and reading of its activations, and any widening of its weights."""
    operand, widening = _operand_format("nvfp4", call, inputs * outputs)
    shards = _shards(call, asked_shards, outputs, _row_bytes(operand, inputs))
    moved = (1 + shards) * _packed_bytes(operand, call.rows(), inputs)
    return Cost(2 * call.rows() * inputs * outputs, moved) + widening


def nvfp4_split_n_ffn(op: Nvfp4SplitNFfn, call: Call) -> Cost:
    width, hidden = call.shapes["x"][-1], call.shapes["up_weight"][0]
    gemms = nvfp4_gemm(call, op.shards, width, hidden) + nvfp4_gemm(call, op.shards, hidden, width)
    return gemms + Cost(0, call.bytes("x", "x", "y"), _weights(call))  # The second is the residual.


def fp8_dual_gemm(op: Fp8DualGemm, call: Call) -> Cost:
    rows, (outputs, inputs) = call.rows(), call.shapes["up_weight"]
    moved = call.bytes("x", "y")
    if not _takes_gemv(call):
        shards = _shards(call, op.shards, outputs, 2 * inputs, _TILE_COLUMNS // 2)
        moved += (1 + shards) * _packed_bytes("fp8", rows, inputs)
    return Cost(4 * rows * inputs * outputs, moved, _weights(call))


def fused_moe(op: FusedMoe, call: Call) -> Cost:
    seldom_shared = 4 * call.rows() * op.top_k <= 3 * call.shapes["router"][0]
    most = GEMV_ROWS if seldom_shared and not call.gpu.has_fp4 else _MOE_TOKENS_PER_PASS
    passes = (min(most, call.rows() - start) for start in range(0, call.rows(), most))
    return sum((_moe_pass(op, call, tokens) for tokens in passes), Cost())


def _moe_pass(op: FusedMoe, call: Call, tokens: int) -> Cost:
    experts, width = call.shapes["router"]
    hidden = call.shapes["gate_up_weight"][0] // (2 * experts)
    shared = call.shapes["shared_gate_up_weight"][0] // 2
    pairs, stream = tokens * op.top_k, BF16 * tokens * width

    flops = 2 * width * (tokens * (experts + 1) + 3 * (pairs * hidden + tokens * shared))
    routed = [
        port for name in ("gate_up_", "down_") for port in weight_ports(op.expert_format, name)
    ]
    weights = call.bytes_of_inputs_but("x", *routed)
    weights += call.bytes(*routed) * min(pairs, experts) // experts

    # The logits and all hidden rows are written and read. So is norm(x); x is read twice.
    moved = 2 * (FP32 * tokens * experts + BF16 * (pairs * hidden + tokens * shared)) + 5 * stream
    if tokens <= GEMV_ROWS:
        return Cost(flops, moved, weights)
    # norm(x) is also read for the shared gate, the shared expert and each choice, and each
    # expert's output is written and read.
    moved += (2 + op.top_k + 2 * (1 + op.top_k)) * stream + 4 * _MOE_LISTS * pairs
    whole_tiles = width % _SCALE_TILE_ROWS == hidden % _SCALE_TILE_ROWS == 0
    if call.gpu.has_fp4 and op.expert_format != "bf16" and whole_tiles:
        moved += 2 * sum(_packed_bytes(op.expert_format, pairs, k) for k in (width, hidden))
    return Cost(flops, moved, weights)


def _takes_gemv(call: Call) -> bool:
    return call.rows() <= GEMV_ROWS and call.shapes["x"][-1] <= _GEMV_COLUMNS


def _weights(call: Call) -> int:
    return call.bytes_of_inputs_but("x", "residual", "modulation_table", "modulation")


def _operand_format(stored: WeightFormat, call: Call, elements: int) -> tuple[WeightFormat, Cost]:
    """Also the cost of writing and reading widened weights."""
    if stored == "nvfp4" and not call.gpu.has_fp4:
        return "fp8", Cost(weight_bytes=2 * elements)
    return stored, Cost()


def _row_bytes(operand: WeightFormat, columns: int) -> int:
    if operand == "nvfp4":
        return columns // 2 + columns // NVFP4_BLOCK
    return columns * (BF16 if operand == "bf16" else 1)


def _packed_bytes(operand: WeightFormat, rows: int, columns: int) -> int:
    """Of activations with their scales."""
    padding = (round_up(rows, _SCALE_TILE_ROWS) - rows) * columns // NVFP4_BLOCK
    scales = {"bf16": 0, "fp8": FP32 * rows, "nvfp4": FP32 * rows + padding}[operand]
    return rows * _row_bytes(operand, columns) + scales


def _shards(
    call: Call, asked: int, outputs: int, bytes_per_output: int, tile: int = _TILE_COLUMNS
) -> int:
    """As `shards_for` and `TileOrder` in plugins/device."""
    fitting = max(1, call.gpu.shard_bytes // (_TILE_COLUMNS * bytes_per_output))
    tiles = ceil_div(outputs, tile)
    return ceil_div(tiles, ceil_div(tiles, asked or ceil_div(outputs, fitting * _TILE_COLUMNS)))
