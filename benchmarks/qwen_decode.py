"""Qwen3-Next-80B with NVFP4 experts, whole, at batch 1. Its weights are made on the GPU."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from benchmarks.qwen_config import NEXT_80B
from benchmarks.row import Row
from benchmarks.timing import Work, copy_moving, median_ms, relative_error, require_gpu
from export.plan import Copied, Plan
from export.qwen import miniature
from export.qwen.config import Config
from export.qwen.costs import costs
from export.qwen.graph import build_plan
from export.qwen.options import Options
from thor_trt import definitions, native
from thor_trt.chat.decoder import Decoder
from thor_trt.chat.sampling import Sampler, Sampling
from thor_trt.contracts import Op
from thor_trt.runtime.context import PART
from thor_trt.runtime.standard_ops import TORCH_TYPES
from thor_trt.runtime.torch_backends import TorchBackend, run_definition

OPTIONS = Options("nvfp4", "fp8")

_COPY_BYTES = 1 << 31
_CHECKED_TOKENS = 70
_CALLS_UNTIL_REPLAYED = 2
_LIMIT = 0.1  # A near tie in a router costs a few hundredths.
_E2M1_RMS = 2.93  # Of all its codes.
_E4M3_ONE = 0x38


def run() -> list[Row]:
    require_gpu()
    bytes_per_ms = _COPY_BYTES / median_ms(copy_moving(_COPY_BYTES))
    card = torch.cuda.get_device_name()
    return measure(NEXT_80B, "cuda", card, median_ms, bytes_per_ms, (1024, 32768), 2048)


def measure(
    config: Config,
    backend: str,
    card: str,
    time_ms: Callable[[Work], float],
    bytes_per_ms: float,
    contexts: Sequence[int],
    prompt_tokens: int,
) -> list[Row]:
    """A time is that of a whole step of chat: uploads, the graph, the copy back and sampling."""
    plan, _ = build_plan(config, OPTIONS)
    device = TorchBackend(backend)
    weights = random_weights(plan, device.device)
    decoder = Decoder(device.add(PART, plan.model, weights), max(*contexts, prompt_tokens))
    prompt = torch.randint(config.vocabulary, (prompt_tokens,)).tolist()
    error = _check(plan, weights, device, decoder, prompt[:_CHECKED_TOKENS])
    cost = costs(config, OPTIONS)
    sampler = Sampler(Sampling().updated(miniature.GENERATION), prompt, config.vocabulary, 0)

    def row(name: str, tokens: list[int], position: int, peer: str, size: int) -> Row:
        def work() -> int:
            return sampler(decoder.predict(tokens, position))

        for _ in range(_CALLS_UNTIL_REPLAYED):
            work()
        ms = time_ms(work)
        print(f"{name}: {1000 * len(tokens) / ms:.0f} tokens a second ({ms:.4g} ms)", flush=True)
        return Row(name, card, ms, f"{peer} at copy bandwidth", size / bytes_per_ms, error)

    for name, buffer in decoder.state.items():
        if "cache" in name:
            device.copy(buffer, torch.randn(buffer.shape, device=device.device))
    rows: list[Row] = []
    for context in contexts:
        name = "qwen_decode" + (f"_{context}" if rows else "")
        rows.append(row(name, prompt[:1], context - 1, "a token's bytes", cost.per_token(context)))
    return [*rows, row(f"qwen_prefill_{prompt_tokens}", prompt, 0, "all weights", cost.stored)]


def random_weights(plan: Plan, device: str) -> dict[str, Tensor]:
    """Codes are drawn as they are stored, with scales at which a layer keeps its input's size."""
    weights = {
        tensor.name: torch.empty(*tensor.dims, dtype=TORCH_TYPES[tensor.data_type], device=device)
        for tensor in plan.model.graph.initializer
        if not tensor.raw_data
    }
    for recipe in plan.recipes:
        if isinstance(recipe, Copied):
            tensor = weights[recipe.initializer]
            if tensor.ndim == 2:
                tensor.normal_(0, 1 if "embed" in recipe.initializer else tensor.shape[1] ** -0.5)
            else:
                tensor.normal_(-3 if recipe.initializer.endswith("A_log") else 1, 0.2)
            continue
        codes = weights[recipe.weight]
        if recipe.block_scales:
            codes.view(torch.int64).random_(-(2**63), None)
            weights[recipe.block_scales].random_(_E4M3_ONE - 2, _E4M3_ONE + 2)
            row_norm = _E2M1_RMS * math.sqrt(2 * codes.shape[1])
        else:
            codes.view(torch.float8_e4m3fn).copy_(torch.randn(codes.shape, device=device))
            row_norm = math.sqrt(codes.shape[1])
        weights[recipe.global_scales].uniform_(0.9 / row_norm, 1.1 / row_norm)
    return weights


def _check(
    plan: Plan, weights: dict[str, Tensor], device: TorchBackend, timed: Decoder, prompt: list[int]
) -> float:
    """Holds one plugin of each kind to its definition, and the replayed step to a plain one.

    Through 48 random layers the two would choose other experts, so each plugin is checked alone.
    """
    errors: dict[object, float] = {}

    def run_checked(op: Op, inputs: Sequence[Tensor], **into: Any) -> list[Tensor]:
        kind = (op, *(x.shape for x in inputs))
        expected = None if kind in errors else definitions.run(op, inputs)[0]
        outputs = (native.run if device.name == "cuda" else run_definition)(op, inputs, **into)
        if expected is not None:
            errors[kind] = relative_error(outputs[0], expected, _LIMIT)
        return outputs

    def last_step(decoder: Decoder) -> Tensor:
        decoder.predict(prompt[:-1])
        return torch.from_numpy(decoder.predict(prompt[-1:], len(prompt) - 1).logits())

    checked = device.add("checked", plan.model, weights, run_checked)
    capacity = max(x.shape[2] for name, x in timed.state.items() if "cache" in name)
    plain = last_step(Decoder(checked, capacity))  # Attention's sums depend on the capacity.
    if not 0.3 < plain.std() < 3:
        raise AssertionError("the random weights make the logits vanish or overflow")
    for _ in range(_CALLS_UNTIL_REPLAYED):
        timed.predict(prompt[:1])
    return max(relative_error(last_step(timed), plain, _LIMIT), *errors.values())
