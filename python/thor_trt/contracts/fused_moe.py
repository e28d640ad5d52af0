"""A mixture of gated MLPs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from thor_trt.contracts.linear import WeightFormat, weight_ports
from thor_trt.contracts.ports import Ports, Shape


@dataclass(frozen=True)
class FusedMoe:
    """y = x + sum(p * expert(h)) + sigmoid(shared_router @ h) * shared(h), h = rms_norm(x).

    x is [..., C], `router` [E, C] and `shared_router` [1, C]. The sum runs over the `top_k`
    highest router logits, ties going to the earlier expert, and p is their softmax.

    An expert is down(silu(gate(h)) * up(h)). `gate_up_weight` is one [E * 2I, C] matrix, each
    expert's I gate rows before its I up rows, and `down_weight` is one [E * C, I] matrix. Their
    global scales are usually [2E] and [E]. The shared expert is laid out alike, with E = 1 and
    its own I. C and each I are multiples of 64. Activations stay in BF16 in every format.
    """

    top_k: int = 10
    renormalise: int = 1  # With 0, the softmax runs over all E logits.
    expert_format: WeightFormat = "nvfp4"
    shared_format: WeightFormat = "nvfp4"
    epsilon: float = 1e-6

    def inputs(self) -> Ports:
        return {
            "x": "bfloat16",
            "norm_weight": "float32",
            "router": "bfloat16",
            "shared_router": "bfloat16",
            **weight_ports(self.expert_format, "gate_up_"),
            **weight_ports(self.expert_format, "down_"),
            **weight_ports(self.shared_format, "shared_gate_up_"),
            **weight_ports(self.shared_format, "shared_down_"),
        }

    def outputs(self) -> Ports:
        return {"y": "bfloat16"}

    def output_shapes(self, shapes: Mapping[str, Shape]) -> list[Shape]:
        return [shapes["x"]]
