"""One layer's experts for a prompt, against their weights' bytes at a large copy's bandwidth."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.common.floors import moving, plugin_demand, with_floor
from benchmarks.common.row import Row
from benchmarks.common.timing import captured, copy_moving, median_ms, relative_error, require_gpu
from benchmarks.qwen.moe_decode import COPY_BYTES, EXPERTS, HIDDEN, TOP_K, WIDTH
from benchmarks.runner.gpu import alone, reserve_memory
from benchmarks.runner.link import reported
from tests.plugins.ops.fused_moe_cases import assert_moe_matches, moe_case
from thor_trt import definitions
from thor_trt.kernels import native

PROMPTS = 2048, 256
LAYERS = 4  # They share their weights, which are ten times the size of L2 or more.
ROUND_MS = 100


def measure(name: str, experts: int, top_k: int) -> Iterator[Row]:
    op, (prompt, *weights) = moe_case(
        (1, max(PROMPTS)), WIDTH, HIDDEN, experts, top_k=top_k, shared_format="fp8", device="cuda"
    )
    for tokens in PROMPTS:
        x = prompt[:, :tokens]
        inputs = [x, *weights]
        (y,) = native.run(op, inputs)
        arithmetic = native.tactic(op).arithmetic
        assert_moe_matches(op, inputs, y, arithmetic)
        error = relative_error(y - x, definitions.run(op, inputs, arithmetic)[0] - x)
        demand = plugin_demand(op, inputs)
        layers = captured(*[partial(native.run, op, inputs)] * LAYERS)
        with alone():
            peer_ms = median_ms(copy_moving(COPY_BYTES), ROUND_MS) * demand.bytes / COPY_BYTES
            ours_ms = median_ms(layers, ROUND_MS) / LAYERS
        card, peer = torch.cuda.get_device_name(), "the weights at copy bandwidth"
        row = Row(f"{name}_{tokens}", card, ours_ms, peer, peer_ms, error)
        yield with_floor(row, demand + moving(x, y))


@reported
def run() -> Iterator[Row]:
    require_gpu()
    reserve_memory(6)
    yield from measure("moe_prefill", EXPERTS, TOP_K)
    yield from measure("moe_35b_prefill", 256, 8)
