"""Qwen3-Next-80B with NVFP4 experts, whole, at batch 1. Its weights are made on the GPU."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from benchmarks.common.floors import Meter, with_floor
from benchmarks.common.row import Row
from benchmarks.common.timing import Work, copy_moving, median_ms, relative_error, require_gpu
from benchmarks.qwen.qwen_check import LIMIT, Checker
from benchmarks.qwen.qwen_config import NEXT_80B
from benchmarks.runner.gpu import reserve_memory
from benchmarks.runner.link import reported
from export.qwen import miniature
from export.qwen.config import Config
from export.qwen.costs import costs
from export.qwen.graph import build_plan
from export.qwen.options import Options
from export.surgery.plan import Copied, Plan
from thor_trt.chat.decoder import Decoder
from thor_trt.chat.sampling import Draw, Sampler, Sampling
from thor_trt.kernels import native
from thor_trt.models.qwen import PART
from thor_trt.runtime.eager.backend import TorchBackend, run_definition
from thor_trt.runtime.eager.standard_ops import TORCH_TYPES

OPTIONS = Options("nvfp4", "fp8")

_COPY_BYTES = 1 << 31
_CHECKED_TOKENS = 70
_CALLS_UNTIL_REPLAYED, _ROUNDS = 2, 3
_E2M1_RMS = 2.93  # Of all its codes.
_E4M3_ONE = 0x38


def run() -> list[Row]:
    require_gpu()
    build_plan(NEXT_80B, OPTIONS)  # Its trace is kept, and needs no GPU.
    reserve_memory(60)
    bytes_per_ms = _COPY_BYTES / median_ms(copy_moving(_COPY_BYTES))
    card, long = torch.cuda.get_device_name(), (10240, NEXT_80B.max_positions)
    return measure(NEXT_80B, "cuda", card, median_ms, bytes_per_ms, (1024, 32768), 2048, long)


@reported
def measure(
    config: Config,
    backend: str,
    card: str,
    time_ms: Callable[[Work], float],
    bytes_per_ms: float,
    contexts: Sequence[int],
    prompt_tokens: int,
    long_contexts: Sequence[int] = (),
) -> Iterator[Row]:
    """A time is that of a whole step of chat: uploads, the graph, the copy back and sampling.

    Each of `long_contexts` is reached both by a token and by a whole prompt.
    """
    plan, _ = build_plan(config, OPTIONS)
    device = TorchBackend(backend)
    weights = random_weights(plan, device.device)
    graph, capacity = device.add(PART, plan.model, weights), max(*contexts, prompt_tokens)
    decoder = Decoder(graph, capacity)
    prompt = torch.randint(config.vocabulary, (prompt_tokens,)).tolist()
    replay_error = _check(plan, weights, device, decoder, prompt[:_CHECKED_TOKENS])
    cost = costs(config, OPTIONS)
    sampler = Sampler(Sampling().updated(miniature.GENERATION), prompt, config.vocabulary, 0)

    def row(name: str, count: int, context: int) -> Row:
        tokens, position, meter = prompt[:count], context - count, Meter()
        checker = Checker(meter if backend == "cuda" else run_definition)
        plain = Decoder(device.add("checked", plan.model, weights, checker), 1)
        plain.state = decoder.state
        plain([tokens], [count], [position], [count - 1], outputs=["logits"])

        def work() -> object:
            prediction = decoder.predict(tokens, position)
            return Draw([sampler]).choose(*prediction.candidates(), prediction.logits)[0]

        for _ in range(_CALLS_UNTIL_REPLAYED):
            work()
        peer, size = ("a token's bytes", cost.per_token(context))
        if count > 1:
            peer, size = "all weights", cost.stored
        ms = statistics.median(time_ms(work) for _ in range(_ROUNDS if count == 1 else 1))
        error = max(replay_error, checker.error)
        result = Row(name, card, ms, f"{peer} at copy bandwidth", size / bytes_per_ms, error)
        result = result.with_details(tokens_per_second=1000 * count / ms)
        return with_floor(result, meter.demand) if backend == "cuda" else result

    _fill_caches(decoder, device)
    for context in contexts:
        yield row("qwen_decode" + f"_{context}" * (context != contexts[0]), 1, context)
    yield row(f"qwen_prefill_{prompt_tokens}", prompt_tokens, prompt_tokens)
    for context in long_contexts:
        if context > capacity:
            decoder = Decoder(graph, capacity := context)
            _fill_caches(decoder, device)
        yield row(f"qwen_prefill_{prompt_tokens}_to_{context}", prompt_tokens, context)
        yield row(f"qwen_decode_{context}", 1, context)


def _fill_caches(decoder: Decoder, device: TorchBackend) -> None:
    for name, buffer in decoder.state.items():
        if "cache" in name:
            device.copy(buffer, torch.randn(buffer.shape, device=device.device))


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
    """Holds the plugins to their definitions from an empty state, and a replay to a plain step."""
    checker = Checker(native.run if device.name == "cuda" else run_definition)

    def last_step(decoder: Decoder) -> Tensor:
        decoder.predict(prompt[:-1])
        return torch.from_numpy(decoder.predict(prompt[-1:], len(prompt) - 1).logits())

    checked = device.add("checked", plan.model, weights, checker)
    capacity = max(x.shape[2] for name, x in timed.state.items() if "cache" in name)
    plain = last_step(Decoder(checked, capacity))  # Attention's sums depend on the capacity.
    if not 0.3 < plain.std() < 3:
        raise AssertionError("the random weights make the logits vanish or overflow")
    for _ in range(_CALLS_UNTIL_REPLAYED):
        timed.predict(prompt[:1])
    return max(relative_error(last_step(timed), plain, LIMIT), checker.error)
