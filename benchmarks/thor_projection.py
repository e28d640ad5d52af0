"""Projects times on Thor from counted FLOPs and bytes: `python -m benchmarks.thor_projection`.

It measures nothing, and needs neither a GPU nor weights. docs/thor.md has the result.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import onnx

from benchmarks.qwen_config import NEXT_80B
from export.qwen import graph as qwen_graph
from export.qwen.options import Options
from export.wan import graph as wan_graph
from export.wan.config import DEFAULTS
from thor_trt import contracts
from thor_trt.contracts import WeightFormat
from thor_trt.costs.counting import Call
from thor_trt.costs.graph import cost_of, plugin_calls
from thor_trt.runtime.shapes import dimensions

CONTEXT = 2048


@dataclass(frozen=True)
class Rates:
    """TFLOP/s for each kind of product, and GB/s."""

    teraflops: dict[str, float]
    gigabytes: float
    overlaps: bool  # Whether a plugin's traffic hides behind its products.

    def seconds(self, call: Call) -> float:
        cost = cost_of(call)
        in_layers = _layer_flops(call) if isinstance(call.op, contracts.ProjectedAttention) else 0
        products = (cost.flops - in_layers) / self.teraflops[_kind(call.op)] / 1e12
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


def _layer_flops(call: Call) -> int:
    """Of the NVFP4 layers in a `ProjectedAttention`. A byte holds two weights."""
    return 2 * call.rows() * 2 * call.bytes("query_weight", "out_weight")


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


def _print_wan(precision: WeightFormat) -> None:
    config, blocks = {**DEFAULTS, "num_layers": 1}, DEFAULTS["num_layers"]
    plan = wan_graph.build_plan(
        config, precision=precision, attention="fp8", per_frame_timestep=False, plugins=True
    )
    model = _without_weights(plan.model)
    for width, height, sparsity in (832, 480, 0.9), (832, 480, 0), (1280, 720, 0.9):
        latents = (21, height // 8, width // 8)
        inputs = {"hidden_states": (1, 16, *latents), "encoder_hidden_states": (1, 512, 4096)}
        calls = plugin_calls(
            model, inputs, contracts.kept_blocks(math.prod(latents) // 4, sparsity)
        )
        every = [
            x
            for name, x in calls.items()
            for _ in range(blocks if name.startswith("blocks.") else 1)
        ]
        flops, size, (fast, slow) = _totals(every)
        case = f"`{precision}` | {width}x{height} | {sparsity:g}"
        print(f"| {case} | {flops:.0f} | {size:.0f} | {fast:.1f} to {slow:.1f} |")


def _print_qwen(precision: WeightFormat, dense: WeightFormat) -> None:
    plan, _ = qwen_graph.build_plan(NEXT_80B, Options(precision, dense))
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
        f"{n / slow:.0f} to {n / fast:.0f}" for n, (fast, slow) in ((1, decode), (CONTEXT, prefill))
    )
    print(f"| `{precision}` | `{dense}` | {size:.2f} | {' | '.join(speeds)} |")


def main() -> None:
    print("A projection, not a measurement.\n\nA14B, one call for 81 frames:")
    print("| Precision | Size | Sparsity | TFLOP | GB | Seconds |")
    _print_wan("nvfp4")
    _print_wan("fp8")
    print(f"\nQwen3-Next-80B, at a context of {CONTEXT}:")
    print("| Precision | Dense | GB a token | Tokens a second, decode | Prefill |")
    _print_qwen("nvfp4", "fp8")
    _print_qwen("nvfp4", "nvfp4")


if __name__ == "__main__":
    main()
