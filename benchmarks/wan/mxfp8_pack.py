"""Packing Q, K and V from fused rows, against a copy of as many bytes and compiled PyTorch."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from benchmarks.common.floors import moving, with_floor
from benchmarks.common.row import Row
from benchmarks.common.timing import compare, copy_moving, require_gpu
from benchmarks.runner.link import reported
from benchmarks.wan.wan_sizes import GRID, HEADS, reserve_rows, sizes
from tests.plugins.ops import cases, harness
from thor_trt import formats
from thor_trt.definitions.block_attention import in_blocks
from thor_trt.definitions.qk_norm_rope import split_heads
from thor_trt.kernels import native


@reported
def run() -> Iterator[Row]:
    require_gpu()
    for size in sizes("mxfp8_pack"):
        yield _against_copy(*size)
    yield _against_torch("mxfp8_pack_vs_torch")


def _pack_in_torch(x: Tensor) -> list[Tensor]:
    """The same bytes, by integer arithmetic that the compiler can fuse."""
    outputs = []
    for operand in range(3):
        heads = split_heads(x, operand * x.shape[-1] // 3, HEADS)
        squares, axis = in_blocks(heads, 128).float(), -2 if operand == 2 else -1
        blocks = squares.unflatten(axis, (4, 32))
        bits = blocks.abs().amax(axis, keepdim=True).view(torch.int32)
        scales = (((bits + 0x1FFFFF) >> 23) - 8).clamp(min=0)
        payload = (blocks * ((254 - scales) << 23).view(torch.float32)).to(torch.float8_e4m3fn)
        payload, scales = payload.reshape(1, HEADS, -1, 128), scales.squeeze(axis).byte()
        if operand == 2:
            payload, scales = payload[:, :, : heads.shape[2]].contiguous(), scales.mT
        outputs += [payload, formats.swizzle_scales(scales.reshape(-1, 4))]
    return outputs


def _against_copy(name: str, grid: tuple[int, ...]) -> Row:
    reserve_rows(grid, 9)
    op, (x,) = cases.mxfp8_pack_case((1, *grid), HEADS, device="cuda")
    outputs = native.run(op, [x])
    harness.assert_matches(op, [x], outputs, "exact")
    demand = moving(x, *outputs)
    row = compare(name, lambda: native.run(op, [x]), "a copy", copy_moving(demand.bytes), 0)
    return with_floor(row, demand)


def _against_torch(name: str) -> Row:
    reserve_rows(GRID, 6)
    op, (x,) = cases.mxfp8_pack_case((1, *GRID), HEADS, device="cuda")
    outputs, peer = native.run(op, [x]), torch.compile(_pack_in_torch, dynamic=False)
    pairs = zip(peer(x), outputs, strict=True)
    if not all(harness.same_bits(a.flatten(), b.flatten()) for a, b in pairs):
        raise AssertionError("the peer writes other bytes")
    row = compare(name, lambda: native.run(op, [x]), "compiled PyTorch", lambda: peer(x), 0)
    return with_floor(row, moving(x, *outputs))
