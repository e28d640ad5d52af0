"""A checkpoint of A14B's width is written by diffusers, exported, verified and timed.

The rows are one block, and a whole step of 40 blocks whose weights are made on the GPU.
"""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.common.device_weights import random_weights
from benchmarks.common.floors import Demand, with_floor
from benchmarks.common.row import Row
from benchmarks.common.timing import compare, median_ms, randn, relative_error, require_gpu
from benchmarks.runner.gpu import reserve_memory
from benchmarks.runner.link import reported
from benchmarks.wan.wan_block import LIMIT, Block, nvfp4_plan, run_exactly
from benchmarks.wan.wan_sizes import (
    GRID,
    HEADS,
    HIDDEN,
    SPARSITY,
    TEXT_TOKENS,
    TEXT_WIDTH,
    TOKENS,
    WIDTH,
    reserve_rows,
)
from export.__main__ import main as export
from export.surgery.plan import Plan
from export.wan.source import miniature
from export.wan.source.config import DEFAULTS
from thor_trt import contracts
from thor_trt.kernels import native
from thor_trt.runtime.eager.backend import read_model, read_weights
from thor_trt.runtime.eager.cuda_graphs import Replayer
from thor_trt.runtime.eager.graph_runner import GraphRunner

_EXPORTED_BLOCKS = 2
_KEPT = contracts.kept_blocks(TOKENS, SPARSITY)


@reported
def run() -> Iterator[Row]:
    require_gpu()
    plan = nvfp4_plan(DEFAULTS["num_layers"])
    with tempfile.TemporaryDirectory() as folder:
        checkpoint, bundle = Path(folder, "checkpoint"), Path(folder, "bundle")
        sizes = {"num_attention_heads": HEADS, "ffn_dim": HIDDEN, "text_dim": TEXT_WIDTH}
        miniature.write(checkpoint, "t2v", 0, num_layers=_EXPORTED_BLOCKS, **sizes)
        model = ["--model", str(checkpoint)]
        if export(["wan22", *model, "--precision", "nvfp4", "--no-build", "--out", str(bundle)]):
            raise AssertionError("the export failed")
        reserve_memory(8)
        if export(["verify", str(bundle), *model, "--backend", "cuda"]):
            raise AssertionError("the bundle does not match diffusers")
        block, demand = _one_block(checkpoint, bundle / "transformer.onnx")
    yield with_floor(block, demand)
    yield with_floor(_whole_step(plan, block), demand * DEFAULTS["num_layers"])


def _latents(frames: int, rows: int, columns: int) -> Tensor:
    return randn(1, DEFAULTS["in_channels"], frames, 2 * rows, 2 * columns)


def _one_block(checkpoint: Path, graph: Path) -> tuple[Row, Demand]:
    from diffusers import WanTransformer3DModel

    reserve_rows(GRID, 14)
    model = read_model(graph)
    ours = Block(model, read_weights(model, graph, "cuda"), GRID, _KEPT)
    demand, error = ours.demand(), ours.error()
    upstream = WanTransformer3DModel.from_pretrained(checkpoint / "transformer")
    rope = upstream.rope.cuda()(_latents(*GRID))
    peer = torch.compile(upstream.blocks[0].to("cuda", torch.bfloat16), dynamic=False)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        row = compare(
            "wan_block_vs_diffusers",
            ours,
            "diffusers compiled, dense BF16",
            lambda: peer(ours.x.view(1, TOKENS, WIDTH), ours.text, ours.modulation, rope),
            error,
        )
    return row, demand


def _whole_step(plan: Plan, block: Row) -> Row:
    reserve_memory(16)
    weights = random_weights(plan)
    ours = functools.partial(Replayer().run, GraphRunner(plan.model, weights, native.run, "cuda"))
    inputs = {
        "hidden_states": _latents(3, 8, 10),  # The definitions would take a minute at full size.
        "timestep": torch.tensor([900.0], device="cuda"),
        "encoder_hidden_states": randn(1, TEXT_TOKENS, TEXT_WIDTH),
        "kept_blocks": torch.tensor([_KEPT], dtype=torch.int32, device="cuda"),
    }
    exact = GraphRunner(plan.model, weights, run_exactly, "cuda")
    error = relative_error(ours(inputs)["sample"], exact(inputs)["sample"], LIMIT)
    inputs["hidden_states"] = _latents(*GRID)
    if not ours(inputs)["sample"].isfinite().all():
        raise AssertionError("the full-size result is not finite")
    layers = DEFAULTS["num_layers"]
    peer = f"{layers} times one block of {block.peer}"
    return Row(
        "wan_step", block.card, median_ms(lambda: ours(inputs)), peer, layers * block.peer_ms, error
    )
