"""The attention plugin, with its norms, RoPE, selection and quantisation, against FlexAttention."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator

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
from thor_trt.definitions.sparse_attention import sparse_attention
from thor_trt.kernels import native


@reported
def run() -> Iterator[Row]:
    require_gpu()
    for size in sizes("sparse_attention"):
        yield _measure(*size)


def _measure(name: str, grid: tuple[int, ...]) -> Row:
    reserve_rows(grid, 2)
    tokens = math.prod(grid)
    kept = contracts.kept_blocks(tokens, SPARSITY)
    peer = flex_with_random_blocks(-(-tokens // contracts.KEY_BLOCK), contracts.KEY_BLOCK, kept)

    reserve_rows(grid, 13)
    op, inputs = cases.attention_case((1, *grid), HEADS, kept=kept, device="cuda")
    telling = dataclasses.replace(op, output_blocks=1)
    (y,), (_, blocks) = native.run(op, inputs), native.run(telling, inputs)
    harness.assert_matches(telling, inputs, [y, blocks], op.precision)
    error = relative_error(y, sparse_attention(op, cases.named(op, inputs), "exact", blocks)[0])
    row = compare(name, lambda: native.run(op, inputs), "FlexAttention", peer, error)
    return with_floor(row, plugin_demand(op, inputs) + moving(inputs[0], y))
