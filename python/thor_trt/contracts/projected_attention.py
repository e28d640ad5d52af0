"""Wan's attention together with the NVFP4 layers next to it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from thor_trt.contracts.attention import ATTENTION_LIMITS, HEAD_WIDTH, SparseAttention
from thor_trt.contracts.base import Contract, Limits, Ports, Shape, Shapes
from thor_trt.contracts.linear import (
    MODULATION_PORTS,
    OUTPUT_FEATURES,
    input_features,
    lora_ports,
    weight_ports,
)


@dataclass(frozen=True)
class ProjectedAttention(Contract):
    """`SparseAttention` in FP8, together with the NVFP4 layers next to it.

        self:  y = residual + gate * out(attention(x))
        cross: y = x + out(attention(query(layer_norm(x) * norm_weight + norm_bias), context))

    Attributes:
        heads, mode, rope_theta, query_block: As in `SparseAttention`.
        epsilon: Of all norms.
        gate_row, shards, has_lora: As in `FusedLinear`.
        has_input_bound: Only in mode `cross`.

    Inputs:
        x [B, ..., D]: `self`: Q, K and V over the token axes F, H, W, so D is 3 * heads * 128.
            `cross`: D is C.
        residual [B, ..., C]
        kept_blocks [1]: As in `SparseAttention`.
        modulation_table [1, R, C]
        modulation [B, G, R or 1, C]: As in `FusedLinear`.
        norm_weight, norm_bias [C]
        query_weight [heads * 128, C]
        query_bias [heads * 128]
        query_bound [2]: The largest L2 norm of a row of the query matrix, and the largest
            magnitude in its bias. It must allow for a LoRA.
        context [B, T, 2 * heads * 128]: K, then V.
        query_gain, key_gain [heads * 128]
        out_weight [C, heads * 128]
        out_bias [C]
        input_bound [1]: A calibrated maximum of the query layer's input. Larger values saturate.
        attended_bound [1]: The same for the out layer's.
        query_lora, out_lora [P, 2]: As `lora` in `FusedLinear`.
        lora_factors [L]

    Outputs:
        y [B, ..., C]
    """

    heads: int = 1
    mode: Literal["self", "cross"] = "self"
    epsilon: float = 1e-6
    rope_theta: float = 10000.0
    gate_row: int = 2
    shards: int = 0
    has_input_bound: int = 0
    has_attended_bound: int = 0
    query_block: int = 256
    has_lora: int = 0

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
        layers = ("query_", "out_") if self.mode == "cross" else ("out_",)
        return ports | lora_ports(self.has_lora, *layers)

    def output_shapes(self, shapes: Shapes) -> list[Shape]:
        return [shapes["x" if self.mode == "cross" else "residual"]]

    def flops(self, shapes: Shapes, kept_blocks: int = 0) -> int:
        attention = SparseAttention(self.heads, self.mode, query_block=self.query_block)
        return attention.flops(shapes, kept_blocks) + self.layer_flops(shapes)

    def layer_flops(self, shapes: Shapes) -> int:
        """The share of the NVFP4 layers."""
        layers, (y,) = 2 if self.mode == "cross" else 1, self.output_shapes(shapes)
        return layers * 2 * math.prod(y) * self.heads * HEAD_WIDTH

    def limits(self) -> Limits:
        width = input_features("nvfp4", has_norm=True) if self.mode == "cross" else OUTPUT_FEATURES
        return {**ATTENTION_LIMITS, "C": width}


def _layer(prefix: str) -> Ports:
    return {**weight_ports("nvfp4", prefix), f"{prefix}bias": "bfloat16"}
