"""One layer's experts for a prompt, against their weights' bytes at a large copy's bandwidth."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from benchmarks.common.floors import moving, plugin_demand, with_floor
from benchmarks.common.row import Row
from benchmarks.common.timing import captured, copy_moving, median_ms, relative_error, require_gpu
from benchmarks.qwen.moe_decode import COPY_BYTES, EXPERTS, HIDDEN, TOP_K, WIDTH
from benchmarks.runner.gpu import alone, reserve_memory
from benchmarks.runner.link import reported
from tests.plugins.ops.cases import named
from tests.plugins.ops.fused_moe_cases import moe_case
from tests.plugins.ops.harness import OWN_ERROR, find_tactic
from thor_trt.contracts import FusedMoe
from thor_trt.kernels import native

PROMPTS = 2048, 256
LAYERS = 4  # They share their weights, which are several times the size of L2.
ROUND_MS = 100
TOP_K_35B = 8  # Of half as many experts.


def measure(name: str, op: FusedMoe, tensors: Sequence[Tensor]) -> Iterator[Row]:
    """The error is from `portable`, since the definition takes the experts one by one."""
    tactic = native.tactic(op)
    for tokens in PROMPTS:
        x = tensors[0][:, :tokens]
        inputs = [x, *tensors[1:]]
        (y,) = native.run(op, inputs, tactic)
        (expected,) = native.run(op, inputs, find_tactic(op, "portable"))
        error = relative_error(y - x, expected - x, 3 * OWN_ERROR[tactic.arithmetic])
        demand = plugin_demand(op, inputs)
        layers = captured(*[partial(native.run, op, inputs, tactic)] * LAYERS)
        copy = copy_moving(COPY_BYTES)
        with alone():
            peer_ms = median_ms(copy, ROUND_MS) * demand.bytes / COPY_BYTES
            ours_ms = median_ms(layers, ROUND_MS) / LAYERS
        card, peer = torch.cuda.get_device_name(), "the weights at copy bandwidth"
        row = Row(f"{name}_{tokens}", card, ours_ms, peer, peer_ms, error)
        yield with_floor(row, demand + moving(x, y))


@reported
def run() -> Iterator[Row]:
    require_gpu()
    reserve_memory(5)
    op, inputs = moe_case(
        (1, max(PROMPTS)), WIDTH, HIDDEN, EXPERTS, top_k=TOP_K, shared_format="fp8", device="cuda"
    )
    yield from measure("moe_prefill", op, inputs)
    halves = [
        tensor[: len(tensor) // 2] if port.startswith(("router", "gate_up_", "down_")) else tensor
        for port, tensor in named(op, inputs).items()
    ]
    yield from measure("moe_35b_prefill", dataclasses.replace(op, top_k=TOP_K_35B), halves)
