"""Qwen3-Next's linear attention."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from thor_trt.contracts.ports import Ports, Shape

DELTA_HEAD_WIDTH = 128
CONV_TAPS = 4


@dataclass(frozen=True)
class GatedDeltaNet:
    """Causal convolution, L2 norm, the gated delta rule and the gated RMS norm; heads of 128.

    `x` [B, T, C] starts with all q, all k, all v and all z. `gates` [B, T, G], which may be `x`
    itself, has all b and then all a from column `gates_offset`. `conv_weight` is [q + k + v, 4],
    `a_log` and `dt_bias` are [value_heads], and `norm_gain` is [128]. `conv_state`
    [B, 3, q + k + v] holds the last inputs, oldest first, and `state` is
    [B, value_heads, key width, value width]. Sequence i has `lengths[i]` tokens here, after
    `positions[i]` earlier ones; with none, its states count as zero. `y` [B, T, value_heads * 128]
    is zero past each length.
    """

    key_heads: int = 1
    value_heads: int = 1
    gates_offset: int = 0
    epsilon: float = 1e-6  # Of the gated norm.

    @property
    def conv_width(self) -> int:
        return (2 * self.key_heads + self.value_heads) * DELTA_HEAD_WIDTH

    def inputs(self) -> Ports:
        return {
            "x": "bfloat16",
            "gates": "bfloat16",
            "conv_weight": "bfloat16",
            "a_log": "float32",
            "dt_bias": "float32",
            "norm_gain": "float32",
            "conv_state": "bfloat16",
            "state": "float32",
            "lengths": "int32",
            "positions": "int32",
        }

    def outputs(self) -> Ports:
        return {"y": "bfloat16", "next_conv_state": "bfloat16", "next_state": "float32"}

    def output_shapes(self, shapes: Mapping[str, Shape]) -> list[Shape]:
        y = (*shapes["x"][:-1], self.value_heads * DELTA_HEAD_WIDTH)
        return [y, shapes["conv_state"], shapes["state"]]
