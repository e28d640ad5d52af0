"""VSA in FP8 with its gate, from tiling to untiling, against FlexAttention on blocks of 64."""

from __future__ import annotations

import dataclasses

from torch import Tensor

from benchmarks.row import Row
from benchmarks.timing import compare, relative_error, require_gpu
from benchmarks.wan_sizes import HEADS, SPARSITY, flex_with_random_blocks, sizes
from tests.ops import cases, harness
from thor_trt import contracts, native
from thor_trt.contracts.vsa import TILE_SLOTS
from thor_trt.definitions.vsa import vsa_attention


def run() -> list[Row]:
    require_gpu()
    return [_measure(*size) for size in sizes("vsa_attention")]


def _measure(name: str, grid: tuple[int, ...]) -> Row:
    kept = contracts.kept_tiles(grid, SPARSITY)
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
    peer = flex_with_random_blocks(blocks.shape[-1], TILE_SLOTS, kept)
    return compare(name, ours, "FlexAttention", peer, error)
