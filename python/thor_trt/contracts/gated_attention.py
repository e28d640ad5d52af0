"""Qwen3-Next's full attention."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from thor_trt.contracts.ports import Ports, Shape

GATED_HEAD_WIDTH = 256
ROTARY_WIDTH = 64


@dataclass(frozen=True)
class GatedAttention:
    """RMS norm of each Q and K head, RoPE on its first 64 of 256 features, causal attention over
    a cache, and a sigmoid gate.

    `x` [B, T, C] is all queries, all gates, all keys and all values. The gains [256] include the 1
    of a zero-centred norm. The caches are [B, key_heads, capacity, 256]. Sequence i has
    `lengths[i]` tokens here, after `positions[i]` in the caches; those that do not fit count as
    padding. `y` [B, T, heads * 256] is zero for padding. Past a sequence's last token, the next
    caches are unspecified.
    """

    heads: int = 1
    key_heads: int = 1
    epsilon: float = 1e-6
    rope_theta: float = 1e7

    def inputs(self) -> Ports:
        return {
            "x": "bfloat16",
            "query_gain": "float32",
            "key_gain": "float32",
            "key_cache": "bfloat16",
            "value_cache": "bfloat16",
            "lengths": "int32",
            "positions": "int32",
        }

    def outputs(self) -> Ports:
        return {"y": "bfloat16", "next_key_cache": "bfloat16", "next_value_cache": "bfloat16"}

    def output_shapes(self, shapes: Mapping[str, Shape]) -> list[Shape]:
        y = (*shapes["x"][:-1], self.heads * GATED_HEAD_WIDTH)
        return [y, shapes["key_cache"], shapes["value_cache"]]
