"""Tiling Q, K, V and the gate from fused rows, against a copy that moves as many bytes."""

from __future__ import annotations

from benchmarks.row import Row
from benchmarks.timing import compare, copy_moving, require_gpu
from benchmarks.wan_sizes import HEADS, sizes
from tests.ops import cases, harness
from thor_trt import native


def run() -> list[Row]:
    require_gpu()
    return [_measure(*size) for size in sizes("vsa_tile")]


def _measure(name: str, grid: tuple[int, ...]) -> Row:
    op, inputs = cases.vsa_tile_case((1, *grid), HEADS, device="cuda")
    outputs = native.run(op, inputs)
    harness.assert_matches(op, inputs, outputs, "exact")
    copy = copy_moving(sum(tensor.nbytes for tensor in (*inputs, *outputs)))
    return compare(name, lambda: native.run(op, inputs), "a copy", copy, 0)
