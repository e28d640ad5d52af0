"""The whole FFN plugin against the same region compiled by PyTorch in BF16."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import gelu, layer_norm, linear

from benchmarks.row import Row
from benchmarks.timing import compare, randn, relative_error, require_gpu
from benchmarks.wan_sizes import GRID, HIDDEN, TOKENS, WIDTH
from tests.ops import cases, harness
from thor_trt import definitions, native


def run() -> list[Row]:
    require_gpu()
    op, inputs = cases.ffn_case((1, *GRID), WIDTH, HIDDEN, device="cuda")
    outputs = native.run(op, inputs)
    harness.assert_matches(op, inputs, outputs, native.tactic(op).arithmetic)
    (exact,) = definitions.run(op, inputs, "exact")
    error = relative_error(outputs[0] - inputs[0], exact - inputs[0])

    up, down = randn(HIDDEN, WIDTH) / 70, randn(WIDTH, HIDDEN) / 70
    up_bias = randn(HIDDEN) / 10
    down_bias, shift, scale, gate = (randn(WIDTH) / 10 for _ in range(4))

    @torch.compile(dynamic=False)
    def peer(x: Tensor) -> Tensor:
        h = (layer_norm(x.float(), (WIDTH,)) * (1 + scale) + shift).bfloat16()
        return x + gate * linear(gelu(linear(h, up, up_bias), approximate="tanh"), down, down_bias)

    x = inputs[0].view(TOKENS, WIDTH)
    return [
        compare(
            "ffn_vs_bf16", lambda: native.run(op, inputs), "compiled BF16", lambda: peer(x), error
        )
    ]
