"""Projects times on Thor from counted FLOPs and bytes: `python -m benchmarks.thor_projection`.

It measures nothing, and needs neither a GPU nor weights. `--write` puts the rates and the
results into docs/performance.md.
"""

from __future__ import annotations

import argparse
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx

from benchmarks.page.regions import filled, table
from benchmarks.qwen.qwen_config import NEXT_80B
from benchmarks.wan.wan_sizes import GRID, LARGE_GRID, SPARSITY, TEXT_TOKENS, TEXT_WIDTH
from export.qwen import graph as qwen_graph
from export.qwen.options import Options
from export.wan.source.config import DEFAULTS
from export.wan.transformer import graph as wan_graph
from thor_trt import contracts
from thor_trt.bundle.shapes import dimensions
from thor_trt.contracts import WeightFormat
from thor_trt.costs.calls import Call, plugin_calls
from thor_trt.costs.traffic import cost_of

PAGE = Path(__file__).parents[1] / "docs/performance.md"
CONTEXT = 2048
_PIXELS_PER_TOKEN = 16  # Along an edge.


@dataclass(frozen=True)
class Rates:
    """TFLOP/s for each kind of product, and GB/s."""

    teraflops: dict[str, float]
    gigabytes: float
    overlaps: bool  # Whether a plugin's traffic hides behind its products.

    def seconds(self, call: Call) -> float:
        op, cost = call.op, cost_of(call)
        in_layers = (
            op.layer_flops(call.shapes) if isinstance(op, contracts.ProjectedAttention) else 0
        )
        products = (cost.flops - in_layers) / self.teraflops[_kind(op)] / 1e12
        products += in_layers / self.teraflops["nvfp4"] / 1e12
        traffic = cost.bytes / self.gigabytes / 1e9
        return max(products, traffic) if self.overlaps else products + traffic


FAST = Rates({"nvfp4": 450, "fp8": 270, "bf16": 160, "attention": 208}, 216, overlaps=True)
SLOW = Rates({"nvfp4": 450, "fp8": 270, "bf16": 110, "attention": 104}, 130, overlaps=False)


def _kind(op: contracts.Op) -> str:
    if isinstance(op, contracts.FusedLinear):
        return op.weight_format
    if isinstance(op, contracts.FusedMoe):
        return op.expert_format
    if isinstance(op, contracts.SparseAttention | contracts.ProjectedAttention):
        return "attention"
    return "nvfp4" if isinstance(op, contracts.Nvfp4SplitNFfn) else "bf16"


def _without_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    for tensor in model.graph.initializer:
        if not tensor.raw_data:
            tensor.data_location = tensor.EXTERNAL
    return model


def _totals(calls: list[Call]) -> tuple[float, float, list[float]]:
    """TFLOP, GB, and the seconds at each end."""
    costs = [cost_of(call) for call in calls]
    seconds = [sum(map(rates.seconds, calls)) for rates in (FAST, SLOW)]
    return sum(x.flops for x in costs) / 1e12, sum(x.bytes for x in costs) / 1e9, seconds


@functools.cache
def a14b_graph(precision: WeightFormat) -> onnx.ModelProto:
    """With one block."""
    config = {**DEFAULTS, "num_layers": 1}
    plan = wan_graph.build_plan(
        config, precision=precision, attention="fp8", per_frame_timestep=False, plugins=True
    )
    return _without_weights(plan.model)


def a14b_calls(precision: WeightFormat, grid: Sequence[int], sparsity: float) -> dict[str, Call]:
    latents = (cells * patch for cells, patch in zip(grid, DEFAULTS["patch_size"], strict=True))
    inputs = {
        "hidden_states": (1, DEFAULTS["in_channels"], *latents),
        "encoder_hidden_states": (1, TEXT_TOKENS, TEXT_WIDTH),
    }
    kept = contracts.kept_blocks(math.prod(grid), sparsity)
    return plugin_calls(a14b_graph(precision), inputs, kept)


def _wan_rows(precision: WeightFormat) -> Iterator[list[str]]:
    for grid, sparsity in (GRID, SPARSITY), (GRID, 0), (LARGE_GRID, SPARSITY):
        every = [
            x
            for name, x in a14b_calls(precision, grid, sparsity).items()
            for _ in range(DEFAULTS["num_layers"] if name.startswith("blocks.") else 1)
        ]
        flops, size, (fast, slow) = _totals(every)
        pixels = f"{_PIXELS_PER_TOKEN * grid[2]}x{_PIXELS_PER_TOKEN * grid[1]}"
        case = [f"`{precision}`", pixels, f"{sparsity:g}"]
        yield [*case, f"{flops:.0f}", f"{size:.0f}", f"{fast:.1f} to {slow:.1f}"]


def _qwen_row(dense: WeightFormat) -> list[str]:
    plan, _ = qwen_graph.build_plan(NEXT_80B, Options("nvfp4", dense))
    model = _without_weights(plan.model)

    def totals(tokens: int) -> tuple[float, float, list[float]]:
        inputs = {
            value.name: tuple(
                size or (CONTEXT if axis == 2 else 1)
                for axis, size in enumerate(dimensions(value.type))
            )
            for value in model.graph.input
        }
        return _totals(list(plugin_calls(model, inputs | {"input_ids": (1, tokens)}).values()))

    (_, size, decode), (*_, prefill) = totals(1), totals(CONTEXT)
    speeds = (
        f"{_two_digits(n / slow)} to {_two_digits(n / fast)}"
        for n, (fast, slow) in ((1, decode), (CONTEXT, prefill))
    )
    return [f"`{dense}`", f"{size:.2f}", *speeds]


def _two_digits(value: float) -> str:
    return f"{float(f'{value:.2g}'):g}"


def rates_table() -> str:
    def cells(rates: Rates) -> list[str]:
        gemms = ", ".join(f"{rates.teraflops[kind]:g}" for kind in ("nvfp4", "fp8", "bf16"))
        time = "The longer" if rates.overlaps else "The sum"
        return [gemms, f"{rates.teraflops['attention']:g}", f"{rates.gigabytes:g}", time]

    titles = ["NVFP4, FP8 and BF16 GEMM, TFLOP/s", "FP8 attention, TFLOP/s", "Memory, GB/s"]
    titles.append("Of its products and its traffic, a plugin takes")
    rows = zip(titles, cells(FAST), cells(SLOW), strict=True)
    return table(("Rate", "Fast end", "Slow end"), rows)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.thor_projection", description=__doc__
    )
    parser.add_argument("--write", action="store_true", help="also into docs/performance.md")
    write = parser.parse_args().write
    wan = ("Precision", "Size", "Sparsity", "TFLOP", "GB", "Projected seconds")
    qwen = ("`--dense`", "GB a token", "Projected tokens a second: decode", "Prefill")
    tables = {
        "rates": rates_table(),
        "wan": table(wan, [*_wan_rows("nvfp4"), *_wan_rows("fp8")]),
        "qwen": table(qwen, [_qwen_row("fp8"), _qwen_row("nvfp4")]),
    }
    print("A projection, not a measurement.", *tables.values(), sep="\n\n")
    if write:
        PAGE.write_text(filled(PAGE.read_text(), tables))


if __name__ == "__main__":
    main()
