"""Our side alone over many sizes, awkward ones among them: time against the floor, and memory."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from benchmarks.common import device_weights
from benchmarks.common.cliffs import flags
from benchmarks.common.floors import Demand, Meter, moving, with_floor
from benchmarks.common.row import Row
from benchmarks.common.timing import Work, captured, median_ms, randn, require_gpu
from benchmarks.qwen import random_model
from benchmarks.qwen.qwen_check import Checker
from benchmarks.qwen.qwen_config import NEXT_80B
from benchmarks.runner.gpu import alone, reserve_memory
from benchmarks.runner.link import reported
from benchmarks.wan.wan_block import Block, nvfp4_plan
from benchmarks.wan.wan_sizes import GRID, LARGE_GRID, SHORT_GRID, SPARSITY, reserve_rows
from export.qwen.graph import build_plan
from export.surgery.plan import Plan
from export.wan.options import Attention
from thor_trt import Error, contracts
from thor_trt.bundle.onnx_files import ports
from thor_trt.bundle.ports import next_state
from thor_trt.kernels import native
from thor_trt.models.qwen import DEFAULT_CONTEXT
from thor_trt.runtime.eager.arrays import torch_type
from thor_trt.runtime.eager.graph_runner import GraphRunner, RunPlugin

GRIDS = (
    (1, 15, 26),
    (4, 16, 16),  # Whole blocks of 256 tokens, and then one token more.
    (5, 5, 41),
    (1, 30, 52),  # A picture.
    (16, 16, 29),  # As above.
    (11, 25, 27),
    SHORT_GRID,
    (13, 31, 41),
    GRID,
    LARGE_GRID,
)
MODES: dict[str, tuple[Attention, float]] = {
    "fp8": ("fp8", SPARSITY),
    "fp8_dense": ("fp8", 0),
    "bf16": ("bf16", SPARSITY),
    "mxfp8": ("mxfp8", 0),
    "vsa": ("vsa", SPARSITY),
}
ROWS = (1, 2, *(n + more for n in (8, 16, 38, 64, 128, 256, 512, 1024, 2048) for more in (0, 1)))
CONTEXTS = (1024, 1025, 10240, 32768, 32769, 262144, 327680)

_ROUND_MS = 25
_DELTA_LAYER, _ATTENTION_LAYER = 0, 1


@reported
def run() -> Iterator[Row]:
    require_gpu()
    plans = {attention: nvfp4_plan(2, attention) for attention, _ in MODES.values()}
    config = dataclasses.replace(NEXT_80B, layers=NEXT_80B.layers[-2:])
    qwen, _ = build_plan(config, random_model.OPTIONS)
    sweeps = {"Qwen": _qwen_sweeps(qwen)}
    sweeps |= {mode: _wan_sweep(mode, plans[MODES[mode][0]]) for mode in MODES}
    failures = []
    for name, sweep in sweeps.items():
        try:
            yield from sweep
        except (Error, AssertionError) as error:  # A size that fails costs only its own sweep.
            failures.append(f"{name}: {error}")
    if failures:
        raise AssertionError("; ".join(failures))


def _sweep(series: str, rows: Iterator[Row]) -> Iterator[Row]:
    smaller = None
    for row in rows:
        named = dataclasses.replace(row, name=f"scaling_{series}_{row.details['tokens']}")
        yield named.with_details(series=series, flags=flags(smaller, row) if smaller else [])
        smaller = row


def _measure(work: Work, tokens: int, demand: Demand, error: float) -> Row:
    """The memory is all that a call allocates: outputs, activations and workspace."""
    torch.cuda.reset_peak_memory_stats()
    resting = torch.cuda.memory_allocated()
    work()
    peak = torch.cuda.max_memory_allocated() - resting
    ms = median_ms(captured(work), _ROUND_MS)
    row = with_floor(Row("", torch.cuda.get_device_name(), ms, "itself", ms, error), demand)
    if row.floor_ms:
        row = dataclasses.replace(row, peer="its floor", peer_ms=row.floor_ms)
    return row.with_details(tokens=tokens, peak_bytes=peak, peak_bytes_per_token=peak / tokens)


def _wan_sweep(mode: str, plan: Plan) -> Iterator[Row]:
    reserve_memory(5)
    weights = device_weights.random_weights(plan)
    yield from _sweep(f"wan_{mode}", (_wan_block(mode, plan, weights, grid) for grid in GRIDS))


def _wan_block(mode: str, plan: Plan, weights: Mapping[str, Tensor], grid: Sequence[int]) -> Row:
    attention, sparsity = MODES[mode]
    tokens, is_vsa = math.prod(grid), attention == "vsa"
    reserve_rows(grid, 19 if is_vsa else 13)
    kept = (
        contracts.kept_tiles(grid, sparsity) if is_vsa else contracts.kept_blocks(tokens, sparsity)
    )
    block = Block(plan.model, weights, grid, kept)
    with alone():  # One turn for all the plugins' tuning.
        demand = block.demand()
    return _measure(block, tokens, demand, block.sampled_error()).with_details(grid=list(grid))


def _qwen_sweeps(plan: Plan) -> Iterator[Row]:
    reserve_memory(8)
    measure = functools.partial(_qwen_layer, plan, random_model.random_weights(plan, "cuda"))
    for series, layer in ("qwen_deltanet", _DELTA_LAYER), ("qwen_attention", _ATTENTION_LAYER):
        yield from _sweep(series, (measure(layer, rows, CONTEXTS[0], rows) for rows in ROWS))
    yield from _sweep("qwen_context", (measure(_ATTENTION_LAYER, 1, n - 1, n) for n in CONTEXTS))
    turns = (measure(_ATTENTION_LAYER, n, DEFAULT_CONTEXT - n, n) for n in ROWS)
    yield from _sweep("qwen_long_chat", turns)


def _qwen_layer(
    plan: Plan, weights: Mapping[str, Tensor], layer: int, rows: int, position: int, tokens: int
) -> Row:
    """A mixer and its experts, for `rows` tokens after `position` others."""
    sizes = {"slots": 1, "capacity": max(DEFAULT_CONTEXT, position + rows)}
    states = {
        name: torch.randn(
            [sizes[size] if isinstance(size, str) else size for size in port.shape],
            dtype=torch_type(port.dtype),
            device="cuda",
        )
        for name, port in ports(plan.model.graph.input).items()
        if name.endswith(f".{layer}")
    }
    x, y = f"stream.{layer}", f"stream.{layer + 1}"
    inputs = {x: randn(1, rows, NEXT_80B.width), **states}
    for name, count in ("lengths", rows), ("positions", position), ("slots", 0):
        inputs[name] = torch.tensor([count], dtype=torch.int32, device="cuda")

    def bound(run_plugin: RunPlugin) -> Callable[[], object]:
        updated = {next_state(name): name for name in states}
        runner = GraphRunner(plan.model, weights, run_plugin, "cuda", list(inputs), [y], updated)
        return lambda: runner(inputs)

    meter, checker = Meter(), Checker(native.run)
    with alone():
        bound(meter)()
    bound(checker)()
    return _measure(bound(native.run), tokens, meter.demand + moving(inputs[x]) * 2, checker.error)
