"""Tiling Q, K, V and the gate from fused rows, against a copy that moves as many bytes."""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks.common.floors import moving, with_floor
from benchmarks.common.row import Row
from benchmarks.common.timing import compare, copy_moving, require_gpu
from benchmarks.runner.link import reported
from benchmarks.wan.wan_sizes import HEADS, reserve_rows, sizes
from tests.plugins.ops import cases, harness
from thor_trt.kernels import native


@reported
def run() -> Iterator[Row]:
    require_gpu()
    for size in sizes("vsa_tile"):
        yield _measure(*size)


def _measure(name: str, grid: tuple[int, ...]) -> Row:
    reserve_rows(grid, 14)
    op, inputs = cases.vsa_tile_case((1, *grid), HEADS, device="cuda")
    outputs = native.run(op, inputs)
    harness.assert_matches(op, inputs, outputs, "exact")
    demand = moving(*inputs, *outputs)
    row = compare(name, lambda: native.run(op, inputs), "a copy", copy_moving(demand.bytes), 0)
    return with_floor(row, demand)
