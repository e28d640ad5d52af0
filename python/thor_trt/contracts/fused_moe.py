"""A mixture of gated MLPs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from thor_trt.contracts.linear import WeightFormat, weight_ports
from thor_trt.contracts.ports import Ports, Shape


@dataclass(frozen=True)
class FusedMoe:
    """A whole sparse MLP block, with its norm, router, shared expert and residual.

        h         = rms_norm(x) * norm_weight
        expert(h) = down(silu(gate(h)) * up(h))
        y         = x + sum(p * expert(h)) + sigmoid(shared_router @ h) * shared(h)

    The sum runs over the highest router logits. Ties go to the earlier expert.

    Attributes:
        top_k: Experts for each token, 1 to 16.
        renormalise: 1: p is the softmax of the chosen logits. 0: of all logits.
        epsilon: Of the norm.

    Inputs:
        x [..., C]: C is a multiple of 64, and at most 8192.
        norm_weight [C]: A zero-centred weight has its 1 added already.
        router [E, C]: E is at most 1024.
        shared_router [1, C]
        gate_up_weight [E * 2 * I, C]: Each expert's I gate rows, then its I up rows. 2 * E global
            scales give each of those its own.
        down_weight [E * C, I]: I is a multiple of 64.
        shared_gate_up_weight [2 * J, C]
        shared_down_weight [C, J]: J is a multiple of 64.

    Outputs:
        y [..., C]
    """

    top_k: int = 10
    renormalise: int = 1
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
