"""The attention plugin, with its norms, RoPE, selection and quantisation, against FlexAttention."""

from __future__ import annotations

import dataclasses

from benchmarks.row import Row
from benchmarks.timing import compare, relative_error, require_gpu
from benchmarks.wan_sizes import GRID, HEADS, SPARSITY, TOKENS, flex_with_random_blocks
from tests.ops import cases, harness
from thor_trt import contracts, native
from thor_trt.definitions.sparse_attention import sparse_attention


def run() -> list[Row]:
    require_gpu()
    kept = contracts.kept_blocks(TOKENS, SPARSITY)
    op, inputs = cases.attention_case((1, *GRID), HEADS, kept=kept, device="cuda")
    telling = dataclasses.replace(op, output_blocks=1)
    (y,), (_, blocks) = native.run(op, inputs), native.run(telling, inputs)
    harness.assert_matches(telling, inputs, [y, blocks], op.precision)
    error = relative_error(y, sparse_attention(op, cases.named(op, inputs), "exact", blocks)[0])
    peer = flex_with_random_blocks(blocks.shape[-1], contracts.KEY_BLOCK, kept)
    return [
        compare("sparse_attention", lambda: native.run(op, inputs), "FlexAttention", peer, error)
    ]
