"""The 80B model's experts for a few tokens, against their bytes at a large copy's bandwidth."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from benchmarks.common.floors import chosen_experts, moving, plugin_demand, with_floor
from benchmarks.common.row import Row
from benchmarks.common.timing import copy_moving, median_ms, relative_error, require_gpu
from benchmarks.runner.gpu import alone, reserve_memory
from benchmarks.runner.link import reported
from tests.plugins.ops.cases import named
from tests.plugins.ops.fused_moe_cases import assert_moe_matches, moe_case
from thor_trt import definitions
from thor_trt.kernels import native

WIDTH, HIDDEN, EXPERTS, TOP_K = 2048, 512, 512, 10
LAYERS = 12
COPY_BYTES = 1 << 30


def measure(name: str, batch: int, layers: int = LAYERS) -> Row:
    """The time of one layer in a graph of `layers`. Each has its own weights, so L2 is cold."""
    reserve_memory(4 + layers)
    op, inputs = moe_case((batch, 1), WIDTH, HIDDEN, EXPERTS, top_k=TOP_K, device="cuda")
    copies = [[tensor.clone() for tensor in inputs] for _ in range(layers)]
    native.run(op, inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for copy in copies:
            (y,) = native.run(op, copy)
    graph.replay()
    assert_moe_matches(op, inputs, y)
    error = relative_error(y - inputs[0], definitions.run(op, inputs)[0] - inputs[0])

    # Each chosen expert counts once, however many tokens chose it. The router does not count.
    chosen = chosen_experts(op, inputs)
    sizes = {port: tensor.nbytes for port, tensor in named(op, inputs).items()}
    routed = sum(size for port, size in sizes.items() if port.startswith(("gate_up", "down")))
    read = routed / EXPERTS * (chosen + 1)
    peer = f"{chosen} experts and the shared one at copy bandwidth"
    with alone():
        peer_ms = median_ms(copy_moving(COPY_BYTES)) * read / COPY_BYTES
        ours_ms = median_ms(graph.replay) / layers
    row = Row(name, torch.cuda.get_device_name(), ours_ms, peer, peer_ms, error)
    return with_floor(row, plugin_demand(op, inputs) + moving(inputs[0], y))


@reported
def run() -> Iterator[Row]:
    require_gpu()
    yield measure("moe_decode", 8)
    yield measure("moe_decode_batch_1", 1)
    # This one also pays for launching the graph, and for writing back what flushed L2.
    yield measure("moe_decode_alone", 8, layers=1)
