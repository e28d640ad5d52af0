"""The first half of a gated MLP."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from thor_trt.contracts.linear import weight_ports
from thor_trt.contracts.ports import Ports, Shape


@dataclass(frozen=True)
class Fp8DualGemm:
    """y = activation(h @ gate.T + gate_bias) * (h @ up.T + up_bias), h = quantise(norm(x)).

    x is [..., K] and both matrices are [N, K] in FP8. Up to `GEMV_ROWS` rows, h stays in BF16.
    An FP8 output holds the E4M3 bytes of y / `output_scale` [1], saturated.
    """

    activation: Literal["silu", "gelu"] = "silu"  # GELU is tanh's.
    has_bias: int = 0
    has_input_bound: int = 0  # As in `FusedLinear`.
    norm: Literal["none", "rms"] = "none"
    epsilon: float = 1e-6
    output_format: Literal["bf16", "fp8"] = "bf16"
    shards: int = 0  # Of the output columns; 0 sizes them to the GPU's L2.

    def inputs(self) -> Ports:
        ports: Ports = {
            "x": "bfloat16",
            **weight_ports("fp8", "gate_"),
            **weight_ports("fp8", "up_"),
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

    def output_shapes(self, shapes: Mapping[str, Shape]) -> list[Shape]:
        return [(*shapes["x"][:-1], shapes["gate_weight"][0])]
