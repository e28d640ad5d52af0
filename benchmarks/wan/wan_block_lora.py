"""What a LoRA of rank 64 on every layer costs: in one NVFP4 block of A14B, and to put it in."""

from __future__ import annotations

import copy
import dataclasses
import itertools
import math
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from benchmarks.common.device_weights import random_weights
from benchmarks.common.row import Row
from benchmarks.common.timing import compare, relative_error, require_gpu
from benchmarks.runner.gpu import alone, reserve_memory
from benchmarks.runner.link import reported
from benchmarks.wan.wan_block import Block, nvfp4_plan
from benchmarks.wan.wan_sizes import GRID, SPARSITY, TOKENS, reserve_rows
from export.surgery.plan import Plan
from export.wan.source.config import DEFAULTS
from thor_trt import Lora, contracts
from thor_trt.bundle import adjustable
from thor_trt.bundle.lora_ports import FACTORS
from thor_trt.bundle.manifest import Manifest
from thor_trt.bundle.onnx_files import initializer_ports
from thor_trt.models.wan import EXPERTS
from thor_trt.runtime.backend import Graph
from thor_trt.runtime.eager.backend import TorchBackend
from thor_trt.runtime.eager.standard_ops import TORCH_TYPES
from thor_trt.video.lora_weights import Layout
from thor_trt.video.transformer import WanTransformer

RANK = 64

_SWAP_BUDGET_MS = 2000
_MANIFEST = Manifest(
    format_version=1,
    model="wan22",
    source={},
    options={},
    config={"patch": DEFAULTS["patch_size"]},
    parts={part: {"onnx": "", "data": ""} for part in EXPERTS},
    files={},
)


@reported
def run() -> Iterator[Row]:
    require_gpu()
    plan = nvfp4_plan(blocks=2)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "lora.safetensors")
        without, with_lora = blocks(plan, path)
        error = with_lora.sampled_error()
        yield compare("wan_block_lora", with_lora, "the same block with no LoRA", without, error)
        del without, with_lora
        yield swap(plan, path)


def blocks(plan: Plan, path: Path) -> tuple[Block, Block]:
    """Without a LoRA, and with one that is half as large as the weights."""
    kept = contracts.kept_blocks(TOKENS, SPARSITY)
    reserve_rows(GRID, 14)
    weights = random_weights(plan)
    names = adjustable.most_rows(plan.model.graph.initializer)
    own = {name: x.clone() if name in names else x for name, x in weights.items()}
    graph = TorchBackend("cuda").add(EXPERTS[0], plan.model, own)
    _write_lora(path, plan)
    WanTransformer(graph, _MANIFEST, EXPERTS[0]).set_loras([Lora(path, 0.5)])
    changed = weights | {name: _weight(graph, name) for name in names}
    return Block(plan.model, weights, GRID, kept), Block(plan.model, changed, GRID, kept)


def swap(plan: Plan, path: Path) -> Row:
    """Of both experts, from a file in the page cache. No matrix is read, so they are empty."""
    plan, backend = _with_the_weights_of_all_blocks(plan), TorchBackend("cuda")
    reserve_memory(3)
    graphs = [backend.add(part, plan.model, _small_weights(plan)) for part in EXPERTS]
    experts = [WanTransformer(x, _MANIFEST, part) for x, part in zip(graphs, EXPERTS, strict=True)]
    tensors, lora, seconds = _write_lora(path, plan), Lora(path), []
    for strength in 0.25, 0.5:  # The first also makes room.
        with alone():
            start = time.perf_counter()
            for expert in experts:
                expert.set_loras([dataclasses.replace(lora, strength=strength)])
            backend.synchronize()
            seconds.append(time.perf_counter() - start)
    layer = "blocks.39.ffn.net.2"
    expected = strength * tensors[f"{layer}.lora_A.weight"].flatten()
    first = int(_weight(graphs[1], f"{layer}.lora")[0, 1])
    found = _weight(graphs[1], FACTORS)[first : first + len(expected)].cpu()
    card, error = torch.cuda.get_device_name(), relative_error(found, expected, 0.004)
    row = Row("wan_lora_swap", card, 1e3 * max(seconds), "a budget of 2 s", _SWAP_BUDGET_MS, error)
    return row.with_details(seconds=seconds)


def _with_the_weights_of_all_blocks(plan: Plan) -> Plan:
    """A swap touches no node, and to trace them all would take long."""
    model = copy.deepcopy(plan.model)
    first = [x for x in plan.model.graph.initializer if x.name.startswith("blocks.0.")]
    for block, tensor in itertools.product(range(2, DEFAULTS["num_layers"]), first):
        model.graph.initializer.append(tensor)
        model.graph.initializer[-1].name = tensor.name.replace(".0.", f".{block}.", 1)
    return Plan(model, ())


def _weight(graph: Graph, name: str) -> Tensor:
    return torch.from_dlpack(graph.adjustable(name))


def _small_weights(plan: Plan) -> dict[str, Tensor]:
    small = adjustable.most_rows(plan.model.graph.initializer)
    return {
        x.name: torch.ones(*x.dims if x.name in small else [0], device="cuda").to(
            TORCH_TYPES[x.data_type]
        )
        for x in plan.model.graph.initializer
        if not x.raw_data
    }


def _write_lora(path: Path, plan: Plan) -> dict[str, Tensor]:
    """In FP16, as most are, with a pair for every matrix and a delta for every bias."""
    layout, tensors = Layout(initializer_ports(plan.model.graph)), {}
    for key, (outputs, inputs) in (
        (x, layout.shapes[x]) for x in filter(layout.is_matrix, layout.shapes)
    ):
        shapes = {
            "lora_A.weight": (RANK, inputs),
            "lora_B.weight": (outputs, RANK),
            "diff_b": (outputs,),
        }
        for name, shape in shapes.items():
            values = torch.randn(shape, device="cuda") / math.sqrt(shape[-1])
            tensors[key.removesuffix("weight") + name] = values.half().cpu()
    save_file(tensors, path)
    return tensors
