"""One NVFP4 block of A14B, against compiled FP8 GEMMs with FlexAttention. A tenth is kept."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.common.device_weights import random_weights
from benchmarks.common.floors import with_floor
from benchmarks.common.row import Row
from benchmarks.common.timing import compare, randn, require_gpu
from benchmarks.runner.link import reported
from benchmarks.wan import tuned_peers
from benchmarks.wan.wan_block import Block, nvfp4_plan
from benchmarks.wan.wan_sizes import SPARSITY, WIDTH, reserve_rows, sizes
from export.surgery.plan import Plan
from thor_trt import contracts


@reported
def run() -> Iterator[Row]:
    require_gpu()
    plan = nvfp4_plan(blocks=2)
    for name, grid in sizes("wan_block_vs_tuned"):
        yield _measure(name, grid, plan)


def _measure(name: str, grid: tuple[int, ...], plan: Plan) -> Row:
    reserve_rows(grid, 6)
    tokens = math.prod(grid)
    blocks, kept = -(-tokens // contracts.KEY_BLOCK), contracts.kept_blocks(tokens, SPARSITY)
    peer = torch.compile(tuned_peers.sparse_block(blocks, kept), dynamic=False)
    x = randn(blocks * contracts.KEY_BLOCK, WIDTH)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        peer(x)

    reserve_rows(grid, 14)
    ours = Block(plan.model, random_weights(plan), grid, kept)
    demand, error = ours.demand(), ours.error()
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        row = compare(name, ours, "compiled FP8 GEMMs and FlexAttention", lambda: peer(x), error)
    return with_floor(row, demand)
