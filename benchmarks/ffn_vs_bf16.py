"""The whole FFN plugin against the same region compiled by PyTorch in BF16."""

from __future__ import annotations

import torch

from benchmarks import tuned_peers
from benchmarks.row import Row
from benchmarks.timing import compare, relative_error, require_gpu
from benchmarks.wan_sizes import GRID, HIDDEN, TOKENS, WIDTH
from tests.ops import cases, harness
from thor_trt import definitions, native


def run() -> list[Row]:
    return [measure("ffn_vs_bf16", fp8=False)]


def measure(name: str, fp8: bool) -> Row:
    require_gpu()
    op, inputs = cases.ffn_case((1, *GRID), WIDTH, HIDDEN, device="cuda")
    outputs = native.run(op, inputs)
    harness.assert_matches(op, inputs, outputs, native.tactic(op).arithmetic)
    (exact,) = definitions.run(op, inputs, "exact")
    error = relative_error(outputs[0] - inputs[0], exact - inputs[0])

    peer, x = torch.compile(tuned_peers.ffn(fp8), dynamic=False), inputs[0].view(TOKENS, WIDTH)
    peer_name = "compiled FP8" if fp8 else "compiled BF16"
    return compare(name, lambda: native.run(op, inputs), peer_name, lambda: peer(x), error)
