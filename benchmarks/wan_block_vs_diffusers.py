"""A checkpoint of A14B's width is written by diffusers, exported, verified and timed.

The rows are one block, and a whole step of 40 blocks whose weights are made on the GPU.
"""

from __future__ import annotations

import functools
import tempfile
from pathlib import Path

import onnx
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.device_weights import random_weights
from benchmarks.row import Row
from benchmarks.timing import Work, compare, median_ms, randn, relative_error, require_gpu
from benchmarks.wan_sizes import (
    GRID,
    HEADS,
    HIDDEN,
    SPARSITY,
    TEXT_TOKENS,
    TEXT_WIDTH,
    TOKENS,
    WIDTH,
)
from export.__main__ import main as export
from export.wan import miniature
from export.wan.config import DEFAULTS
from export.wan.graph import build_plan
from thor_trt import contracts, definitions, native
from thor_trt.runtime.cuda_graphs import Replayer
from thor_trt.runtime.graph_runner import GraphRunner
from thor_trt.runtime.torch_backends import read_model, read_weights

_EXPORTED_BLOCKS = 2
_LIMIT = 0.2  # Against the same weights with unrounded activations; NVFP4 adds 0.095 a layer.
_exact = functools.partial(definitions.run, arithmetic="exact")


def run() -> list[Row]:
    require_gpu()
    with tempfile.TemporaryDirectory() as folder:
        checkpoint, bundle = Path(folder, "checkpoint"), Path(folder, "bundle")
        sizes = {"num_attention_heads": HEADS, "ffn_dim": HIDDEN, "text_dim": TEXT_WIDTH}
        miniature.write(checkpoint, "t2v", 0, num_layers=_EXPORTED_BLOCKS, **sizes)
        model = ["--model", str(checkpoint)]
        if export(["wan22", *model, "--precision", "nvfp4", "--no-build", "--out", str(bundle)]):
            raise AssertionError("the export failed")
        if export(["verify", str(bundle), *model, "--backend", "cuda"]):
            raise AssertionError("the bundle does not match diffusers")
        block = _one_block(checkpoint, bundle / "transformer.onnx")
    return [block, _whole_step(block)]


def _kept_blocks() -> Tensor:
    return torch.tensor([contracts.kept_blocks(TOKENS, SPARSITY)], dtype=torch.int32, device="cuda")


def _latents(frames: int, rows: int, columns: int) -> Tensor:
    return randn(1, DEFAULTS["in_channels"], frames, 2 * rows, 2 * columns)


def checked_block(
    model: onnx.ModelProto, weights: dict[str, Tensor]
) -> tuple[Work, tuple[Tensor, Tensor, Tensor], float]:
    """A call of the first block at full size; its x, text and modulation; and its error."""
    x, text, modulation = (
        randn(1, *GRID, WIDTH),
        randn(1, TEXT_TOKENS, WIDTH),
        randn(1, 6, WIDTH) / 10,
    )
    inputs = {
        "stream.0": x,
        "context": text,
        "modulation": modulation.float().unsqueeze(1),
        "kept_blocks": _kept_blocks(),
    }
    ours, exact = (
        GraphRunner(model, weights, run_plugin, "cuda", list(inputs), ["stream.1"])
        for run_plugin in (native.run, _exact)
    )
    error = relative_error(ours(inputs)["stream.1"] - x, exact(inputs)["stream.1"] - x, _LIMIT)
    return lambda: ours(inputs), (x, text, modulation), error


def _one_block(checkpoint: Path, graph: Path) -> Row:
    from diffusers import WanTransformer3DModel

    model = read_model(graph)
    ours, (x, text, modulation), error = checked_block(model, read_weights(model, graph, "cuda"))
    upstream = WanTransformer3DModel.from_pretrained(checkpoint / "transformer")
    rope = upstream.rope.cuda()(_latents(*GRID))
    peer = torch.compile(upstream.blocks[0].to("cuda", torch.bfloat16), dynamic=False)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return compare(
            "wan_block_vs_diffusers",
            ours,
            "diffusers compiled, dense BF16",
            lambda: peer(x.view(1, TOKENS, WIDTH), text, modulation, rope),
            error,
        )


def _whole_step(block: Row) -> Row:
    plan = build_plan(
        DEFAULTS, precision="nvfp4", attention="fp8", per_frame_timestep=False, plugins=True
    )
    weights = random_weights(plan)
    ours = functools.partial(Replayer().run, GraphRunner(plan.model, weights, native.run, "cuda"))
    inputs = {
        "hidden_states": _latents(3, 8, 10),  # The definitions would take a minute at full size.
        "timestep": torch.tensor([900.0], device="cuda"),
        "encoder_hidden_states": randn(1, TEXT_TOKENS, TEXT_WIDTH),
        "kept_blocks": _kept_blocks(),
    }
    exact = GraphRunner(plan.model, weights, _exact, "cuda")
    error = relative_error(ours(inputs)["sample"], exact(inputs)["sample"], _LIMIT)
    inputs["hidden_states"] = _latents(*GRID)
    if not ours(inputs)["sample"].isfinite().all():
        raise AssertionError("the full-size result is not finite")
    layers = DEFAULTS["num_layers"]
    peer = f"{layers} times one block of {block.peer}"
    return Row(
        "wan_step", block.card, median_ms(lambda: ours(inputs)), peer, layers * block.peer_ms, error
    )
