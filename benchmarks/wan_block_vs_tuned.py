"""One NVFP4 block of A14B, against compiled FP8 GEMMs with FlexAttention. A tenth is kept."""

from __future__ import annotations

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks import tuned_peers
from benchmarks.device_weights import random_weights
from benchmarks.row import Row
from benchmarks.timing import compare, randn, require_gpu
from benchmarks.wan_block_vs_diffusers import checked_block
from benchmarks.wan_sizes import SPARSITY, TOKENS, WIDTH
from export.wan.config import DEFAULTS
from export.wan.graph import build_plan
from thor_trt import contracts


def run() -> list[Row]:
    require_gpu()
    config = {**DEFAULTS, "num_layers": 2}
    plan = build_plan(
        config, precision="nvfp4", attention="fp8", per_frame_timestep=False, plugins=True
    )
    ours, _, error = checked_block(plan.model, random_weights(plan))
    blocks = -(-TOKENS // contracts.KEY_BLOCK)
    block = tuned_peers.sparse_block(blocks, contracts.kept_blocks(TOKENS, SPARSITY))
    peer, x = torch.compile(block, dynamic=False), randn(blocks * contracts.KEY_BLOCK, WIDTH)
    name = "compiled FP8 GEMMs and FlexAttention"
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return [compare("wan_block_vs_tuned", ours, name, lambda: peer(x), error)]
