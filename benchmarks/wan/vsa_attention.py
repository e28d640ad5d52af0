"""VSA in FP8 with its gate, from tiling to untiling, against FlexAttention on blocks of 64."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from torch import Tensor

from benchmarks.common.floors import moving, plugin_demand, with_floor
from benchmarks.common.row import Row
from benchmarks.common.timing import compare, relative_error, require_gpu
from benchmarks.runner.link import reported
from benchmarks.wan.wan_sizes import (
    HEADS,
    SPARSITY,
    flex_with_random_blocks,
    reserve_rows,
    sizes,
)
from tests.plugins.ops import cases, harness
from thor_trt import contracts
from thor_trt.contracts.vsa import TILE_SLOTS, count_tiles
from thor_trt.definitions.vsa import vsa_attention
from thor_trt.kernels import native


@reported
def run() -> Iterator[Row]:
    require_gpu()
    for size in sizes("vsa_attention"):
        yield _measure(*size)


def _measure(name: str, grid: tuple[int, ...]) -> Row:
    reserve_rows(grid, 3)
    kept = contracts.kept_tiles(grid, SPARSITY)
    peer = flex_with_random_blocks(count_tiles(grid), TILE_SLOTS, kept)

    reserve_rows(grid, 23)
    tile, _ = cases.vsa_tile_case((1, 1, 1, 1), HEADS)
    op, inputs = cases.vsa_attention_case((1, *grid), HEADS, kept=kept, device="cuda")
    x, count = inputs[-2:]
    inputs[-3] /= 8  # A gate of the usual size, so that the coarse branch hides no error.
    x[..., tile.gate_offset :] /= 8

    def ours() -> Tensor:
        return native.run(op, [*native.run(tile, [x]), x, count])[0]

    telling = dataclasses.replace(op, output_blocks=1)
    y, (_, blocks) = ours(), native.run(telling, inputs)
    harness.assert_matches(telling, inputs, [y, blocks], op.precision)
    error = relative_error(y, vsa_attention(op, cases.named(op, inputs), "exact", blocks)[0])
    row = compare(name, ours, "FlexAttention", peer, error)
    return with_floor(row, plugin_demand(op, inputs) + moving(x, y))
