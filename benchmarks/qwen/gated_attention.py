"""`GatedAttention` against torch's attention alone, with no norm, RoPE, cache update or gate."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from torch.nn.functional import scaled_dot_product_attention

from benchmarks.common.floors import moving, plugin_demand, with_floor
from benchmarks.common.row import Row
from benchmarks.common.timing import Work, randn, relative_error, require_gpu
from benchmarks.qwen.stateful_layers import ATTENTION_HEADS, ATTENTION_LAYERS, compare_layers
from benchmarks.runner.gpu import reserve_memory
from benchmarks.runner.link import reported
from tests.plugins.ops import stateful
from tests.plugins.ops.gated_attention_cases import gated_attention_case
from thor_trt import definitions
from thor_trt.contracts.gated_attention import GATED_HEAD_WIDTH

CAPACITY = 32768


def torch_attention(tokens: int, context: int) -> Work:
    heads, key_heads = ATTENTION_HEADS
    if (
        tokens < context
    ):  # Its fastest kernel has no mask for this, so it gets as many scores with none.
        context -= tokens // 2
    q = randn(1, heads, tokens, GATED_HEAD_WIDTH)
    k, v = randn(2, 1, key_heads, context, GATED_HEAD_WIDTH)
    return functools.partial(
        scaled_dot_product_attention, q, k, v, is_causal=tokens == context, enable_gqa=True
    )


def measure(name: str, tokens: int, context: int, checked_tokens: int | None = None) -> Row:
    reserve_memory(5)
    case = gated_attention_case(
        [tokens], [context - tokens], capacity=CAPACITY, heads=ATTENTION_HEADS, device="cuda"
    )
    y = stateful.run_in_place(case)[0]
    expected, *_ = definitions.run(*stateful.changed(case, x=case[1][0][:, :checked_tokens]))
    error = relative_error(y[:, :checked_tokens], expected, 5e-3)
    ours = [stateful.in_place_launch(*case) for _ in range(ATTENTION_LAYERS)]
    peer = [torch_attention(tokens, context) for _ in range(ATTENTION_LAYERS)]
    row = compare_layers(f"gated_attention_{name}", ours, "torch's attention", peer, error)
    return with_floor(row, plugin_demand(*case) + moving(case[1][0], y))


@reported
def run() -> Iterator[Row]:
    require_gpu()
    yield measure("decode_1k", 1, 1024)
    yield measure("decode_32k", 1, 32768)
    yield measure("prefill_256", 256, 256)
    yield measure("prefill_2048", 2048, 2048)
    yield measure("prefill_2048_at_32k", 2048, 32768, checked_tokens=128)
