"""The whole FFN plugin against the same region compiled by PyTorch in BF16."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch

from benchmarks.common.floors import moving, plugin_demand, with_floor
from benchmarks.common.row import Row
from benchmarks.common.timing import compare, randn, relative_error, require_gpu
from benchmarks.runner.link import reported
from benchmarks.wan import tuned_peers
from benchmarks.wan.wan_sizes import GRID, HIDDEN, TOKENS, WIDTH, reserve_rows
from tests.plugins.ops import cases, harness
from thor_trt import definitions
from thor_trt.kernels import native

_SAMPLED_FRAME_STEP = 4  # Of 21 frames, it takes the first and the last.


@reported
def run() -> Iterator[Row]:
    yield measure("ffn_vs_bf16", fp8=False)


def measure(name: str, fp8: bool, grid: tuple[int, ...] = GRID) -> Row:
    require_gpu()
    reserve_rows(grid, 4)
    peer, rows = torch.compile(tuned_peers.ffn(fp8), dynamic=False), randn(math.prod(grid), WIDTH)
    peer(rows)

    reserve_rows(GRID, 18)
    op, inputs = cases.ffn_case((1, *grid), WIDTH, HIDDEN, device="cuda")
    (y,) = native.run(op, inputs)
    frames = slice(None, None, 1 if len(rows) <= TOKENS else _SAMPLED_FRAME_STEP)
    x = inputs[0][:, frames]
    sample = [x, *inputs[1:]]
    harness.assert_matches(op, sample, [y[:, frames]], native.tactic(op).arithmetic)
    error = relative_error(y[:, frames] - x, definitions.run(op, sample, "exact")[0] - x)

    peer_name = "compiled FP8" if fp8 else "compiled BF16"
    row = compare(name, lambda: native.run(op, inputs), peer_name, lambda: peer(rows), error)
    return with_floor(row, plugin_demand(op, inputs) + moving(inputs[0], y))
