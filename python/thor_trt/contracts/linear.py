"""Ops around a weight matrix."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from thor_trt.contracts.ports import Ports, Shape

WeightFormat = Literal["bf16", "fp8", "nvfp4"]

# With at most this many rows in x, over all its leading axes, `FusedLinear` and `Fp8DualGemm` only
# stream their weights. Activations are then rounded to BF16 and not quantised, in every tactic.
GEMV_ROWS = 8

# `modulation_table` [1, R, C] comes from the checkpoint and `modulation` [B, G, R or 1, C] from
# the timestep. Their sum gives the shift, scale and gate rows. G is 1, or the size of the
# activation's second axis (one timestep per frame).
MODULATION_PORTS: Ports = {"modulation_table": "float32", "modulation": "float32"}


def weight_ports(weight_format: WeightFormat, prefix: str = "") -> Ports:
    """The tensors of one [N, K] matrix.

    bf16: `weight` [N, K]. fp8: `weight` [N, K] of E4M3. nvfp4: `weight` [N, K/2] of E2M1 pairs,
    the even element in the low nibble, and swizzled E4M3 `block_scales`
    [N rounded up to 128, K/16]. `global_scales` [P] multiply P equal runs of output columns,
    each one column or a multiple of 8.
    """
    if weight_format == "bf16":
        return {f"{prefix}weight": "bfloat16"}
    ports: Ports = {f"{prefix}weight": "int8"}
    if weight_format == "nvfp4":
        ports[f"{prefix}block_scales"] = "int8"
    ports[f"{prefix}global_scales"] = "float32"
    return ports


@dataclass(frozen=True)
class FusedLinear:
    """y = epilogue(quantise(norm(x)) @ weight.T + bias), for x [..., K] and y [..., N].

    Up to `GEMV_ROWS` rows, norm(x) stays in BF16 and `input_bound` has no effect.
    """

    weight_format: WeightFormat = "bf16"
    has_bias: int = 1
    norm: Literal["none", "plain", "affine", "modulated", "rms"] = "none"  # Over K.
    epsilon: float = 1e-6
    epilogue: Literal["none", "gelu", "residual", "gated_residual"] = "none"  # GELU is tanh's.
    shift_row: int = 0
    scale_row: int = 1
    gate_row: int = 2
    shards: int = 0  # Of the output columns; 0 sizes them to the GPU's L2.
    has_input_bound: int = 0  # A calibrated maximum [1] of norm(x) replaces each row's own.

    def inputs(self) -> Ports:
        ports: Ports = {"x": "bfloat16", **weight_ports(self.weight_format)}
        if self.has_bias:
            ports["bias"] = "bfloat16"
        if self.norm == "affine":
            ports |= {"norm_weight": "float32", "norm_bias": "float32"}
        if self.norm == "rms":
            ports["norm_weight"] = "float32"
        if self.norm == "modulated" or self.epilogue == "gated_residual":
            ports |= MODULATION_PORTS
        if self.epilogue in ("residual", "gated_residual"):
            ports["residual"] = "bfloat16"
        if self.has_input_bound:
            ports["input_bound"] = "float32"
        return ports

    def outputs(self) -> Ports:
        return {"y": "bfloat16"}

    def output_shapes(self, shapes: Mapping[str, Shape]) -> list[Shape]:
        return [(*shapes["x"][:-1], shapes["weight"][0])]


@dataclass(frozen=True)
class Nvfp4SplitNFfn:
    """y = x + gate * down(gelu(up(modulate(norm(x))))), with both matrices in NVFP4.

    `hidden_bound` [2] holds the largest L2 norm of a row of the up matrix and the largest
    magnitude in its bias. They bound a token's hidden values before the first GEMM starts.
    A calibrated maximum m of the hidden values is given as (0, m).
    """

    epsilon: float = 1e-6
    shift_row: int = 3
    scale_row: int = 4
    gate_row: int = 5
    shards: int = 0
    has_input_bound: int = 0

    def inputs(self) -> Ports:
        ports: Ports = {
            "x": "bfloat16",
            **weight_ports("nvfp4", "up_"),
            "up_bias": "bfloat16",
            "hidden_bound": "float32",
            **weight_ports("nvfp4", "down_"),
            "down_bias": "bfloat16",
            **MODULATION_PORTS,
        }
        if self.has_input_bound:
            ports["input_bound"] = "float32"
        return ports

    def outputs(self) -> Ports:
        return {"y": "bfloat16"}

    def output_shapes(self, shapes: Mapping[str, Shape]) -> list[Shape]:
        return [shapes["x"]]
