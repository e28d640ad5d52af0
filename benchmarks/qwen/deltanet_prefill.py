"""A prompt through `GatedDeltaNet`, against FLA's chunked rule between two compiled kernels."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.common.floors import moving, plugin_demand, with_floor
from benchmarks.common.row import Row
from benchmarks.common.timing import relative_error, require_gpu
from benchmarks.qwen.stateful_layers import DELTA_HEADS, compare_layers
from benchmarks.runner.gpu import reserve_memory
from benchmarks.runner.link import reported
from tests.plugins.ops import cases, stateful
from tests.plugins.ops.gated_delta_net_cases import delta_case
from thor_trt import Error
from thor_trt.contracts.gated_delta_net import CONV_TAPS, DELTA_HEAD_WIDTH, GatedDeltaNet
from thor_trt.definitions.gated_delta_net import gated_norm

OP = GatedDeltaNet(*DELTA_HEADS)


@torch.compile(dynamic=False)
def before_rule(tensors: Mapping[str, Tensor], taps: Tensor) -> dict[str, Tensor]:
    """From an empty state. `taps` is [4, channels], which the compiler loads in vectors."""
    operands, first = {}, 0
    for name, heads in ("q", OP.key_heads), ("k", OP.key_heads), ("v", OP.value_heads):
        channels = slice(first, first + heads * DELTA_HEAD_WIDTH)
        x = tensors["x"][..., channels].float()
        window = functional.pad(x, (0, 0, CONV_TAPS - 1, 0))
        terms = [window[:, i : i + x.shape[1]] * taps[i, channels] for i in range(CONV_TAPS)]
        convolved = functional.silu(sum(terms[1:], terms[0]))
        operands[name], first = convolved.bfloat16().unflatten(2, (heads, -1)), channels.stop
    b, a = tensors["gates"].chunk(2, 2)
    g = -tensors["a_log"].exp() * functional.softplus(a.float() + tensors["dt_bias"])
    return operands | {"g": g, "beta": b.sigmoid()}


@torch.compile(dynamic=False)
def after_rule(o: Tensor, x: Tensor, gain: Tensor) -> Tensor:
    return gated_norm(OP, o, x[..., OP.conv_width :], gain).bfloat16()


def measure(name: str, tokens: int) -> Row:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    reserve_memory(2 + tokens / 4096)
    case = delta_case([tokens], [0], heads=DELTA_HEADS, device="cuda")
    tensors = cases.named(*case)
    taps, empty = tensors["conv_weight"].T.contiguous(), torch.zeros_like(tensors["state"])

    def peer() -> tuple[Tensor, Tensor]:
        o, state = chunk_gated_delta_rule(
            **before_rule(tensors, taps),
            initial_state=empty,
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
        )
        return after_rule(o, tensors["x"], tensors["norm_gain"]), state

    (y, _, state), expected = stateful.run_in_place(case), peer()
    error = max(relative_error(y, expected[0], 1e-2), relative_error(state, expected[1], 1e-2))
    ours = stateful.in_place_launch(*case)
    row = compare_layers(name, [ours], "FLA with compiled conv and norm", [peer], error)
    return with_floor(row, plugin_demand(*case) + moving(tensors["x"], tensors["gates"], y))


@reported
def run() -> Iterator[Row]:
    require_gpu()
    if not importlib.util.find_spec("fla"):
        raise Error("deltanet_prefill compares with FLA; run `pip install fla-core`.")
    yield measure("deltanet_prefill", 8192)
    for tokens in 2048, 32768:
        yield measure(f"deltanet_prefill_{tokens}", tokens)
