"""Wan's attention together with the NVFP4 layers next to it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from thor_trt.contracts.linear import MODULATION_PORTS, weight_ports
from thor_trt.contracts.ports import Ports, Shape


@dataclass(frozen=True)
class ProjectedAttention:
    """`SparseAttention` in FP8, between linear layers in NVFP4.

    mode "self": y = residual + gate * out(attention(x)), where `x` [B, F, H, W, C] is Q, K and V.
    mode "cross": y = x + out(attention(query(norm(x)), context)), where `context` [B, T, C'] is
    K and V, and the norm is an affine layer norm. `query_bound` [2] holds the largest L2 norm of a
    row of the query matrix and the largest magnitude in its bias.
    """

    heads: int = 1
    mode: Literal["self", "cross"] = "self"
    epsilon: float = 1e-6  # Of all norms.
    rope_theta: float = 10000.0
    gate_row: int = 2
    shards: int = 0
    has_input_bound: int = 0  # A calibrated maximum [1] of norm(x), in cross-attention,
    has_attended_bound: int = 0  # and one of attention's result.

    def inputs(self) -> Ports:
        ports: Ports = {"x": "bfloat16"}
        if self.mode == "cross":
            ports |= {"norm_weight": "float32", "norm_bias": "float32", **_layer("query_")}
            ports |= {"query_bound": "float32", "context": "bfloat16"}
        else:
            ports |= {"residual": "bfloat16", "kept_blocks": "int32", **MODULATION_PORTS}
        ports |= {"query_gain": "bfloat16", "key_gain": "bfloat16", **_layer("out_")}
        if self.has_input_bound:
            ports["input_bound"] = "float32"
        if self.has_attended_bound:
            ports["attended_bound"] = "float32"
        return ports

    def outputs(self) -> Ports:
        return {"y": "bfloat16"}

    def output_shapes(self, shapes: Mapping[str, Shape]) -> list[Shape]:
        return [shapes["x" if self.mode == "cross" else "residual"]]


def _layer(prefix: str) -> Ports:
    return {**weight_ports("nvfp4", prefix), f"{prefix}bias": "bfloat16"}
