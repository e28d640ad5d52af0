"""The first half of a gated MLP."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from thor_trt.contracts.base import Contract, Limits, Ports, Shape, Shapes
from thor_trt.contracts.linear import OUTPUT_FEATURES, ROWS, input_features, weight_ports


@dataclass(frozen=True)
class Fp8DualGemm(Contract):
    """The first half of a gated MLP, SwiGLU or GeGLU, with both products in one kernel.

        h = quantise(norm(x))
        y = activation(h @ gate.T + gate_bias) * (h @ up.T + up_bias)

    Up to 32 rows (`GEMV_ROWS`), h stays in BF16.

    Attributes:
        activation: `gelu` is the tanh form.
        epsilon: Of the norm.
        output_format: `fp8` gives the E4M3 bytes of y / `output_scale`, saturated.
        shards: As in `FusedLinear`.
        weight_format: Of both matrices. Despite its name, the op also takes NVFP4.

    Inputs:
        x [..., K]
        gate_weight, up_weight [N, K]
        gate_bias, up_bias [N]
        norm_weight [K]
        input_bound [1]: As in `FusedLinear`.
        output_scale [1]

    Outputs:
        y [..., N]
    """

    activation: Literal["silu", "gelu"] = "silu"
    has_bias: int = 0
    has_input_bound: int = 0
    norm: Literal["none", "rms"] = "none"
    epsilon: float = 1e-6
    output_format: Literal["bf16", "fp8"] = "bf16"
    shards: int = 0
    weight_format: Literal["fp8", "nvfp4"] = "fp8"

    def inputs(self) -> Ports:
        ports: Ports = {
            "x": "bfloat16",
            **weight_ports(self.weight_format, "gate_"),
            **weight_ports(self.weight_format, "up_"),
        }
        if self.has_bias:
            ports |= {"gate_bias": "bfloat16", "up_bias": "bfloat16"}
        if self.norm == "rms":
            ports["norm_weight"] = "float32"
        if self.has_input_bound:
            ports["input_bound"] = "float32"
        if self.output_format == "fp8":
            ports["output_scale"] = "float32"
        return ports

    def outputs(self) -> Ports:
        return {"y": "int8" if self.output_format == "fp8" else "bfloat16"}

    def output_shapes(self, shapes: Shapes) -> list[Shape]:
        return [(*shapes["x"][:-1], shapes["gate_weight"][0])]

    def flops(self, shapes: Shapes, kept_blocks: int = 0) -> int:
        return 4 * math.prod(shapes["x"]) * shapes["up_weight"][0]

    def limits(self) -> Limits:
        inputs = input_features(self.weight_format, self.norm != "none")
        return {"rows": ROWS, "K": inputs, "N": OUTPUT_FEATURES}
